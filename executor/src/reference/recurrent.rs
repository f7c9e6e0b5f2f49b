//! Recurrent layers on real values.

use burst_model::Tensor;
use burst_model::op::{Gru, Lstm, LstmInputs, Rnn, Sequence, Unary};

use super::elementwise::apply;
use super::indexing::position;
use super::layout::count;
use super::normalize::standardize;
use super::{Argument, Job, Result};

/// One time step of one batch entry.
#[derive(Clone, Copy)]
pub struct Step {
    /// Its row in the sequences that go in and out.
    pub row: usize,
    pub entry: usize,
}

/// Calls `advance` on every step in order, to update that entry's row of `h`. Returns the sequence
/// of those rows, which is zero past an entry's length.
pub fn walk<T: Copy + Default>(
    job: &Job,
    sequence: Sequence,
    lengths: Option<Vec<i64>>,
    h: &mut [T],
    mut advance: impl FnMut(Step, &mut [T]),
) -> Result<Vec<T>> {
    let ([first, second, _], width) = (job.sizes(0), job.output_dims(0)[2]);
    let (time, batch) = if sequence.batch_major { (second, first) } else { (first, second) };
    let work = 4 * job.tensor(2).len();
    let mut outputs = vec![T::default(); count(job.output_dims(0))];
    for entry in 0..batch {
        let steps =
            lengths.as_ref().map_or(Ok(time), |all| position(all[entry], time + 1, false))?;
        let h = &mut h[entry * width..][..width];
        for step in 0..steps {
            let at = if sequence.reverse { steps - 1 - step } else { step };
            let row = if sequence.batch_major { entry * time + at } else { at * batch + entry };
            advance(Step { row, entry }, h);
            outputs[row * width..][..width].copy_from_slice(h);
            job.spend(work)?;
        }
    }
    Ok(outputs)
}

/// An input as rows along its last axis.
pub struct Rows {
    values: Vec<f64>,
    width: usize,
}

impl Rows {
    pub fn new(input: Argument, values: Vec<f64>) -> Self {
        Self { values, width: input.tensor.dims().last().copied().unwrap_or(1) }
    }

    /// The real values of a job's inputs.
    fn all(job: &Job) -> Result<Vec<Option<Self>>> {
        let read = |input: Argument| Ok(Self::new(input, input.reals()?));
        job.inputs.iter().map(|input| input.map(read).transpose()).collect()
    }

    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.width..][..self.width]
    }

    pub fn dot(&self, row: usize, vector: &[f64]) -> f64 {
        self.row(row).iter().zip(vector).map(|(a, b)| a * b).sum()
    }
}

// Absent weights and vectors count as zeros.

fn dot(matrix: Option<&Rows>, row: usize, vector: &[f64]) -> f64 {
    matrix.map_or(0.0, |matrix| matrix.dot(row, vector))
}

pub fn at(vector: Option<&Rows>, position: usize) -> f64 {
    vector.map_or(0.0, |vector| vector.values[position])
}

fn row(sequence: Option<&Rows>, step: Step) -> &[f64] {
    sequence.map_or(&[], |sequence| sequence.row(step.row))
}

fn initial(job: &Job, state: Option<&Rows>, output: usize) -> Vec<f64> {
    (0..count(job.output_dims(output))).map(|position| at(state, position)).collect()
}

fn clip(x: f64, bound: Option<f32>) -> f64 {
    bound.map_or(x, |bound| x.clamp((-bound).into(), bound.into()))
}

/// The sequence that the main weights read.
fn main_input<'a>(
    sequence: Sequence,
    x: Option<&'a Rows>,
    aux: Option<&'a Rows>,
    weighted: bool,
) -> Option<&'a Rows> {
    aux.filter(|_| sequence.reverse && !weighted).or(x)
}

fn numbered<const N: usize>(inputs: &[Option<Rows>]) -> [Option<&Rows>; N] {
    std::array::from_fn(|position| inputs.get(position)?.as_ref())
}

pub fn rnn(job: &Job, layer: &Rnn) -> Result<Vec<Tensor>> {
    let inputs = Rows::all(job)?;
    let [x, weights, recurrent, bias, h, _, aux, aux_weights] = numbered(&inputs);
    let x = main_input(layer.sequence, x, aux, aux_weights.is_some());
    let (mut h, mut next) = (initial(job, h, 1), vec![0.0; job.output_dims(1)[1]]);
    let sequence = walk(job, layer.sequence, job.optional_list(5), &mut h, |step, h| {
        for (unit, next) in next.iter_mut().enumerate() {
            let inputs = dot(weights, unit, row(x, step)) + dot(aux_weights, unit, row(aux, step));
            let sum = inputs + dot(recurrent, unit, h) + at(bias, unit);
            *next = apply(layer.activation, clip(sum, layer.gate_clip));
        }
        h.copy_from_slice(&next);
    })?;
    Ok(vec![job.store(0, sequence)?, job.store(1, h)?])
}

pub fn gru(job: &Job, layer: &Gru) -> Result<Vec<Tensor>> {
    let inputs = Rows::all(job)?;
    let [x, weights, recurrent, bias, recurrent_bias, h] = numbered(&inputs);
    let (units, mut h) = (job.output_dims(1)[1], initial(job, h, 1));
    let (mut reset_h, mut next) = (vec![0.0; units], vec![0.0; units]);
    let activate = |function: Unary, sum| apply(function, clip(sum, layer.gate_clip));
    let sequence = walk(job, layer.sequence, job.optional_list(6), &mut h, |step, h| {
        let from_x = |line| dot(weights, line, row(x, step)) + at(bias, line);
        let from_state = |line, h: &[f64]| dot(recurrent, line, h) + at(recurrent_bias, line);
        let gate = |line| activate(layer.gate, from_x(line) + from_state(line, h));
        for (unit, reset_h) in reset_h.iter_mut().enumerate() {
            *reset_h = gate(units + unit) * h[unit];
        }
        for (unit, next) in next.iter_mut().enumerate() {
            let line = 2 * units + unit;
            let memory = match layer.linear_before_reset {
                true => gate(units + unit) * from_state(line, h),
                false => from_state(line, &reset_h),
            };
            let (update, candidate) =
                (gate(unit), activate(layer.candidate, from_x(line) + memory));
            *next = (1.0 - update) * candidate + update * h[unit];
        }
        h.copy_from_slice(&next);
    })?;
    Ok(vec![job.store(0, sequence)?, job.store(1, h)?])
}

/// The peephole of each gate; the cell gate has none.
pub fn peepholes<T: Copy>(named: &LstmInputs<T>) -> [Option<T>; 4] {
    let [input, forget, output] = named.peepholes;
    [input, forget, None, output]
}

pub fn lstm(job: &Job, layer: &Lstm) -> Result<Vec<Tensor>> {
    let inputs = Rows::all(job)?;
    let named = LstmInputs::from_list(inputs.iter().map(Option::as_ref));
    let weighted = named.aux_weights.iter().any(Option::is_some);
    let (x, peepholes) =
        (main_input(layer.sequence, named.x, named.aux, weighted), peepholes(&named));
    let (mut h, mut cells) = (initial(job, named.h, 1), initial(job, named.c, 2));
    let units = job.output_dims(2)[1];
    let [mut input, mut forget, mut candidate, mut output] = [(); 4].map(|()| vec![0.0; units]);
    let sequence = walk(job, layer.sequence, job.optional_list(24), &mut h, |step, h| {
        let c = &mut cells[step.entry * units..][..units];
        let gate = |gate: usize, function: Unary, c: &[f64], sums: &mut [f64]| {
            for (unit, sum) in sums.iter_mut().enumerate() {
                *sum = dot(named.weights[gate], unit, row(x, step))
                    + dot(named.aux_weights[gate], unit, row(named.aux, step))
                    + dot(named.recurrent[gate], unit, h)
                    + peepholes[gate].map_or(0.0, |weights| weights.values[unit] * c[unit]);
            }
            if let Some(norm) = named.norms[gate] {
                standardize(sums, 1e-8, true);
                sums.iter_mut().zip(&norm.values).for_each(|(sum, weight)| *sum *= weight);
            }
            for (unit, sum) in sums.iter_mut().enumerate() {
                *sum = apply(function, clip(*sum + at(named.biases[gate], unit), layer.gate_clip));
            }
        };
        gate(0, layer.gate, c, &mut input);
        gate(1, layer.gate, c, &mut forget);
        gate(2, layer.candidate, c, &mut candidate);
        for (unit, c) in c.iter_mut().enumerate() {
            let input = if named.weights[0].is_some() { input[unit] } else { 1.0 - forget[unit] };
            *c = clip(forget[unit] * *c + input * candidate[unit], layer.cell_clip);
        }
        gate(3, layer.gate, c, &mut output);
        output.iter_mut().zip(c).for_each(|(output, c)| *output *= apply(layer.output, *c));
        let Some(projection) = named.projection else { return h.copy_from_slice(&output) };
        for (line, h) in h.iter_mut().enumerate() {
            let sum = projection.dot(line, &output) + at(named.projection_bias, line);
            *h = clip(sum, layer.projection_clip);
        }
    })?;
    Ok(vec![job.store(0, sequence)?, job.store(1, h)?, job.store(2, cells)?])
}
