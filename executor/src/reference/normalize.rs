//! Softmax and the normalisations.

use burst_model::Tensor;
use burst_model::infer::{Kind, reduced_axes};
use burst_model::op::Axis;

use super::layout::{Groups, broadcast};
use super::quantized::{Affine, SOFTMAX_MAX_LEN, softmax_weight};
use super::{Job, Result};

pub fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::NEG_INFINITY, f64::max)
}

pub fn softmax(job: &Job, axis: Axis, beta: f32, log: bool) -> Result<Tensor> {
    let (input, groups) = (job.input(0), Groups::along(job.dims(0), job.axis(axis)?));
    let bytes = input.kind() == Kind::Quantized && input.tensor.dtype().size() == 1;
    if bytes && !log && beta > 0.0 && groups.members.len() <= SOFTMAX_MAX_LEN {
        return softmax_of_bytes(job, &groups, beta);
    }
    let mut values = input.reals()?;
    groups.update(&mut values, |row| {
        row.iter_mut().for_each(|x| *x *= f64::from(beta));
        let peak = largest(row.iter().copied());
        let sum: f64 = row.iter().map(|x| (x - peak).exp()).sum();
        for x in row.iter_mut() {
            *x = if log { *x - peak - sum.ln() } else { (*x - peak).exp() / sum };
        }
        job.spend(row.len())
    })?;
    job.store_reals(0, values)
}

fn softmax_of_bytes(job: &Job, groups: &Groups, beta: f32) -> Result<Tensor> {
    let (scale, output) = (job.input(0).affine().scale, Affine::of(&job.outputs[0], 0));
    let mut values = job.input(0).centered()?;
    groups.update(&mut values, |row| {
        let peak = largest(row.iter().copied());
        row.iter_mut().for_each(|x| *x = softmax_weight((peak - *x) as u8, scale, beta).into());
        let factor = 1.0 / (row.iter().sum::<f64>() as f32 * output.scale);
        row.iter_mut().for_each(|x| *x = output.settle(*x as f32 * factor));
        job.spend(row.len())
    })?;
    job.store(0, values)
}

/// Scales values to a mean square of 1, after removing their mean if `center`.
pub fn standardize(values: &mut [f64], epsilon: f64, center: bool) {
    let len = values.len() as f64;
    let mean = if center { values.iter().sum::<f64>() / len } else { 0.0 };
    let variance = values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len;
    values.iter_mut().for_each(|x| *x = (*x - mean) / (variance + epsilon).sqrt());
}

pub fn normalize(job: &Job, axes: &[Axis], epsilon: f32, center: bool) -> Result<Tensor> {
    let (dims, mut values) = (job.dims(0), job.reals(0)?);
    let spanned = reduced_axes(dims.len(), Some(axes))?;
    Groups::new(dims, |axis| spanned[axis]).update(&mut values, |group| {
        standardize(group, epsilon.into(), center);
        job.spend(group.len())
    })?;
    if let Some(scale) = job.optional_reals(1)? {
        values.iter_mut().zip(broadcast(job.dims(1), dims)).for_each(|(x, at)| *x *= scale[at]);
    }
    if let Some(bias) = job.optional_reals(2)? {
        values.iter_mut().zip(broadcast(job.dims(2), dims)).for_each(|(x, at)| *x += bias[at]);
    }
    job.store_reals(0, values)
}

pub fn local_response(job: &Job, axis: Axis, reach: [usize; 2], terms: [f32; 3]) -> Result<Tensor> {
    let ([before, after], [bias, alpha, beta]) = (reach, terms.map(f64::from));
    let (mut values, mut squares) = (job.reals(0)?, Vec::new());
    Groups::along(job.dims(0), job.axis(axis)?).update(&mut values, |row| {
        squares.clear();
        squares.extend(row.iter().map(|x| x * x));
        row.iter_mut().enumerate().try_for_each(|(at, x)| {
            let last = at.saturating_add(after).min(squares.len() - 1);
            let window = &squares[at.saturating_sub(before)..=last];
            *x /= (bias + alpha * window.iter().sum::<f64>()).powf(beta);
            job.spend(window.len())
        })
    })?;
    job.store_reals(0, values)
}
