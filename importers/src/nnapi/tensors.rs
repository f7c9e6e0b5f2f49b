//! Operations that rearrange a tensor of any rank.

use burst_model::op::{Axis, PadMode};
use burst_model::{Op, ValueId};

use super::Operation;
use crate::build::compose::{self, SliceMasks};
use crate::build::{Build, RESHAPE};
use crate::error::Result;

/// A gather in which a negative index fails the run.
pub const fn take(axis: Axis) -> Op {
    Op::Gather { axis, batch_dims: 0, wrap: false }
}

pub fn pad(op: &mut Operation, mode: PadMode) -> Result<ValueId> {
    let [x, pads] = op.inputs(0)?;
    let known = op.g.known_list(pads).unwrap_or_default();
    ensure!(known.iter().all(|&pad| pad >= 0), "pads {known:?} cannot be negative");
    let value = op.optional(2).filter(|_| mode == PadMode::Constant);
    let value = value.map(|value| op.g.cast(value, op.g.dtype(x))).transpose()?;
    emit!(op.g, Op::Pad(mode), x, pads, value)
}

pub fn pack(op: &mut Operation) -> Result<ValueId> {
    let (axis, mut parts) = (op.int(0)?, op.inputs_from(1)?);
    for part in &mut parts {
        *part = emit!(op.g, Op::Unsqueeze, *part, [axis])?;
    }
    op.compute(Op::Concat { axis }, &parts)
}

pub fn split(op: &mut Operation) -> Result<Vec<ValueId>> {
    let (x, axis, parts) = (op.input(0)?, op.int(1)?, op.size(2)?);
    ensure!(parts == op.output_count(), "it has {} outputs, not {parts}", op.output_count());
    let size = op.g.dim(x, axis).unwrap_or(0);
    ensure!(size % parts == 0, "an axis of {size} does not make {parts} equal parts");
    Ok(op.g.node(Op::Split { axis, parts }, &[x])?)
}

pub fn slice(op: &mut Operation) -> Result<ValueId> {
    let [x, starts, sizes] = op.inputs(0)?;
    if let (Some(starts), Some(sizes)) = (op.g.known_list(starts), op.g.known_list(sizes)) {
        for (axis, (start, size)) in (0..).zip(starts.into_iter().zip(sizes)) {
            let fits = op.g.dim(x, axis).is_none_or(|dim| start + size.max(0) <= dim as i64);
            ensure!(start >= 0 && size >= -1 && fits, "{size} from {start} is outside axis {axis}");
        }
    }
    compose::sized_slice(op.g, x, starts, sizes)
}

pub fn strided_slice(op: &mut Operation) -> Result<ValueId> {
    let (x, bounds) = (op.input(0)?, op.inputs(1)?);
    let (begin, end, shrink) = (op.int(4)? as i32, op.int(5)? as i32, op.int(6)? as i32);
    let masks = SliceMasks { begin, end, ..SliceMasks::default() };
    let sliced = compose::strided_slice(op.g, x, bounds, masks)?;
    // Unlike in TensorFlow, a dropped axis keeps its bounds, which must leave one position.
    let rank = op.g.list_len(bounds[0], "the number of bounds")?.min(32) as i64;
    let dropped: Vec<i64> = (0..rank).filter(|axis| shrink >> axis & 1 == 1).collect();
    let squeezed =
        if dropped.is_empty() { sliced } else { emit!(op.g, Op::Squeeze, sliced, dropped)? };
    op.at_least_1d(squeezed)
}

pub fn channel_shuffle(op: &mut Operation) -> Result<ValueId> {
    let (x, groups, axis) = (op.input(0)?, op.size(1)? as i64, op.int(2)?);
    let g = &mut *op.g;
    let channels = emit!(g, Op::Range, 0.0, g.sizes(x, &[axis])?, 1.0)?;
    let order = emit!(g, Op::Transpose, emit!(g, RESHAPE, channels, [groups, -1])?)?;
    emit!(g, take(axis), x, emit!(g, RESHAPE, order, [-1])?)
}
