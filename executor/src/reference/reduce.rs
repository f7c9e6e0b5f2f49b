//! Reductions, running totals and searches for extremes.

use std::cmp::Ordering;

use burst_model::Tensor;
use burst_model::infer::{Kind, reduced_axes};
use burst_model::op::{Axis, Binary, Reduce};

use super::layout::{Groups, count};
use super::normalize::largest;
use super::number::{Number, by_kind};
use super::quantized::Affine;
use super::{Job, Result};

pub fn reduce(job: &Job, kind: Reduce) -> Result<Tensor> {
    let (input, dims) = (job.input(0), job.dims(0));
    let reduced = reduced_axes(dims.len(), job.optional_list(1).as_deref())?;
    let groups = Groups::new(dims, |axis| reduced[axis]);
    match kind {
        Reduce::Mean | Reduce::Sum if input.kind() == Kind::Quantized => {
            let (x, output) = (input.centered()?, Affine::of(&job.outputs[0], 0));
            let sums = groups.iter().map(|group| group.map(|at| x[at]).sum());
            let count = if kind == Reduce::Mean { groups.members.len() } else { 1 };
            job.store(0, sums.map(|sum| output.mean(input.affine(), sum, count)))
        }
        Reduce::LogSumExp => {
            let x = input.reals()?;
            let results = groups.iter().map(|group| {
                let peak = Some(largest(group.clone().map(|at| x[at]))).filter(|x| x.is_finite());
                let shift = peak.unwrap_or(0.0);
                group.map(|at| (x[at] - shift).exp()).sum::<f64>().ln() + shift
            });
            job.store_reals(0, results)
        }
        _ => by_kind!(fold, job, kind, &groups),
    }
}

fn fold<T: Number>(job: &Job, kind: Reduce, groups: &Groups) -> Result<Tensor> {
    let (x, dtype) = (T::read(job.input(0))?, job.tensor(0).dtype());
    let [lowest, highest] = T::limits(dtype);
    let (function, identity) = match kind {
        Reduce::Product => (Binary::Mul, T::from(1)),
        Reduce::Min => (Binary::Min, highest),
        Reduce::Max => (Binary::Max, lowest),
        _ => (Binary::Add, T::from(0)),
    };
    let len = T::from(groups.members.len() as i32);
    let results = groups.iter().map(|group| {
        let total = group.fold(identity, |total, at| T::combine(function, dtype, total, x[at]));
        if kind == Reduce::Mean { T::combine(Binary::Div, dtype, total, len) } else { total }
    });
    T::store(job, 0, results)
}

pub fn cumulate<T: Number>(
    job: &Job,
    product: bool,
    exclusive: bool,
    reverse: bool,
) -> Result<Tensor> {
    let (mut values, dtype) = (T::read(job.input(0))?, job.tensor(0).dtype());
    let mut groups = Groups::along(job.dims(0), job.axis(job.list(1)[0])?);
    if reverse {
        groups.members.reverse();
    }
    let function = if product { Binary::Mul } else { Binary::Add };
    for group in groups.iter() {
        group.fold(T::from(i32::from(product)), |before, at| {
            let after = T::combine(function, dtype, before, values[at]);
            values[at] = if exclusive { before } else { after };
            after
        });
    }
    T::store(job, 0, values)
}

/// Which elements come first.
#[derive(Clone, Copy)]
pub struct Order {
    pub largest: bool,
    pub last: bool,
}

impl Order {
    /// A total order of offsets into `x`, in which NaN counts as the largest value.
    fn compare<T: Number>(self, x: &[T], a: usize, b: usize) -> Ordering {
        let is_nan = |at: usize| x[at].partial_cmp(&x[at]).is_none();
        let by_value = x[a].partial_cmp(&x[b]).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)));
        let flipped = |order: Ordering, flip| if flip { order.reverse() } else { order };
        flipped(by_value, self.largest).then(flipped(a.cmp(&b), self.last))
    }
}

pub fn arg_reduce<T: Number>(job: &Job, axis: Axis, order: Order) -> Result<Tensor> {
    let (x, groups) = (T::read(job.input(0))?, Groups::along(job.dims(0), job.axis(axis)?));
    let best = |start: &usize| {
        let offset = |position: usize| start + groups.members[position];
        (0..groups.members.len()).min_by(|&a, &b| order.compare(&x, offset(a), offset(b)))
    };
    job.store_indices(0, groups.starts.iter().filter_map(best))
}

pub fn top_k<T: Number>(job: &Job, axis: Axis, order: Order) -> Result<Vec<Tensor>> {
    let (x, dims, axis) = (T::read(job.input(0))?, job.dims(0), job.axis(axis)?);
    let (mut picked, mut sorted) = (vec![0; count(job.output_dims(0))], Vec::new());
    let (sources, targets) = (Groups::along(dims, axis), Groups::along(job.output_dims(0), axis));
    for (source, target) in sources.iter().zip(targets.iter()) {
        sorted.clear();
        sorted.extend(source);
        sorted.sort_unstable_by(|&a, &b| order.compare(&x, a, b));
        target.zip(&sorted).for_each(|(target, &source)| picked[target] = source);
        job.spend(sorted.len())?;
    }
    let inner = count(&dims[axis + 1..]);
    let positions =
        job.store_indices(1, picked.iter().map(|offset| offset / inner % dims[axis]))?;
    Ok(vec![job.pick(0, 1, picked)?, positions])
}
