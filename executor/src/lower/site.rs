//! A node in its place in the graph, with what is known of the values around it.

use std::sync::Arc;

use burst_kernels::ByteRange;
use burst_model::infer::resolve_axis;
use burst_model::op::Axis;
use burst_model::{DataType, Node, Quantization, Tensor, TensorSpec, ValueId};

use crate::plan::{Draft, Layout, Scope, Slot};

pub(crate) struct Site<'a> {
    pub scope: &'a Scope<'a>,
    pub node: &'a Node,
    /// The dimensions of each output.
    pub outputs: &'a [Vec<usize>],
}

/// The quantisation of a tensor of bytes, as the arena holds them: unsigned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ByteScale {
    pub scale: f32,
    pub zero_point: u8,
}

impl ByteScale {
    /// Plain bytes have a scale of one.
    pub fn of(spec: &TensorSpec) -> Option<Self> {
        let (scale, zero_point) = match spec.quantization {
            Some(Quantization::PerTensor { scale, zero_point }) => (scale, zero_point),
            Some(Quantization::PerChannel { .. }) => return None,
            None => (1.0, 0),
        };
        let zero_point = match spec.dtype {
            DataType::U8 => u8::try_from(zero_point).ok()?,
            DataType::I8 => i8::try_from(zero_point).ok()?.cast_unsigned() ^ 0x80,
            _ => return None,
        };
        Some(Self { scale, zero_point })
    }

    pub fn quantized(spec: &TensorSpec) -> Option<Self> {
        spec.quantization.as_ref().and(Self::of(spec))
    }

    pub fn range(self) -> ByteRange {
        ByteRange { zero_point: self.zero_point, low: 0, high: u8::MAX }
    }
}

impl<'a> Site<'a> {
    /// The dimensions of the first output.
    pub(super) fn dims(&self) -> &'a [usize] {
        &self.outputs[0]
    }

    pub(super) fn output_spec(&self) -> &'a TensorSpec {
        self.scope.graph.spec(self.node.outputs[0])
    }

    pub(super) fn spec(&self, position: usize) -> Option<&'a TensorSpec> {
        Some(self.scope.graph.spec(self.node.input(position)?))
    }

    pub(super) fn is_f32(&self, position: usize) -> bool {
        self.spec(position).is_some_and(|spec| spec.dtype == DataType::F32)
    }

    pub(super) fn input_dims(&self, position: usize) -> Option<&'a [usize]> {
        self.scope.dims(self.node.input(position)?)
    }

    pub(super) fn has(&self, position: usize) -> bool {
        self.input_dims(position).is_some()
    }

    pub(super) fn known(&self, position: usize) -> Option<&'a Arc<Tensor>> {
        self.scope.known(self.node.input(position)?)
    }

    /// An optional input that must be known if it is present.
    pub(super) fn optional(&self, position: usize) -> Option<Option<&'a Arc<Tensor>>> {
        if self.has(position) { self.known(position).map(Some) } else { Some(None) }
    }

    /// A list, unless it is absent. Those that decide shapes are always known.
    pub(super) fn list(&self, position: usize) -> Option<Vec<i64>> {
        self.known(position)?.to_list()
    }

    /// An axis of the first input.
    pub(super) fn axis(&self, axis: Axis) -> Option<usize> {
        resolve_axis(axis, self.input_dims(0)?.len()).ok()
    }

    pub(super) fn layout(&self, draft: &mut Draft, position: usize) -> Option<Layout> {
        self.layout_of(draft, self.node.input(position)?)
    }

    pub(super) fn layout_of(&self, draft: &mut Draft, id: ValueId) -> Option<Layout> {
        match self.scope.slot(id)? {
            Slot::Known(tensor) => Some(draft.constant(&tensor)),
            Slot::Live(layout) => Some(layout),
        }
    }

    /// Output steps for each step of the first input, if sums of so many of its bytes are exact floats.
    pub(super) fn byte_sum_scale(&self, count: usize) -> Option<f32> {
        let (from, to) = (ByteScale::of(self.spec(0)?)?, ByteScale::quantized(self.output_spec())?);
        Some(from.scale / to.scale).filter(|&scale| count <= 1 << 16 && scale < 1e30)
    }

    /// A constant `f32` that varies at most along the output's last axis, as one number a channel.
    pub(super) fn per_channel(&self, position: usize) -> Option<Vec<f32>> {
        let (tensor, channels) = (self.known(position)?, self.dims().last().copied().unwrap_or(1));
        match tensor.values::<f32>().ok()? {
            &[value] => Some(vec![value; channels]),
            values => (tensor.dims().last() == Some(&values.len())).then(|| values.to_vec()),
        }
    }
}
