//! Gathering slices by index.

use std::sync::Arc;

use burst_kernels::{Memory, Operand};
use burst_model::infer::SliceRange;
use burst_model::op::Axis;
use burst_model::{Call, DataType, RunError, Source, View};

use super::Site;
use crate::plan::{Draft, Layout, Recipe, Routine, Work};
use crate::reference::blame;

pub(super) fn gather(draft: &mut Draft, site: &Site, axis: Axis, wrap: bool) -> Option<Layout> {
    let (x, axis) = (site.layout(draft, 0)?, site.axis(axis)?);
    let size = x.dims[axis];
    if let Some(range) = site.list(1).and_then(|indices| progression(&indices, size, wrap)) {
        return Some(draft.reshape(&x.sliced(axis, range), site.dims()));
    }
    let indices = site
        .layout(draft, 1)
        .filter(|indices| matches!(indices.dtype, DataType::I32 | DataType::I64))?;
    Some(gather_layouts(draft, &x, &indices, axis, wrap, site.dims(), &site.node.source))
}

pub(super) fn gather_layouts(
    draft: &mut Draft,
    x: &Layout,
    indices: &Layout,
    axis: usize,
    wrap: bool,
    dims: &[usize],
    source: &Source,
) -> Layout {
    let (x, indices) = (draft.dense(x), draft.dense(indices));
    let (outer, size) = (x.dims[..axis].iter().product(), x.dims[axis]);
    let (count, wide) = (indices.len(), indices.dtype == DataType::I64);
    let routine = Gather {
        outer,
        size,
        slice: x.bytes() / outer / size,
        count,
        wide,
        wrap,
        source: source.clone(),
    };
    draft.compute(
        Work::Settled(Recipe::routine("gather", Arc::new(routine), 3)),
        vec![x.clone(), indices],
        x.dtype,
        dims,
    )
}

fn position(index: i64, size: usize, wrap: bool) -> Option<usize> {
    let index = if wrap && index < 0 { index + size as i64 } else { index };
    usize::try_from(index).ok().filter(|&index| index < size)
}

/// Evenly spaced indices, as a slice.
fn progression(indices: &[i64], size: usize, wrap: bool) -> Option<SliceRange> {
    let positions: Vec<usize> =
        indices.iter().map(|&index| position(index, size, wrap)).collect::<Option<_>>()?;
    let step = |pair: &[usize]| pair[1] as isize - pair[0] as isize;
    let first = positions.windows(2).next().map_or(1, step);
    positions.windows(2).all(|pair| step(pair) == first).then_some(SliceRange {
        start: *positions.first()?,
        step: first,
        len: positions.len(),
    })
}

/// Copies `count` of the `size` slices of each of `outer` blocks.
#[derive(Debug)]
struct Gather {
    outer: usize,
    size: usize,
    slice: usize,
    count: usize,
    wide: bool,
    wrap: bool,
    source: Source,
}

impl Gather {
    fn position(&self, indices: View<u8>, at: usize) -> Result<usize, RunError> {
        let index = if self.wide {
            indices.cast::<i64>().get(at)
        } else {
            indices.cast::<i32>().get(at).into()
        };
        position(index, self.size, self.wrap).ok_or_else(|| {
            blame(
                RunError::InvalidArgument(format!(
                    "index {index} is outside an axis of size {}",
                    self.size
                )),
                &self.source,
            )
        })
    }
}

impl Routine for Gather {
    fn run(&self, memory: &Memory, operands: &[Operand], _: &dyn Call) -> Result<(), RunError> {
        let (out, indices, slice) =
            (memory.write(&operands[0], 0), memory.read(&operands[2], 0), self.slice);
        for block in 0..self.outer {
            let (from, to) = (
                memory.read(&operands[1], 0).skip(block * self.size * slice),
                out.skip(block * self.count * slice),
            );
            for at in 0..self.count {
                let position = self.position(indices, at)?;
                match slice {
                    1 => to.set(at, from.get(position)),
                    4 => to.cast::<u32>().set(at, from.cast().get(position)),
                    _ => to
                        .skip(at * slice)
                        .slice(0..slice)
                        .copy_from(from.skip(position * slice).slice(0..slice)),
                }
            }
        }
        Ok(())
    }
}
