//! Operations that rearrange elements.

use burst_model::Tensor;
use burst_model::infer::{pads, permutation, slice_ranges};
use burst_model::op::{Axis, PadMode};

use super::layout::{broadcast, count, each_index, permuted, strides};
use super::{Job, Result};

fn element(tensor: &Tensor, offset: usize) -> &[u8] {
    let size = tensor.dtype().size();
    &tensor.bytes()[offset * size..][..size]
}

/// An output made of these elements.
fn collect<'a>(job: &Job, elements: impl Iterator<Item = &'a [u8]>) -> Result<Tensor> {
    let mut output = job.zeros(0)?;
    let size = output.dtype().size();
    output
        .bytes_mut()
        .chunks_mut(size)
        .zip(elements)
        .for_each(|(to, from)| to.copy_from_slice(from));
    Ok(output)
}

/// For each output element, the input offset that `source(axis, position)` leads to, if any.
fn mapped(
    job: &Job,
    dims: &[usize],
    source: impl Fn(usize, usize) -> Option<usize>,
) -> impl Iterator<Item = Option<usize>> {
    let strides = strides(dims);
    each_index(job.output_dims(0), move |index| {
        index.iter().enumerate().map(|(axis, &at)| Some(source(axis, at)? * strides[axis])).sum()
    })
}

pub fn select(job: &Job) -> Result<Tensor> {
    let [mask, a, b] = [0, 1, 2].map(|input| broadcast(job.dims(input), job.output_dims(0)));
    let choose = |(mask, (a, b))| match element(job.tensor(0), mask) {
        [0] => element(job.tensor(2), b),
        _ => element(job.tensor(1), a),
    };
    collect(job, mask.zip(a.zip(b)).map(choose))
}

pub fn transpose(job: &Job) -> Result<Tensor> {
    let order = permutation(job.dims(0).len(), job.optional_list(1).as_deref())?;
    job.pick(0, 1, permuted(job.dims(0), &order))
}

pub fn concat(job: &Job, axis: Axis) -> Result<Tensor> {
    let (axis, mut output) = (job.axis(axis)?, job.zeros(0)?);
    let row = |tensor: &Tensor| count(&tensor.dims()[axis..]) * tensor.dtype().size();
    let (width, mut start) = (row(&output), 0);
    for part in job.inputs.iter().flatten().map(|part| part.tensor).filter(|part| !part.is_empty())
    {
        for (to, from) in output.bytes_mut().chunks_mut(width).zip(part.bytes().chunks(row(part))) {
            to[start..][..from.len()].copy_from_slice(from);
        }
        start += row(part);
    }
    Ok(output)
}

pub fn split(job: &Job, axis: Axis) -> Result<Vec<Tensor>> {
    let axis = job.axis(axis)?;
    let (width, mut end) = (count(&job.dims(0)[axis..]), 0);
    let part = |output| {
        let (start, run) = (end, count(&job.output_dims(output)[axis..]));
        end += run;
        job.pick(output, run, (start..).step_by(width))
    };
    (0..job.outputs.len()).map(part).collect()
}

pub fn slice(job: &Job) -> Result<Tensor> {
    let (dims, axes, steps) = (job.dims(0), job.optional_list(3), job.optional_list(4));
    let ranges = slice_ranges(dims, &job.list(1), &job.list(2), axes.as_deref(), steps.as_deref())?;
    let source =
        |axis: usize, at| ranges[axis].start.checked_add_signed(at as isize * ranges[axis].step);
    job.pick(0, 1, mapped(job, dims, source).flatten())
}

pub fn pad(job: &Job, mode: PadMode) -> Result<Tensor> {
    let (x, dims) = (job.tensor(0), job.dims(0));
    let pads = pads(dims.len(), &job.list(1), job.optional_list(3).as_deref())?;
    let zero = Tensor::filled(x.dtype(), &[], job.input(0).affine().zero_point.into())?;
    let fill = job.optional(2).map_or(&zero, |value| value.tensor).bytes();
    // Cropping comes first, so the edges that get mirrored are the new ones.
    let source = |axis: usize, at: usize| {
        let [before, after] = pads[axis];
        let (size, at) =
            (dims[axis] as i64 + before.min(0) + after.min(0), at as i64 - before.max(0));
        let kept = match mode {
            _ if (0..size).contains(&at) => at,
            PadMode::Constant => return None,
            PadMode::Edge => at.clamp(0, size - 1),
            PadMode::Wrap => at.rem_euclid(size),
            PadMode::Reflect => {
                let phase = at.rem_euclid((2 * size - 2).max(1));
                phase.min(2 * size - 2 - phase)
            }
            PadMode::Symmetric => {
                let phase = at.rem_euclid(2 * size);
                phase.min(2 * size - 1 - phase)
            }
        };
        Some((kept - before.min(0)) as usize)
    };
    collect(job, mapped(job, dims, source).map(|offset| offset.map_or(fill, |at| element(x, at))))
}

/// Tiles or broadcasts: each axis starts over until the output is full.
pub fn repeat(job: &Job) -> Result<Tensor> {
    let mut dims = vec![1; job.output_dims(0).len() - job.dims(0).len()];
    dims.extend(job.dims(0));
    job.pick(0, 1, mapped(job, &dims, |axis, at| Some(at % dims[axis])).flatten())
}

pub fn depth_to_space(job: &Job, block: usize, channel_major: bool) -> Result<Tensor> {
    let ([n, h, w, _], depth) = (job.sizes(0), job.output_dims(0)[3]);
    let offsets = match channel_major {
        true => permuted(&[n, h, w, depth, block, block], &[0, 1, 4, 2, 5, 3]),
        false => permuted(&[n, h, w, block, block, depth], &[0, 1, 3, 2, 4, 5]),
    };
    job.pick(0, 1, offsets)
}

pub fn space_to_depth(job: &Job, block: usize) -> Result<Tensor> {
    let [n, h, w, depth] = job.sizes(0);
    job.pick(0, 1, permuted(&[n, h / block, block, w / block, block, depth], &[0, 1, 3, 2, 4, 5]))
}

/// The batched side as `[blocks..., images, cells..., rest]`, and the order of those axes that
/// gives the spatial side, `[images, (cells, block)..., rest]`.
fn blocked(job: &Job, batched: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let blocks: Vec<usize> = job.list(1).into_iter().map(|block| block as usize).collect();
    let axes = blocks.len();
    let (images, rest) = (batched[0] / count(&blocks), count(&batched[axes + 1..]));
    let dims = [&blocks, &[images][..], &batched[1..=axes], &[rest]].concat();
    let pairs = (0..axes).flat_map(|axis| [axes + 1 + axis, axis]);
    (dims, [axes].into_iter().chain(pairs).chain([2 * axes + 1]).collect())
}

pub fn batch_to_space(job: &Job) -> Result<Tensor> {
    let (dims, order) = blocked(job, job.dims(0));
    job.pick(0, 1, permuted(&dims, &order))
}

pub fn space_to_batch(job: &Job) -> Result<Tensor> {
    let (dims, order) = blocked(job, job.output_dims(0));
    let mut inverse: Vec<usize> = (0..order.len()).collect();
    inverse.sort_by_key(|&position| order[position]);
    job.pick(0, 1, permuted(&order.iter().map(|&axis| dims[axis]).collect::<Vec<_>>(), &inverse))
}
