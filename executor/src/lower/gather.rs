//! Gathering slices by index.

use std::sync::Arc;

use burst_kernels::{Memory, Operand};
use burst_model::infer::SliceRange;
use burst_model::op::Axis;
use burst_model::{Call, DataType, RunError, Source, Tensor, View};

use super::Site;
use crate::plan::{Draft, Layout, Recipe, Routine, Slot, Work};
use crate::reference::blame;

pub(super) fn gather(draft: &mut Draft, site: &Site, axis: Axis, wrap: bool) -> Option<Layout> {
    let (dims, axis) = (site.input_dims(0)?, site.axis(axis)?);
    let size = dims[axis];
    if let Some(range) = site.list(1).and_then(|indices| progression(&indices, size, wrap)) {
        let x = site.layout(draft, 0)?;
        return Some(draft.reshape(&x.sliced(axis, range), site.dims()));
    }
    let indices = site
        .layout(draft, 1)
        .filter(|indices| matches!(indices.dtype, DataType::I32 | DataType::I64))?;
    // A table may be most of a model, so it is read where it is, unless its bytes need flipping.
    let table = site.known(0).filter(|table| table.dtype() != DataType::I8);
    let x = match table {
        Some(table) => Slot::Known(table.clone()),
        None => Slot::Live(site.layout(draft, 0)?),
    };
    Some(gather_from(draft, x, &indices, (axis, wrap), site.dims(), &site.node.source))
}

pub(super) fn gather_from(
    draft: &mut Draft,
    x: Slot,
    indices: &Layout,
    (axis, wrap): (usize, bool),
    dims: &[usize],
    source: &Source,
) -> Layout {
    let (outer, size) = (x.dims()[..axis].iter().product(), x.dims()[axis]);
    let (inner, mut inputs) =
        (x.dims()[axis + 1..].iter().product::<usize>(), vec![draft.dense(indices)]);
    let (dtype, table) = match x {
        Slot::Known(table) => (table.dtype(), Some(table)),
        Slot::Live(x) => {
            inputs.push(draft.dense(&x));
            (x.dtype, None)
        }
    };
    let (count, wide, slice) =
        (indices.len(), indices.dtype == DataType::I64, inner * dtype.size());
    let routine = Gather { table, outer, size, slice, count, wide, wrap, source: source.clone() };
    draft.compute(
        Work::Settled(Recipe::routine("gather", Arc::new(routine), 3)),
        inputs,
        dtype,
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

/// Copies `count` of the `size` slices of each of `outer` blocks. Inputs: the indices, then the data.
#[derive(Debug)]
struct Gather {
    /// The data, if it is constant.
    table: Option<Arc<Tensor>>,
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
            (memory.write(&operands[0], 0), memory.read(&operands[1], 0), self.slice);
        let data = self
            .table
            .as_ref()
            .map_or_else(|| memory.read(&operands[2], 0), |table| table.bytes().into());
        for block in 0..self.outer {
            let (from, to) =
                (data.skip(block * self.size * slice), out.skip(block * self.count * slice));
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
