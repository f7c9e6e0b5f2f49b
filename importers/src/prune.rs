//! Drops what lowering made and then did not need, such as weights in their file's layout.

use burst_model::{Graph, State, Subgraph, ValueId};

/// Removes the nodes and values of a valid graph that no output or state depends on.
pub fn prune(graph: &mut Graph) {
    prune_subgraph(&mut graph.main, &mut graph.states);
    graph.subgraphs.iter_mut().for_each(|subgraph| prune_subgraph(subgraph, &mut []));
}

fn prune_subgraph(
    Subgraph { values, nodes, inputs, outputs }: &mut Subgraph,
    states: &mut [State],
) {
    let states = states.iter_mut().flat_map(|state| [&mut state.current, &mut state.next]);
    let roots: Vec<&mut ValueId> = inputs.iter_mut().chain(outputs).chain(states).collect();
    let mut live = vec![false; values.len()];
    roots.iter().for_each(|id| live[id.0] = true);

    nodes.reverse();
    nodes.retain(|node| {
        let needed = node.outputs.iter().any(|id| live[id.0]);
        if needed {
            node.inputs.iter().flatten().chain(&node.outputs).for_each(|id| live[id.0] = true);
        }
        needed
    });
    nodes.reverse();

    let mut renumbered = Vec::with_capacity(values.len());
    for (value, live) in std::mem::take(values).into_iter().zip(live) {
        renumbered.push(ValueId(values.len()));
        values.extend(live.then_some(value));
    }
    let operands =
        nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().flatten().chain(&mut node.outputs));
    roots.into_iter().chain(operands).for_each(|id| *id = renumbered[id.0]);
}
