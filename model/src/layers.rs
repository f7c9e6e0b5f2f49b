//! Layers that are several nodes, shared by the front ends. Each stays a constant where it can, so
//! that inference keeps knowing the shapes.

use crate::error::{Result, ensure, invalid};
use crate::op::{Axis, Compare, PadMode, Window};
use crate::{DataType, Dim, GraphBuilder, Op, TensorSpec, ValueId};

/// The options of a strided slice. Bit `d` of each is about axis `d`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SliceMasks {
    /// Start from the very first position, or with a negative stride the last.
    pub begin: u32,
    /// Go on to the very end.
    pub end: u32,
    /// Drop the axis, of which the slice must take one position.
    pub shrink: u32,
}

impl GraphBuilder {
    /// The entries of a constant list of at most 64 integers.
    pub fn known_list(&self, list: ValueId) -> Option<Vec<i64>> {
        self.value(list).filter(|list| list.len() <= 64)?.to_list()
    }

    /// The size of an axis, if it exists and is known.
    pub fn dim(&self, x: ValueId, axis: Axis) -> Dim {
        let dims = self.spec(x).shape.dims()?;
        dims[crate::infer::resolve_axis(axis, dims.len()).ok()?]
    }

    /// The size of an axis, as an `i64` list of one entry.
    pub fn size_of(&mut self, x: ValueId, axis: Axis) -> Result<ValueId> {
        if let Some(size) = self.dim(x, axis) {
            return Ok(self.list(&[size as i64]));
        }
        let inputs = [self.op(Op::Shape, &[x])?, self.list(&[axis])];
        self.op(Op::Gather { axis: 0, batch_dims: 0, wrap: true }, &inputs)
    }

    /// Joins integer lists and scalars into one `i64` list.
    pub fn join(&mut self, parts: &[ValueId]) -> Result<ValueId> {
        if let Some(known) =
            parts.iter().map(|&part| self.known_list(part)).collect::<Option<Vec<_>>>()
        {
            return Ok(self.list(&known.concat()));
        }
        let mut lists = Vec::new();
        for &part in parts {
            let wide = self.op(Op::Cast(DataType::I64), &[part])?;
            lists.push(self.reshape(wide, &[-1])?);
        }
        self.op(Op::Concat { axis: 0 }, &lists)
    }

    /// `[x, weights [units, depth], bias?]`, with `x` read as rows of `depth`.
    pub fn fully_connected(
        &mut self,
        (x, weights, bias): (ValueId, ValueId, Option<ValueId>),
        output: TensorSpec,
    ) -> Result<ValueId> {
        let parts = [self.list(&[-1]), self.size_of(weights, 1)?];
        let inputs = [x, self.join(&parts)?];
        let rows = self.op(Op::Reshape { copy_zeros: false }, &inputs)?;
        let product = Op::MatMul { transpose_a: false, transpose_b: true };
        self.op_as(product, &[Some(rows), Some(weights), bias], output)
    }

    /// `[x, filter [1, height, width, channels * multiplier], bias?]`.
    pub fn depthwise_conv(
        &mut self,
        (x, filter, bias): (ValueId, ValueId, Option<ValueId>),
        window: Window,
        multiplier: usize,
        output: TensorSpec,
    ) -> Result<ValueId> {
        let outputs = self.dim(filter, 3);
        let groups = self.dim(x, 3).or(outputs.and_then(|outputs| outputs.checked_div(multiplier)));
        let groups = groups.ok_or_else(|| invalid!("the number of channels must be known"))?;
        ensure!(
            self.dim(filter, 0) <= Some(1)
                && (outputs.is_none() || outputs == groups.checked_mul(multiplier)),
            "filter {} does not fit {groups} channel(s) and a multiplier of {multiplier}",
            self.spec(filter).shape
        );
        let filter = self.transpose(filter, &[3, 1, 2, 0])?;
        self.op_as(Op::Conv { window, groups }, &[Some(x), Some(filter), bias], output)
    }

    /// Pads an image's height and width with real zero, then moves blocks of it to the batch.
    pub fn space_to_batch(
        &mut self,
        x: ValueId,
        blocks: ValueId,
        pads: ValueId,
    ) -> Result<ValueId> {
        let inputs = [Some(x), Some(pads), None, Some(self.list(&[1, 2]))];
        let padded = self.op(Op::Pad(PadMode::Constant), &inputs)?;
        self.op(Op::SpaceToBatch, &[padded, blocks])
    }

    /// Slices the first axes by lists of `[begin, end, strides]`.
    pub fn strided_slice(
        &mut self,
        x: ValueId,
        [begin, end, strides]: [ValueId; 3],
        masks: SliceMasks,
    ) -> Result<ValueId> {
        let len = self.dim(strides, 0).or(self.spec(x).shape.rank()).filter(|&len| len <= 32);
        let len = len.ok_or_else(|| invalid!("a slice needs a known rank"))?;
        let bits = |mask: u32| (0..len).map(|axis| i64::from(mask >> axis & 1)).collect::<Vec<_>>();
        let begin = self.open_bounds(begin, strides, &bits(masks.begin), [i64::MIN, i64::MAX])?;
        let end = self.open_bounds(end, strides, &bits(masks.end), [i64::MAX, i64::MIN])?;
        let sliced = self.op(Op::Slice, &[Some(x), Some(begin), Some(end), None, Some(strides)])?;
        let shrunk: Vec<i64> =
            (0..len as i64).filter(|axis| masks.shrink >> axis & 1 == 1).collect();
        if shrunk.is_empty() {
            Ok(sliced)
        } else {
            self.op_with_lists(Op::Squeeze, sliced, &[&shrunk])
        }
    }

    /// Replaces the masked bounds by `open[0]` where the stride is positive, otherwise `open[1]`.
    fn open_bounds(
        &mut self,
        bounds: ValueId,
        strides: ValueId,
        mask: &[i64],
        open: [i64; 2],
    ) -> Result<ValueId> {
        if !mask.contains(&1) {
            return Ok(bounds);
        }
        if let (Some(mut bounds), Some(strides)) =
            (self.known_list(bounds), self.known_list(strides))
        {
            for ((bound, stride), _) in
                bounds.iter_mut().zip(strides).zip(mask).filter(|(_, bit)| **bit == 1)
            {
                *bound = open[usize::from(stride < 0)];
            }
            return Ok(self.list(&bounds));
        }
        let (bounds, strides, zero) =
            (self.join(&[bounds])?, self.join(&[strides])?, self.list(&[0]));
        let forwards = self.op(Op::Compare(Compare::Greater), &[strides, zero])?;
        let inputs = [forwards, self.list(&open[..1]), self.list(&open[1..])];
        let (open, mask) = (self.op(Op::Select, &inputs)?, self.list(mask));
        let mask = self.op(Op::Cast(DataType::Bool), &[mask])?;
        self.op(Op::Select, &[mask, open, bounds])
    }
}
