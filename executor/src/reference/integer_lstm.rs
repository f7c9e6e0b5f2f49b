//! The LSTM with 8-bit weights and a 16-bit cell state.

use burst_model::Tensor;
use burst_model::op::{IntegerLstm, LstmInputs};

use super::fixed_point::{Multiplier, ONE, saturate, shift_down, sigmoid, tanh};
use super::recurrent::{Rows, at, peepholes, walk};
use super::{Argument, Job, Result};

/// Weights, and the factor from their products to the units of a result.
struct Scaled {
    rows: Rows,
    factor: Multiplier,
}

impl Scaled {
    fn new(weights: Option<Argument>, factor: f64) -> Result<Option<Self>> {
        let Some(weights) = weights else { return Ok(None) };
        let factor = Multiplier::new(f64::from(weights.affine().scale) * factor);
        Ok(Some(Self { rows: Rows::new(weights, weights.centered()?), factor }))
    }

    fn product(&self, row: usize, vector: &[f64], bias: f64) -> i64 {
        self.factor.apply((self.rows.dot(row, vector) + bias) as i64)
    }
}

struct Gate {
    weights: Option<Scaled>,
    recurrent: Option<Scaled>,
    peephole: Option<Scaled>,
    norm: Option<Scaled>,
    /// Stands in for a variance of zero.
    least_variance: i64,
    bias: Option<Rows>,
}

impl Gate {
    /// The sums that enter the activation, with 12 fraction bits.
    fn sums(&self, x: &[f64], h: &[f64], c: &[i64], sums: &mut [i64]) {
        let (Some(weights), Some(recurrent)) = (&self.weights, &self.recurrent) else { return };
        let early_bias = self.bias.as_ref().filter(|_| self.norm.is_none());
        for (unit, sum) in sums.iter_mut().enumerate() {
            *sum = saturate(weights.product(unit, x, at(early_bias, unit)));
            *sum = saturate(*sum + recurrent.product(unit, h, 0.0));
            if let Some(Scaled { rows, factor }) = &self.peephole {
                *sum = saturate(*sum + factor.apply(rows.row(0)[unit] as i64 * c[unit]));
            }
        }
        if let Some(norm) = &self.norm {
            self.normalize(norm, sums);
        }
    }

    /// Works with ten more fraction bits, truncating as it divides.
    fn normalize(&self, norm: &Scaled, sums: &mut [i64]) {
        let len = sums.len().max(1) as i64;
        let mean = sums.iter().sum::<i64>() * 1024 / len;
        let squares = sums.iter().map(|sum| sum * sum).sum::<i64>() * ((1 << 20) / len);
        let variance = (squares - mean * mean) / (1 << 20);
        let variance = if variance < 1 { self.least_variance } else { variance };
        let inverse_deviation = Multiplier::inverse_sqrt(variance);
        for (unit, sum) in sums.iter_mut().enumerate() {
            let standard = inverse_deviation.apply(1024 * *sum - mean);
            let weighted = standard * norm.rows.row(0)[unit] as i64;
            let biased = weighted + at(self.bias.as_ref(), unit) as i64;
            *sum = saturate(norm.factor.apply(shift_down(biased, 10)));
        }
    }
}

fn stored(input: Option<Argument>) -> Option<Rows> {
    input.map(|input| Rows::new(input, input.tensor.to_floats()))
}

/// Bounds a stored value by a clip given in real units.
fn clip(x: i64, bound: Option<f32>, scale: f32) -> i64 {
    let bound = bound.map(|bound| (bound / scale) as i64).filter(|&bound| bound > 0);
    bound.map_or(x, |bound| x.clamp(-bound, bound))
}

pub fn lstm(job: &Job, layer: &IntegerLstm) -> Result<Vec<Tensor>> {
    let named = LstmInputs::from_list(job.inputs.iter().copied());
    let [x, h, c] = [0, 18, 19].map(|position| job.input(position).affine());
    let cell_bits = (15.0 + c.scale.log2()).round() as u32;
    let gate = |gate: usize| -> Result<Gate> {
        let per_unit = |scale: f64| scale / f64::from(layer.gate_scales[gate]);
        let norm_scale = named.norms[gate].map_or(0.0, |norm| norm.affine().scale);
        Ok(Gate {
            weights: Scaled::new(named.weights[gate], per_unit(x.scale.into()))?,
            recurrent: Scaled::new(named.recurrent[gate], per_unit(h.scale.into()))?,
            peephole: Scaled::new(
                peepholes(&named)[gate],
                per_unit(f64::from(1 << cell_bits) / 32768.0),
            )?,
            norm: Scaled::new(named.norms[gate], 4096.0)?,
            least_variance: ((10_000.0 * norm_scale) as i64).max(1),
            bias: stored(named.biases[gate]),
        })
    };
    let gates = [gate(0)?, gate(1)?, gate(2)?, gate(3)?];
    let projection =
        Scaled::new(named.projection, f64::from(layer.hidden_scale) / f64::from(h.scale))?;
    let projection_bias = stored(named.projection_bias);
    let projection_scale = named.projection.map_or(1.0, |weights| weights.affine().scale);
    let to_hidden = Multiplier::new(1.0 / f64::from(1 << 30) / f64::from(layer.hidden_scale));
    let (h_zero, hidden_zero) = (i64::from(h.zero_point), i64::from(layer.hidden_zero_point));

    // `x`, `h` and `hidden` are kept less their zero points.
    let inputs = Rows::new(job.input(0), job.input(0).centered()?);
    let (mut states, mut cells) = (job.input(18).centered()?, job.list(19));
    let units = job.output_dims(2)[1];
    let [mut input, mut forget, mut candidate, mut output] = [(); 4].map(|()| vec![0; units]);
    let mut hidden = vec![0.0; units];
    let sequence = walk(job, layer.sequence, None, &mut states, |step, state| {
        let (x, cell) = (inputs.row(step.row), &mut cells[step.entry * units..][..units]);
        gates[0].sums(x, state, cell, &mut input);
        gates[1].sums(x, state, cell, &mut forget);
        gates[2].sums(x, state, cell, &mut candidate);
        for (unit, cell) in cell.iter_mut().enumerate() {
            let forget = sigmoid(forget[unit]);
            let input =
                if gates[0].weights.is_some() { sigmoid(input[unit]) } else { ONE - forget };
            let added = shift_down(input * tanh(candidate[unit], 3), 15 + cell_bits);
            *cell =
                clip(saturate(shift_down(forget * *cell, 15) + added), layer.cell_clip, c.scale);
        }
        gates[3].sums(x, state, cell, &mut output);
        for (unit, hidden) in hidden.iter_mut().enumerate() {
            let steps = to_hidden.apply(sigmoid(output[unit]) * tanh(cell[unit], cell_bits));
            *hidden = ((steps + hidden_zero).clamp(-128, 127) - hidden_zero) as f64;
        }
        for (line, state) in state.iter_mut().enumerate() {
            let stored = projection.as_ref().map_or_else(
                || hidden[line] as i64 + hidden_zero,
                |weights| {
                    let steps = weights.product(line, &hidden, at(projection_bias.as_ref(), line));
                    clip((steps + h_zero).clamp(-128, 127), layer.projection_clip, projection_scale)
                },
            );
            *state = (stored - h_zero) as f64;
        }
    })?;
    let store =
        |output, values: Vec<f64>| job.store(output, values.iter().map(|x| x + h_zero as f64));
    Ok(vec![
        store(0, sequence)?,
        store(1, states)?,
        job.store_integers(2, cells.into_iter().map(i128::from))?,
    ])
}
