//! Float LSTM and GRU layers with constant weights and the usual activations.

use std::ops::Range;
use std::sync::Arc;

use burst_kernels::{
    Activation, Cell, Dense, Destination, Epilogue, Filter, FilterShape, Recurrent, Unrolling,
    Usage,
};
use burst_model::op::{Gru, Lstm, LstmInputs, Sequence, Unary};
use burst_model::{DataType, Tensor};

use super::Site;
use crate::plan::{Draft, Layout, Reach, Recipe, Split, Work};

/// Some gates' `[units, depth]` matrices: each tensor whole, or these gates of one that holds three.
struct Gates<'a> {
    tensors: Vec<&'a Arc<Tensor>>,
    gates: Range<usize>,
}

impl Gates<'_> {
    fn depth(&self) -> usize {
        self.tensors[0].dims()[1]
    }

    /// Packs them for a product of so many rows.
    fn pack(&self, draft: &Draft, units: usize, rows: usize) -> Option<Arc<Filter>> {
        let values = self
            .tensors
            .iter()
            .map(|tensor| tensor.values::<f32>().ok())
            .collect::<Option<Vec<_>>>()?;
        let (depth, Range { start, end }) = (self.depth(), self.gates.clone());
        let usage = if rows == 1 { Usage::OneRow } else { Usage::Rows };
        let pack = || {
            let weights = &values.concat()[start * units * depth..end * units * depth];
            let shape = FilterShape::matrix((end - start) * units, depth);
            Filter::floats(draft.isa, shape, weights, usage)
        };
        (depth > 0).then(|| {
            draft.filter(&self.tensors, vec![usize::MAX, start, end, units, usage as usize], pack)
        })
    }
}

/// A constant bias, or zeros if it is absent.
fn bias(site: &Site, position: usize, len: usize) -> Option<Vec<f32>> {
    site.optional(position)?
        .map_or(Some(vec![0.0; len]), |tensor| Some(tensor.values().ok()?.to_vec()))
}

/// What both kinds of layer are made of.
struct Layer<'a> {
    sequence: Sequence,
    input: Gates<'a>,
    recurrent: Gates<'a>,
    bias: Vec<f32>,
    /// The positions of the initial states.
    states: &'a [usize],
}

pub(super) fn lstm(draft: &mut Draft, site: &Site, layer: &Lstm) -> Option<Vec<Layout>> {
    let at = LstmInputs::from_list((0..).map(Some));
    let extras =
        [at.projection, at.lengths, at.aux].into_iter().chain(at.peepholes).chain(at.norms);
    let usual = (layer.gate, layer.candidate, layer.output, layer.gate_clip)
        == (Unary::Sigmoid, Unary::Tanh, Unary::Tanh, None);
    (usual && !extras.flatten().any(|position| site.has(position))).then_some(())?;
    let gates = |positions: [Option<usize>; 4]| {
        Some(Gates {
            tensors: positions.iter().map(|&at| site.known(at?)).collect::<Option<_>>()?,
            gates: 0..4,
        })
    };
    let units = site.outputs[1][1];
    let bias =
        at.biases.iter().map(|&at| bias(site, at?, units)).collect::<Option<Vec<_>>>()?.concat();
    let (input, recurrent) = (gates(at.weights)?, gates(at.recurrent)?);
    let cell = Cell::Lstm { clip: layer.cell_clip.unwrap_or(f32::INFINITY) };
    Layer { sequence: layer.sequence, input, recurrent, bias, states: &[at.h?, at.c?] }
        .add(draft, site, cell)
}

pub(super) fn gru(draft: &mut Draft, site: &Site, layer: &Gru) -> Option<Vec<Layout>> {
    ((layer.gate, layer.candidate, layer.gate_clip) == (Unary::Sigmoid, Unary::Tanh, None)
        && !site.has(6))
    .then_some(())?;
    let gates = |position, gates| Some(Gates { tensors: vec![site.known(position)?], gates });
    let units = site.outputs[1][1];
    let (mut early, mut late) = (bias(site, 3, 3 * units)?, bias(site, 4, 3 * units)?);
    let (cell, recurrent) = match layer.linear_before_reset {
        true => (Cell::Gru { bias: late.split_off(2 * units) }, gates(2, 0..3)?),
        false => (
            Cell::GruResetFirst(gates(2, 2..3)?.pack(draft, units, site.outputs[1][0])?),
            gates(2, 0..2)?,
        ),
    };
    early.iter_mut().zip(late).for_each(|(sum, more)| *sum += more);
    Layer { sequence: layer.sequence, input: gates(1, 0..3)?, recurrent, bias: early, states: &[5] }
        .add(draft, site, cell)
}

impl Layer<'_> {
    fn add(self, draft: &mut Draft, site: &Site, cell: Cell) -> Option<Vec<Layout>> {
        (site.is_f32(0) && self.states.iter().all(|&at| !site.has(at) || site.is_f32(at)))
            .then_some(())?;
        let (isa, order) =
            (draft.isa, if self.sequence.batch_major { [1, 0, 2] } else { [0, 1, 2] });
        let x = site.layout(draft, 0)?.permuted(&order);
        let x = draft.dense(&x);
        let (steps, batch, depth, units) = (x.dims[0], x.dims[1], x.dims[2], site.outputs[1][1]);
        let width = units.next_multiple_of(isa.lanes());
        let (gates, states) = (self.input.gates.len(), self.states.len());

        let epilogue = Epilogue::Float { bias: self.bias, activation: Activation::None };
        let destination = Destination { pixel: gates * units * 4, residual: None };
        let kernel = Dense::new(
            isa,
            self.input.pack(draft, units, steps * batch)?,
            &epilogue,
            (1, depth * 4),
            destination,
        );
        let reaches = [destination.pixel, depth * 4].map(Reach::Rows);
        let multiply_adds = |depth: usize| (steps * batch * gates * units * depth) as u64;
        let recipe =
            Recipe::new(format!("recurrent inputs, depth {depth}"), kernel, steps * batch, reaches);
        let recipe =
            Recipe { multiply_adds: multiply_adds(depth), split: Split::Columns, ..recipe };
        let sums = draft.compute(
            Work::Settled(recipe),
            vec![x],
            DataType::F32,
            &[steps, batch, gates * units],
        );

        let state = draft.temporary(DataType::F32, &[batch, states * width]);
        let finals: Vec<Layout> =
            (0..states).map(|index| state.narrowed(1, index * width, units).shared()).collect();
        for (place, &position) in finals.iter().zip(self.states) {
            let zeros = Arc::new(Tensor::zeros(DataType::F32, &[units]).ok()?);
            let initial = site.layout(draft, position).unwrap_or_else(|| draft.constant(&zeros));
            draft.copy(place.clone(), initial.broadcast(&place.dims));
        }
        let size = Unrolling { steps, batch, units, reverse: self.sequence.reverse };
        let kernel = Recurrent::new(isa, size, self.recurrent.pack(draft, units, batch)?, cell);
        let recipe = Recipe::new(
            format!("recurrent steps, {units} units"),
            kernel,
            steps,
            [Reach::Whole; 4],
        );
        let recipe = Recipe { multiply_adds: multiply_adds(units), split: Split::Never, ..recipe };
        let sequence = draft.temporary(DataType::F32, &[steps, batch, units]);
        draft.push(Work::Settled(recipe), vec![sequence.clone(), state.clone()], vec![sums, state]);
        // The state is written twice, so no later node may take over its first writer.
        draft.buffers[finals[0].buffer.0].writer = None;
        Some([sequence.permuted(&order)].into_iter().chain(finals).collect())
    }
}
