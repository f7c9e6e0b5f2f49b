//! What the planner knows of the values of one subgraph.

use std::collections::HashMap;
use std::sync::Arc;

use burst_model::{Node, Op, Subgraph, Tensor, ValueId};

use super::layout::Layout;

#[derive(Clone, Debug)]
pub(crate) enum Slot {
    Known(Arc<Tensor>),
    Live(Layout),
}

impl Slot {
    pub fn dims(&self) -> &[usize] {
        match self {
            Self::Known(tensor) => tensor.dims(),
            Self::Live(layout) => &layout.dims,
        }
    }
}

/// Who writes and reads a value.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub producer: Option<usize>,
    pub readers: usize,
    /// One past the last node that reads it; results outlast every node.
    pub end: usize,
}

pub(super) fn usages(graph: &Subgraph, results: impl Iterator<Item = ValueId>) -> Vec<Usage> {
    let mut usages = vec![Usage::default(); graph.values.len()];
    for (position, node) in graph.nodes.iter().enumerate() {
        node.outputs.iter().for_each(|id| usages[id.0].producer = Some(position));
        // A shape is known without reading anything.
        let readers = usize::from(node.op != Op::Shape);
        for id in node.inputs.iter().flatten() {
            usages[id.0] = Usage {
                readers: usages[id.0].readers + readers,
                end: position + 1,
                ..usages[id.0]
            };
        }
    }
    results.for_each(|id| {
        usages[id.0] = Usage { readers: usages[id.0].readers + 1, end: usize::MAX, ..usages[id.0] }
    });
    usages
}

pub(crate) struct Scope<'a> {
    pub graph: &'a Subgraph,
    pub(super) usages: &'a [Usage],
    /// Lacks constants, omitted inputs, and what was last read by an earlier plan.
    pub(super) values: &'a HashMap<ValueId, Slot>,
}

impl<'a> Scope<'a> {
    pub fn known(&self, id: ValueId) -> Option<&'a Arc<Tensor>> {
        match self.values.get(&id) {
            Some(Slot::Known(tensor)) => Some(tensor),
            _ => self.graph.value(id).constant.as_ref(),
        }
    }

    pub fn live(&self, id: ValueId) -> Option<&'a Layout> {
        if let Slot::Live(layout) = self.values.get(&id)? { Some(layout) } else { None }
    }

    pub fn slot(&self, id: ValueId) -> Option<Slot> {
        self.known(id).cloned().map(Slot::Known).or_else(|| self.values.get(&id).cloned())
    }

    pub fn dims(&self, id: ValueId) -> Option<&'a [usize]> {
        self.known(id).map(|tensor| tensor.dims()).or_else(|| Some(self.values.get(&id)?.dims()))
    }

    /// The number in a known `f32` tensor of one element.
    pub fn scalar(&self, id: ValueId) -> Option<f32> {
        if let &[value] = self.known(id)?.values().ok()? { Some(value) } else { None }
    }

    /// The node that made a value, if all that it read is still at hand.
    pub fn producer(&self, id: ValueId) -> Option<&'a Node> {
        let node = &self.graph.nodes[self.usages[id.0].producer?];
        (node.inputs.len() <= 4 && node.inputs.iter().flatten().all(|&id| self.dims(id).is_some()))
            .then_some(node)
    }
}
