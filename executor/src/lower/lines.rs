//! Softmax, normalisation and reductions.

use burst_kernels::{Arithmetic, Block, LineFunction, Lines};
use burst_model::DataType;
use burst_model::infer::reduced_axes;
use burst_model::op::{Axis, Pool, Reduce};

use super::Site;
use super::elementwise::{arithmetic, map};
use super::pool::{pool_spans, whole};
use super::site::ByteScale;
use crate::plan::{Draft, Layout, Reach, Recipe, Task, Work, row_axes};
use crate::reference::quantized::{SOFTMAX_MAX_LEN, softmax_weight};

/// The recipe for dense `x`, whose last `axes` axes make a line.
fn recipe(draft: &Draft, name: &str, function: LineFunction, x: &Layout, axes: usize) -> Recipe {
    let outer = &x.dims[..x.dims.len() - axes];
    let rows: usize = outer.iter().take(row_axes(x.dims.len())).product();
    let lines = outer.iter().product::<usize>() / rows;
    let (row, (_, result)) = (x.bytes() / rows, function.sizes());
    let reaches = [result.map_or(row, |size| lines * size), row].map(Reach::Rows);
    Recipe::new(name, Lines::new(draft.isa, function, lines, x.len() / rows / lines), rows, reaches)
}

/// The axes in the memory order of `x`, but with the chosen ones last.
fn chosen_last(x: &Layout, chosen: &[bool]) -> Vec<usize> {
    let mut order = x.memory_order();
    order.sort_by_key(|&axis| chosen[axis].then_some(axis));
    order
}

pub(super) fn softmax(
    draft: &mut Draft,
    site: &Site,
    axis: Axis,
    beta: f32,
    log: bool,
) -> Option<Layout> {
    let (x, axis) = (site.layout(draft, 0)?, site.axis(axis)?);
    let (len, rank) = (x.dims[axis], x.dims.len());
    (beta > 0.0 && beta.is_finite()).then_some(())?;
    let mut order = chosen_last(&x, &(0..rank).map(|other| other == axis).collect::<Vec<_>>());
    let (stored, lanes) = (x.memory_order(), draft.isa.lanes());
    let place = stored.iter().position(|&other| other == axis)?;
    let width: usize = stored[place + 1..].iter().map(|&other| x.dims[other]).product();
    let (function, axes) = if x.dtype != DataType::F32 {
        let (from, to) =
            (ByteScale::quantized(site.spec(0)?)?, ByteScale::quantized(site.output_spec())?);
        (!log && len <= SOFTMAX_MAX_LEN && to.scale > 1e-30).then_some(())?;
        let powers = Box::new(std::array::from_fn(|distance| {
            softmax_weight(distance as u8, from.scale, beta)
        }));
        (LineFunction::SoftmaxBytes { powers, scale: to.scale, range: to.range() }, 1)
    } else if !log && width >= lanes {
        order = stored;
        (LineFunction::SoftmaxColumns { beta, width }, rank - place)
    } else if !log && len <= lanes / 2 && x.len() / len >= 4 * lanes {
        // Many short lines are faster side by side.
        order.rotate_right(1);
        (LineFunction::SoftmaxColumns { beta, width: x.len() / len }, rank)
    } else {
        (LineFunction::Softmax { beta, log }, 1)
    };
    let x = draft.dense(&x.permuted(&order));
    let work = Work::Settled(recipe(draft, "softmax", function, &x, axes));
    Some(draft.compute(work, vec![x.clone()], site.output_spec().dtype, &x.dims).unpermuted(&order))
}

/// A normalisation of the last axes of a dense tensor.
#[derive(Clone, Debug)]
pub(crate) struct Normalization {
    axes: usize,
    epsilon: f32,
    center: bool,
    scale: Vec<f32>,
    bias: Vec<f32>,
}

impl Normalization {
    pub(super) fn shift(&mut self, more: &[f32], view: &Layout) -> Option<()> {
        (view.channels() == self.bias.len())
            .then(|| self.bias.iter_mut().zip(more).for_each(|(bias, more)| *bias += more))
    }

    pub(super) fn stretch(&mut self, factors: &[f32], view: &Layout) -> Option<()> {
        (view.channels() == self.bias.len()).then(|| {
            for numbers in [&mut self.scale, &mut self.bias] {
                numbers.iter_mut().zip(factors).for_each(|(number, factor)| *number *= factor);
            }
        })
    }

    pub(crate) fn recipe(&self, draft: &Draft, task: &Task) -> Recipe {
        let (scale, bias) = (Block::of(&self.scale), Block::of(&self.bias));
        let function =
            LineFunction::Normalize { epsilon: self.epsilon, center: self.center, scale, bias };
        recipe(draft, "normalise", function, &task.inputs[0], self.axes)
    }
}

pub(super) fn normalize_last(
    draft: &mut Draft,
    x: &Layout,
    axes: usize,
    epsilon: f32,
    center: bool,
) -> Layout {
    let (x, len) = (draft.dense(x), x.dims[x.dims.len() - axes..].iter().product());
    let work = Work::Normalize(Normalization {
        axes,
        epsilon,
        center,
        scale: vec![1.0; len],
        bias: vec![0.0; len],
    });
    draft.compute(work, vec![x.clone()], DataType::F32, &x.dims)
}

pub(super) fn normalize(
    draft: &mut Draft,
    site: &Site,
    axes: &[Axis],
    epsilon: f32,
    center: bool,
) -> Option<Layout> {
    let x = site.layout(draft, 0).filter(|x| x.dtype == DataType::F32)?;
    let chosen = reduced_axes(x.dims.len(), Some(axes)).ok()?;
    let (order, count) =
        (chosen_last(&x, &chosen), chosen.iter().filter(|&&chosen| chosen).count());
    let mut y =
        normalize_last(draft, &x.permuted(&order), count, epsilon, center).unpermuted(&order);
    for (position, operation) in [(1, Arithmetic::Mul), (2, Arithmetic::Add)] {
        let Some(operand) = site.layout(draft, position) else { continue };
        let last = count == 1 && chosen.last() == Some(&true);
        let fused = site.per_channel(position).filter(|_| last).and_then(|numbers| {
            let mut task = draft.writer(&y)?;
            let Work::Normalize(norm) = &mut task.work else { return None };
            if position == 1 { norm.stretch(&numbers, &y) } else { norm.shift(&numbers, &y) }?;
            Some(draft.rewrite(task, &y))
        });
        y = fused.unwrap_or_else(|| {
            map(draft, arithmetic(operation), vec![y, operand], DataType::F32, site.dims())
        });
    }
    Some(y)
}

pub(super) fn reduce(draft: &mut Draft, site: &Site, kind: Reduce) -> Option<Layout> {
    let x = site.layout(draft, 0)?;
    let chosen = reduced_axes(x.dims.len(), site.list(1).as_deref()).ok()?;
    let (kept, reduced): (Vec<usize>, Vec<usize>) =
        (0..x.dims.len()).partition(|&axis| !chosen[axis]);
    let size = |axes: &[usize]| axes.iter().map(|&axis| x.dims[axis]).product::<usize>();
    let count = size(&reduced);
    if count == 1 && x.dtype == DataType::F32 {
        return Some(draft.reshape(&x, site.dims()));
    }
    // Kept axes that lie inside the reduced ones in memory become the channels of a pool.
    let finest = reduced
        .iter()
        .filter(|&&axis| x.dims[axis] > 1)
        .map(|&axis| x.strides[axis].abs())
        .min()?;
    let inside = kept
        .iter()
        .rev()
        .take_while(|&&axis| x.dims[axis] == 1 || x.strides[axis].abs() < finest)
        .count();
    let (outer, inner) = kept.split_at(kept.len() - inside);
    let pool = match kind {
        Reduce::Sum => Some(Pool::Sum),
        Reduce::Mean => Some(Pool::Average),
        Reduce::Max => Some(Pool::Max),
        _ => None,
    };
    if let Some(pool) = pool.filter(|_| size(inner) >= 4) {
        let x = draft.dense(&x.permuted(&[outer, &reduced, inner].concat()));
        // Narrow pixels are pooled in lines of a few vectors. Wide ones are summed a row at a time,
        // which rounds less than one long sum does.
        let wide = size(inner) >= draft.isa.lanes();
        let most = if wide { 1024 } else { 256 / size(inner) };
        let width = (1..=most).rev().find(|&width| count.is_multiple_of(width))?;
        let x = draft.reshape(&x, &[size(outer), count / width, width, size(inner)]);
        return pool_spans(draft, site, &x, pool, [whole(count / width), whole(width)]);
    }
    let function = match kind {
        _ if x.dtype != DataType::F32 => byte_reduction(site, kind, count)?,
        Reduce::Sum => LineFunction::Sum(1.0),
        Reduce::Mean => LineFunction::Sum(1.0 / count as f32),
        Reduce::Max => LineFunction::Extreme { sign: 1.0 },
        Reduce::Min => LineFunction::Extreme { sign: -1.0 },
        Reduce::Product | Reduce::LogSumExp => return None,
    };
    let x = draft.dense(&x.permuted(&[&kept[..], &reduced].concat()));
    let work = Work::Settled(recipe(
        draft,
        &format!("{kind:?}").to_lowercase(),
        function,
        &x,
        reduced.len(),
    ));
    Some(draft.compute(work, vec![x], site.output_spec().dtype, site.dims()))
}

fn byte_reduction(site: &Site, kind: Reduce, count: usize) -> Option<LineFunction> {
    let (from, to) = (ByteScale::of(site.spec(0)?)?, ByteScale::of(site.output_spec())?);
    let divisor = match kind {
        Reduce::Max | Reduce::Min if from == to => {
            return Some(LineFunction::ExtremeByte {
                flip: if kind == Reduce::Min { 255 } else { 0 },
            });
        }
        Reduce::Sum => 1.0,
        Reduce::Mean => count as f32,
        _ => return None,
    };
    let (scale, zero_point) = (site.byte_sum_scale(count)? / divisor, from.zero_point);
    Some(LineFunction::SumBytes { zero_point, scale, range: to.range() })
}
