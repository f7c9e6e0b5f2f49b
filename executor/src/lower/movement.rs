//! Operations that only move elements. Most become views; the rest become copies into one buffer.

use std::sync::Arc;

use burst_kernels::{Loop, Transfer};
use burst_model::infer::{SliceRange, pads, permutation, slice_ranges};
use burst_model::op::{Axis, PadMode};
use burst_model::{DataType, Op, Quantization, Tensor};

use super::Site;
use super::elementwise::is_mappable;
use crate::plan::{Draft, Home, Layout, Reach, Recipe, Task, Work, nest};

pub(super) fn rearrange(draft: &mut Draft, site: &Site) -> Option<Layout> {
    let (op, dims) = (&site.node.op, site.dims());
    if let Op::Concat { axis } = *op {
        let parts = (0..site.node.inputs.len()).map(|position| site.layout(draft, position));
        let parts = parts.collect::<Option<Vec<_>>>()?;
        return Some(join(draft, &parts, site.axis(axis)?, true));
    }
    if op.moved_inputs(1).len() == 0 {
        return None;
    }
    let x = site.layout(draft, 0)?;
    let view = match *op {
        Op::Identity | Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => x,
        Op::Transpose => x.permuted(&permutation(dims.len(), site.list(1).as_deref()).ok()?),
        Op::Slice => {
            let (axes, steps) = (site.list(3), site.list(4));
            let ranges = slice_ranges(
                &x.dims,
                &site.list(1)?,
                &site.list(2)?,
                axes.as_deref(),
                steps.as_deref(),
            );
            ranges.ok()?.into_iter().enumerate().fold(x, |x, (axis, range)| x.sliced(axis, range))
        }
        Op::Broadcast => x.broadcast(dims).shared(),
        Op::Tile => {
            let spread: Vec<usize> = x.dims.iter().flat_map(|&size| [1, size]).collect();
            let repeated: Vec<usize> =
                x.dims.iter().zip(dims).flat_map(|(&size, all)| [all / size, size]).collect();
            draft.reshape(&x, &spread).broadcast(&repeated)
        }
        Op::DepthToSpace { block, channel_major } => {
            let [n, h, w, depth] = [x.dims[0], x.dims[1], x.dims[2], dims[3]];
            match channel_major {
                true => {
                    draft.reshape(&x, &[n, h, w, depth, block, block]).permuted(&[0, 1, 4, 2, 5, 3])
                }
                false => {
                    draft.reshape(&x, &[n, h, w, block, block, depth]).permuted(&[0, 1, 3, 2, 4, 5])
                }
            }
        }
        Op::SpaceToDepth { block } => draft
            .reshape(&x, &[dims[0], dims[1], block, dims[2], block, x.dims[3]])
            .permuted(&[0, 1, 3, 2, 4, 5]),
        Op::SpaceToBatch | Op::BatchToSpace => {
            let blocks: Vec<usize> =
                site.list(1)?.into_iter().map(|block| block as usize).collect();
            let (count, to_batch) = (blocks.len(), *op == Op::SpaceToBatch);
            let (spatial, batched) =
                if to_batch { (&x.dims[..], dims) } else { (dims, &x.dims[..]) };
            let cells = batched[1..].iter().zip(&blocks).flat_map(|(&size, &block)| [size, block]);
            let rest = spatial[1 + count..].iter().product();
            let split: Vec<usize> = [spatial[0]].into_iter().chain(cells).chain([rest]).collect();
            // The offsets within a block, the image, the blocks, and the rest.
            let (offsets, blocks) =
                ((0..count).map(|axis| 2 + 2 * axis), (0..=count).map(|axis| 1 + 2 * axis));
            let order: Vec<usize> = offsets.chain([0]).chain(blocks).collect();
            match to_batch {
                true => draft.reshape(&x, &split).permuted(&order),
                false => draft
                    .reshape(&x, &order.iter().map(|&axis| split[axis]).collect::<Vec<_>>())
                    .unpermuted(&order),
            }
        }
        Op::Pad(mode) => pad(draft, site, x, mode)?,
        _ => return None,
    };
    Some(if view.dims == dims { view } else { draft.reshape(&view, dims) })
}

pub(super) fn split(draft: &mut Draft, site: &Site, axis: Axis) -> Option<Vec<Layout>> {
    let (x, axis, mut start) = (site.layout(draft, 0)?, site.axis(axis)?, 0);
    let part = |dims: &Vec<usize>| {
        start += dims[axis];
        x.narrowed(axis, start - dims[axis], dims[axis])
    };
    Some(site.outputs.iter().map(part).collect())
}

/// What a constant [`Op::Pad`] fills with, if it is known.
pub(super) fn pad_value(site: &Site) -> Option<Tensor> {
    let spec = site.spec(0)?;
    match (site.optional(2)?, &spec.quantization) {
        (Some(value), _) => Tensor::clone(value).reshaped(&[]).ok(),
        (None, Some(Quantization::PerTensor { zero_point, .. })) => {
            Tensor::filled(spec.dtype, &[], (*zero_point).into()).ok()
        }
        (None, _) => Tensor::zeros(spec.dtype, &[]).ok(),
    }
}

/// The `[before, after]` of each axis of an [`Op::Pad`], unless it crops.
pub(super) fn pad_sizes(site: &Site) -> Option<Vec<[usize; 2]>> {
    let all = pads(site.input_dims(0)?.len(), &site.list(1)?, site.list(3).as_deref()).ok()?;
    all.into_iter()
        .map(|[before, after]| Some([before.try_into().ok()?, after.try_into().ok()?]))
        .collect()
}

fn pad(draft: &mut Draft, site: &Site, mut x: Layout, mode: PadMode) -> Option<Layout> {
    for (axis, [before, after]) in pad_sizes(site)?.into_iter().enumerate().rev() {
        if before + after == 0 {
            continue;
        }
        let size = x.dims[axis];
        let mut side = |len: usize, leading: bool| {
            let mut dims = x.dims.clone();
            dims[axis] = len;
            let mirror = |skip: usize| {
                let start = if leading {
                    (len + skip).checked_sub(1)?
                } else {
                    size.checked_sub(1 + skip)?
                };
                (len + skip <= size).then(|| x.sliced(axis, SliceRange { start, step: -1, len }))
            };
            match mode {
                _ if len == 0 => Some(x.narrowed(axis, 0, 0)),
                PadMode::Constant => {
                    // A whole line of the value copies faster than one element.
                    let (value, line) = (pad_value(site)?, dims[dims.len() - 1]);
                    let line =
                        Tensor::from_bytes(x.dtype, &[line], &value.bytes().repeat(line)).ok()?;
                    Some(draft.constant(&Arc::new(line)).broadcast(&dims))
                }
                PadMode::Edge => {
                    Some(x.narrowed(axis, if leading { 0 } else { size - 1 }, 1).broadcast(&dims))
                }
                PadMode::Reflect => mirror(1),
                PadMode::Symmetric => mirror(0),
                PadMode::Wrap => (len <= size)
                    .then(|| x.narrowed(axis, if leading { size - len } else { 0 }, len)),
            }
        };
        let parts = [side(before, true)?, x.clone(), side(after, false)?];
        // The next node may absorb the padding and read `x` itself, so `x` stays where it is.
        x = join(draft, &parts, axis, false);
    }
    Some(x)
}

/// Concatenates. With `in_place`, parts are computed straight into the result where they can be.
fn join(draft: &mut Draft, parts: &[Layout], axis: usize, in_place: bool) -> Layout {
    let mut dims = parts[0].dims.clone();
    dims[axis] = parts.iter().map(|part| part.dims[axis]).sum();
    let largest = parts.iter().max_by_key(|part| part.len()).unwrap_or(&parts[0]);
    if largest.dims == dims {
        return largest.clone();
    }
    let order =
        if draft.covers(largest) { largest.memory_order() } else { (0..dims.len()).collect() };
    let (whole, mut start) = (draft.temporary_in_order(largest.dtype, &dims, &order), 0);
    for part in parts {
        let place = whole.narrowed(axis, start, part.dims[axis]);
        start += part.dims[axis];
        if part.len() > 0
            && !(in_place && (house(draft, part, &place, &order) || redirect(draft, part, &place)))
        {
            draft.copy(place, part.clone());
        }
    }
    whole
}

/// Moves a part's whole buffer into its place, if that is contiguous.
fn house(draft: &mut Draft, part: &Layout, place: &Layout, order: &[usize]) -> bool {
    let movable =
        matches!(draft.buffers[part.buffer.0].home, Home::Temporary) && draft.covers(part);
    // Only buffers with one writer move, so they never nest and finding a root is quick.
    let fits = movable
        && draft.buffers[part.buffer.0].writer.is_some()
        && part.permuted(order).is_dense()
        && place.permuted(order).is_dense();
    if fits {
        draft.buffers[part.buffer.0].home = Home::Within(place.buffer, place.offset);
    }
    fits
}

/// Makes the task that computes a part write it to its place instead.
fn redirect(draft: &mut Draft, part: &Layout, place: &Layout) -> bool {
    let Some(mut task) = draft.writer(part) else { return false };
    let written = &task.outputs[0];
    let Some(place) = (if written.dims == part.dims {
        Some(place.clone())
    } else {
        place.reshaped(&written.dims)
    }) else {
        return false;
    };
    let fits = match &task.work {
        Work::Copy => true,
        Work::Map(function) => is_mappable(function, &place, &task.inputs),
        Work::Linear(linear) => linear.can_write(&place),
        Work::Normalize(_) | Work::Settled(_) => false,
    };
    if fits {
        task.outputs[0] = place;
        draft.push_task(task);
    }
    fits
}

pub(crate) fn copy_recipe(draft: &Draft, task: &Task) -> Recipe {
    let (to, from) = (&task.outputs[0], &task.inputs[0]);
    let (rows, mut within) = nest(&[to, from]);
    let mut run = to.dtype.size();
    if let Some(inner) = within.pop_if(|inner| inner.strides[..2] == [run as isize; 2]) {
        run *= inner.count;
    }
    let continuous =
        within.is_empty() && (rows.count == 1 || rows.strides[..2] == [run as isize; 2]);
    let loops = [rows].into_iter().filter(|_| !continuous).chain(within);
    let loops: Vec<Loop> = loops
        .map(|axis| Loop { count: axis.count, to: axis.strides[0], from: axis.strides[1] })
        .collect();
    let flip = to.dtype == DataType::I8 && draft.is_foreign(to) != draft.is_foreign(from);
    let reaches = rows.strides[..2].iter().map(|&stride| Reach::Rows(stride as usize));
    // Rows that are columns of the source are transposed a cache line at a time.
    let least_band = if continuous { 1 } else { 64 / (rows.strides[1] as usize).clamp(1, 64) };
    let name = match (continuous, draft.is_foreign(from), draft.is_foreign(to)) {
        (true, true, _) => "copy in",
        (true, _, true) => "copy out",
        _ => "copy",
    };
    Recipe {
        least_band,
        ..Recipe::new(name, Transfer::new(draft.isa, &loops, run, flip), rows.count, reaches)
    }
}
