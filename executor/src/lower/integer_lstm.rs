//! The 8-bit LSTM without peepholes, normalisation or projection.
//!
//! Its products are exact sums from the usual kernels, and its activations are tables of the
//! reference's own fixed-point functions.

use std::ops::Range;
use std::sync::OnceLock;

use burst_kernels::{
    Convolution, Destination, Epilogue, Filter, FilterShape, Geometry, Kernel, Memory, Operand,
    Slide, Storage, Usage,
};
use burst_model::op::{IntegerLstm, LstmInputs};
use burst_model::{DataType, Quantization, TensorSpec};

use super::Site;
use super::site::ByteScale;
use crate::plan::{Draft, Layout, Reach, Recipe, Split, Work};
use crate::reference::fixed_point::{Multiplier, saturate, shift_down, sigmoid, tanh};

/// A function of every `i16`, indexed by its bits.
type Table = [i16; 1 << 16];

/// Tanh with up to 15 integer bits, or else the sigmoid.
fn table(integer_bits: Option<u32>) -> &'static Table {
    static TABLES: [OnceLock<Vec<i16>>; 17] = [const { OnceLock::new() }; 17];
    let function = |x: i64| integer_bits.map_or_else(|| sigmoid(x), |bits| tanh(x, bits)) as i16;
    let entries = || (0..=u16::MAX).map(|bits| function(bits.cast_signed().into())).collect();
    TABLES[integer_bits.unwrap_or(16) as usize].get_or_init(entries)[..]
        .try_into()
        .expect("one entry an `i16`")
}

fn symmetric_scale(spec: &TensorSpec) -> Option<f32> {
    if let Some(Quantization::PerTensor { scale, zero_point: 0 }) = spec.quantization {
        Some(scale)
    } else {
        None
    }
}

/// The four gates' products with `rows` vectors, and the factor of each gate's sums.
fn gates(
    draft: &Draft,
    (site, layer): (&Site, &IntegerLstm),
    positions: [Option<usize>; 4],
    (input, rows): (ByteScale, usize),
    bias: Vec<i32>,
) -> Option<(Convolution, [Multiplier; 4])> {
    let tensors = positions.iter().map(|&at| site.known(at?)).collect::<Option<Vec<_>>>()?;
    let scales =
        positions.iter().map(|&at| symmetric_scale(site.spec(at?)?)).collect::<Option<Vec<_>>>()?;
    let (shape, isa) = (FilterShape::matrix(bias.len(), tensors[0].dims()[1]), draft.isa);
    let largest = f64::from(bias.iter().map(|bias| bias.unsigned_abs()).max()?)
        + shape.run as f64 * 255.0 * 128.0;
    (shape.run > 0 && largest < 2e9).then_some(())?;
    let usage = if rows == 1 { Usage::OneRow } else { Usage::Rows };
    let filter = draft.filter(&tensors, vec![usage as usize], || {
        let weights =
            tensors.iter().flat_map(|tensor| tensor.bytes()).map(|byte| byte.cast_signed().into());
        Filter::integers(isa, shape, &weights.collect::<Vec<_>>(), usage)
    });
    let geometry = Geometry {
        height: Slide::pointwise(1),
        width: Slide::pointwise(rows),
        channels: shape.run,
    };
    let destination = Destination { pixel: 4 * shape.columns, residual: None };
    let epilogue = Epilogue::Integer { input_zero: input.zero_point, bias, requantize: None };
    let factor = |gate: usize| {
        f64::from(scales[gate]) * (f64::from(input.scale) / f64::from(layer.gate_scales[gate]))
    };
    let factors = std::array::from_fn(|gate| Multiplier::new(factor(gate)));
    Some((
        Convolution::new(
            isa,
            (geometry, Storage::default()),
            (filter, shape),
            &epilogue,
            destination,
        ),
        factors,
    ))
}

pub(super) fn lstm(draft: &mut Draft, site: &Site, layer: &IntegerLstm) -> Option<Vec<Layout>> {
    let at = LstmInputs::from_list((0..).map(Some));
    let extras = [at.projection].into_iter().chain(at.peepholes).chain(at.norms);
    (!extras.flatten().any(|position| site.has(position))).then_some(())?;
    let order = if layer.sequence.batch_major { [1, 0, 2] } else { [0, 1, 2] };
    let x = site.layout(draft, 0)?.permuted(&order);
    let (steps, batch, units) = (x.dims[0], x.dims[1], site.outputs[2][1]);
    let bias = |&at: &Option<usize>| {
        site.optional(at?)?.map_or(Some(vec![0; units]), |bias| Some(bias.values().ok()?.to_vec()))
    };
    let bias = at.biases.iter().map(bias).collect::<Option<Vec<_>>>()?.concat();
    let [x_scale, h_scale] = [site.spec(0)?, site.spec(at.h?)?].map(ByteScale::quantized);
    let (early, early_factors) =
        gates(draft, (site, layer), at.weights, (x_scale?, steps * batch), bias)?;
    let (product, late_factors) =
        gates(draft, (site, layer), at.recurrent, (h_scale?, batch), vec![0; 4 * units])?;
    let cell_scale = symmetric_scale(site.spec(at.c?)?)?;
    let cell_bits = Some((15.0 + cell_scale.log2()).round() as u32).filter(|&bits| bits < 16)?;

    let multiply_adds = |depth: usize| (steps * batch * 4 * units * depth) as u64;
    let recipe =
        Recipe::new(format!("recurrent inputs, depth {}", x.dims[2]), early, 1, [Reach::Whole; 2]);
    let recipe =
        Recipe { multiply_adds: multiply_adds(x.dims[2]), split: Split::Columns, ..recipe };
    let x = draft.dense(&x);
    let sums =
        draft.compute(Work::Settled(recipe), vec![x], DataType::I32, &[steps, batch, 4 * units]);
    let initial = [site.layout(draft, at.h?)?, site.layout(draft, at.c?)?];
    let [h, c] = initial.map(|state| draft.duplicate(&state).shared());
    // The states are written twice, so no later node may take over their first writers.
    [&h, &c].into_iter().for_each(|state| draft.buffers[state.buffer.0].writer = None);
    let kernel = Steps {
        size: [steps, batch, units],
        reverse: layer.sequence.reverse,
        product,
        factors: [early_factors, late_factors],
        tables: [None, Some(3), Some(cell_bits)].map(table),
        cell_bits,
        cell_bound: layer
            .cell_clip
            .map(|clip| (clip / cell_scale) as i64)
            .filter(|&bound| bound > 0)
            .unwrap_or(i64::MAX),
        to_hidden: Multiplier::new(1.0 / f64::from(1 << 30) / f64::from(layer.hidden_scale)),
        hidden_zero: layer.hidden_zero_point.into(),
    };
    let recipe =
        Recipe::new(format!("recurrent steps, {units} units"), kernel, steps, [Reach::Whole; 6]);
    let extra_nanos = (steps * batch * units) as f64 * 12.0;
    let recipe =
        Recipe { multiply_adds: multiply_adds(units), extra_nanos, split: Split::Never, ..recipe };
    let sequence = draft.temporary(DataType::I8, &[steps, batch, units]);
    draft.push(
        Work::Settled(recipe),
        vec![sequence.clone(), h.clone(), c.clone()],
        vec![sums, h.clone(), c.clone()],
    );
    Some(vec![sequence.permuted(&order), h, c])
}

/// Outputs: the sequence, and `h` and `c`, which it updates in place. Input: the sums of `W x + bias`.
/// Each row of work is one step.
#[derive(Debug)]
struct Steps {
    /// Steps, batch and units.
    size: [usize; 3],
    reverse: bool,
    product: Convolution,
    /// For the input's sums, then the recurrent ones.
    factors: [[Multiplier; 4]; 2],
    /// For the gates, the candidate and the cell.
    tables: [&'static Table; 3],
    cell_bits: u32,
    cell_bound: i64,
    to_hidden: Multiplier,
    hidden_zero: i64,
}

impl Steps {
    fn sum_bytes(&self) -> usize {
        (self.size[1] * self.size[2] * 16).next_multiple_of(64)
    }
}

impl Kernel for Steps {
    fn run(&self, memory: &Memory, operands: &[Operand], rows: Range<usize>) {
        let ([steps, batch, units], scratch) = (self.size, operands[operands.len() - 1]);
        let [sequence, h, c] = [0, 1, 2].map(|index| memory.write(&operands[index], 0));
        let [gate, candidate, squash] =
            self.tables.map(|table| move |x: i64| i64::from(table[usize::from(x as u16)]));
        for time in rows.map(|step| if self.reverse { steps - 1 - step } else { step }) {
            self.product.run(
                memory,
                &[
                    scratch,
                    operands[1],
                    Operand { start: scratch.start + self.sum_bytes(), ..scratch },
                ],
                0..1,
            );
            let early = memory.read(&operands[3], 0).cast::<i32>().skip(time * batch * 4 * units);
            let late = memory.read(&scratch, 0).cast::<i32>();
            for (entry, unit) in
                (0..batch).flat_map(|entry| (0..units).map(move |unit| (entry, unit)))
            {
                let sum = |index: usize| {
                    let at = (entry * 4 + index) * units + unit;
                    let first = saturate(self.factors[0][index].apply(early.get(at).into()));
                    saturate(first + self.factors[1][index].apply(late.get(at).into()))
                };
                let at = entry * units + unit;
                let kept = shift_down(gate(sum(1)) * i64::from(c.cast::<i16>().get(at)), 15);
                let added = shift_down(gate(sum(0)) * candidate(sum(2)), 15 + self.cell_bits);
                let cell = saturate(kept + added).clamp(-self.cell_bound, self.cell_bound);
                let hidden = self.to_hidden.apply(gate(sum(3)) * squash(cell)) + self.hidden_zero;
                let stored = (hidden.clamp(-128, 127) + 128) as u8;
                c.cast().set(at, cell as i16);
                h.set(at, stored);
                sequence.set(time * batch * units + at, stored);
            }
        }
    }

    fn scratch(&self) -> usize {
        self.sum_bytes() + self.product.scratch()
    }

    fn weights(&self) -> &[u8] {
        self.product.weights()
    }
}
