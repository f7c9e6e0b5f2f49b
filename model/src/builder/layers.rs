//! The layers. Each takes the name of its result, then the names of what it reads. Images are
//! `[batch, height, width, channels]`.

use super::{Activation, Conv2d, Dense, ModelBuilder, Name, Pool2d, StridedSlice, Term};
use crate::error::{Result, ensure, invalid};
use crate::op::{Axis, Binary, PadMode, Padding, Pool, Unary, Window};
use crate::{DataType, MAX_RANK, Op, Quantization, Shape, TensorSpec, ValueId};

/// Where a quantised result's values lie, which decides its quantisation if its name gives none.
#[derive(Clone, Copy)]
enum Range {
    /// Among its inputs'.
    Inputs,
    /// From `lowest` to 1.
    Fixed { lowest: f32 },
    /// Anywhere, so there is no default.
    Open,
}

const PROBABILITY: Range = Range::Fixed { lowest: 0.0 };

macro_rules! unary_layers {
    ($($(#[$doc:meta])* $method:ident: $kind:literal, $function:expr, $range:expr;)+) => {$(
        $(#[$doc])*
        pub fn $method(&mut self, name: impl Into<Name>, x: &str) -> Result<&mut Self> {
            self.simple($kind, name.into(), &[x], Op::Unary($function), $range)
        }
    )+};
}

macro_rules! binary_layers {
    ($($(#[$doc:meta])* $method:ident($($activation:ident)?): $kind:literal, $function:expr;)+) => {$(
        $(#[$doc])*
        pub fn $method<'a>(
            &mut self,
            name: impl Into<Name>,
            a: &str,
            b: impl Into<Term<'a>>,
            $($activation: Activation,)?
        ) -> Result<&mut Self> {
            let activation = [$($activation,)? Activation::None][0];
            self.binary($kind, name.into(), (a, b.into()), $function, activation)
        }
    )+};
}

impl ModelBuilder {
    unary_layers! {
        /// `max(x, 0)`
        relu: "RELU", Unary::RELU, Range::Inputs;
        /// The hyperbolic tangent.
        tanh: "TANH", Unary::Tanh, Range::Fixed { lowest: -1.0 };
        /// `1 / (1 + exp(-x))`
        logistic: "LOGISTIC", Unary::Sigmoid, PROBABILITY;
        /// `-x`
        neg: "NEG", Unary::Neg, Range::Open;
        /// `|x|`
        abs: "ABS", Unary::Abs, Range::Open;
        /// `e^x`
        exp: "EXP", Unary::Exp, Range::Open;
        /// The natural logarithm.
        log: "LOG", Unary::Log, Range::Open;
        /// Rounds down.
        floor: "FLOOR", Unary::Floor, Range::Open;
    }

    binary_layers! {
        /// `a + b`, broadcast.
        add(activation): "ADD", Binary::Add;
        /// `a - b`, broadcast.
        sub(activation): "SUB", Binary::Sub;
        /// `a * b`, broadcast.
        mul(activation): "MUL", Binary::Mul;
        /// `a^b`, broadcast.
        pow(): "POW", Binary::Pow;
        /// The smaller of `a` and `b`, broadcast.
        minimum(): "MINIMUM", Binary::Min;
        /// The larger of `a` and `b`, broadcast.
        maximum(): "MAXIMUM", Binary::Max;
        /// `a * b` where `a` is negative, otherwise `a`; broadcast.
        prelu(): "PRELU", Binary::Prelu;
    }

    /// A convolution with a filter of `[output channels, height, width, channels]`.
    pub fn conv_2d(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        filter: &str,
        options: Conv2d,
    ) -> Result<&mut Self> {
        let (window, dense) = options.split();
        self.product("CONV_2D", name.into(), [x, filter], dense, |_, _| {
            Ok(Op::Conv { window, groups: 1 })
        })
    }

    /// A convolution of each channel alone, with a filter of `[1, height, width, channels * m]`.
    /// Output channel `c * m + i` reads channel `c`.
    pub fn depthwise_conv_2d(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        filter: &str,
        options: Conv2d,
    ) -> Result<&mut Self> {
        let (window, dense) = options.split();
        self.product("DEPTHWISE_CONV_2D", name.into(), [x, filter], dense, |builder, inputs| {
            ensure!(builder.size(inputs[1], 0)? == 1, "the filter's first size must be 1");
            let groups = builder.size(inputs[0], 3)?;
            inputs[1] = builder.with_lists(Op::Transpose, inputs[1], &[&[3, 1, 2, 0]], None)?;
            Ok(Op::Conv { window, groups })
        })
    }

    /// `x . weights^T + bias` for weights of `[units, depth]`, with `x` read as rows of `depth`.
    pub fn fully_connected(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        weights: &str,
        options: Dense,
    ) -> Result<&mut Self> {
        self.product("FULLY_CONNECTED", name.into(), [x, weights], options, |builder, inputs| {
            let rows = [-1, builder.size(inputs[1], 1)? as i64];
            inputs[0] =
                builder.with_lists(Op::Reshape { copy_zeros: false }, inputs[0], &[&rows], None)?;
            Ok(Op::MatMul { transpose_a: false, transpose_b: true })
        })
    }

    /// The mean of each window.
    pub fn average_pool_2d(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        options: Pool2d,
    ) -> Result<&mut Self> {
        self.pool("AVERAGE_POOL_2D", name.into(), x, Pool::Average, options)
    }

    /// The largest element of each window.
    pub fn max_pool_2d(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        options: Pool2d,
    ) -> Result<&mut Self> {
        self.pool("MAX_POOL_2D", name.into(), x, Pool::Max, options)
    }

    /// `exp(beta * x)`, normalised along the last axis.
    pub fn softmax(&mut self, name: impl Into<Name>, x: &str, beta: f32) -> Result<&mut Self> {
        self.simple(
            "SOFTMAX",
            name.into(),
            &[x],
            Op::Softmax { axis: -1, beta, log: false },
            PROBABILITY,
        )
    }

    /// `x / (bias + alpha * s)^beta`, where `s` sums the squares within `radius` on the last axis.
    pub fn local_response_normalization(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        radius: usize,
        bias: f32,
        alpha: f32,
        beta: f32,
    ) -> Result<&mut Self> {
        let op =
            Op::LocalResponseNorm { axis: -1, before: radius, after: radius, bias, alpha, beta };
        self.simple("LOCAL_RESPONSE_NORMALIZATION", name.into(), &[x], op, Range::Open)
    }

    /// Joins tensors along an axis, which may count from the end.
    pub fn concatenation(
        &mut self,
        name: impl Into<Name>,
        parts: &[&str],
        axis: Axis,
    ) -> Result<&mut Self> {
        self.simple("CONCATENATION", name.into(), parts, Op::Concat { axis }, Range::Inputs)
    }

    /// The real values of a quantised tensor, as `f32`.
    pub fn dequantize(&mut self, name: impl Into<Name>, x: &str) -> Result<&mut Self> {
        self.layer("DEQUANTIZE", name.into(), &[x], |builder, inputs, quantization| {
            let output = TensorSpec { quantization, ..TensorSpec::of::<f32>("", Shape::UNKNOWN) };
            builder.graph.op_as(Op::Convert(DataType::F32), inputs, output)
        })
    }

    /// Takes evenly spaced positions from the leading axes.
    pub fn strided_slice(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        slice: StridedSlice,
    ) -> Result<&mut Self> {
        self.layer("STRIDED_SLICE", name.into(), &[x], |builder, inputs, quantization| {
            let StridedSlice { begin, end, strides, .. } = slice;
            let len = strides.len();
            ensure!(
                len <= MAX_RANK && [begin.len(), end.len()] == [len; 2],
                "each axis needs a begin, an end and a stride"
            );
            let bounds = |given: &[i64], mask: u32, open: [i64; 2]| {
                let bound = |at: usize| {
                    if mask >> at & 1 == 1 { open[usize::from(strides[at] < 0)] } else { given[at] }
                };
                (0..len).map(bound).collect::<Vec<_>>()
            };
            let begin = bounds(begin, slice.begin_mask, [0, -1]);
            let end = bounds(end, slice.end_mask, [i64::MAX, i64::MIN]);
            let axes: Vec<i64> = (0..len as i64).collect();
            let sliced = builder.with_lists(
                Op::Slice,
                inputs[0],
                &[&begin, &end, &axes, strides],
                quantization,
            )?;
            let dropped: Vec<i64> =
                axes.into_iter().filter(|axis| slice.shrink_mask >> axis & 1 == 1).collect();
            builder.with_lists(Op::Squeeze, sliced, &[&dropped], None)
        })
    }

    /// Pads the height and width by `[before, after]` zeros, then makes an image of each offset
    /// within a block.
    pub fn space_to_batch_nd(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        block: [u32; 2],
        padding: [[u32; 2]; 2],
    ) -> Result<&mut Self> {
        self.layer("SPACE_TO_BATCH_ND", name.into(), &[x], |builder, inputs, quantization| {
            let pads = [[0; 2], padding[0], padding[1], [0; 2]].map(|pair| pair.map(i64::from));
            let padded = builder.with_lists(
                Op::Pad(PadMode::Constant),
                inputs[0],
                &[pads.as_flattened()],
                None,
            )?;
            builder.with_lists(Op::SpaceToBatch, padded, &[&block.map(i64::from)], quantization)
        })
    }

    /// The inverse of [`ModelBuilder::space_to_batch_nd`] without padding.
    pub fn batch_to_space_nd(
        &mut self,
        name: impl Into<Name>,
        x: &str,
        block: [u32; 2],
    ) -> Result<&mut Self> {
        self.layer("BATCH_TO_SPACE_ND", name.into(), &[x], |builder, inputs, quantization| {
            builder.with_lists(Op::BatchToSpace, inputs[0], &[&block.map(i64::from)], quantization)
        })
    }

    fn simple(
        &mut self,
        kind: &str,
        name: Name,
        reads: &[&str],
        op: Op,
        range: Range,
    ) -> Result<&mut Self> {
        self.layer(kind, name, reads, |builder, inputs, quantization| {
            builder.node(
                op,
                inputs,
                quantization.or_else(|| builder.default_quantization(inputs, range)),
            )
        })
    }

    fn binary(
        &mut self,
        kind: &str,
        name: Name,
        (a, b): (&str, Term),
        function: Binary,
        activation: Activation,
    ) -> Result<&mut Self> {
        let reads = if let Term::Tensor(b) = b { vec![a, b] } else { vec![a] };
        self.layer(kind, name, &reads, |builder, inputs, quantization| {
            let b = if let Term::Number(b) = b { builder.scalar(b, inputs[0])? } else { inputs[1] };
            let range = if matches!(function, Binary::Min | Binary::Max) {
                Range::Inputs
            } else {
                Range::Open
            };
            let quantization =
                quantization.or_else(|| builder.default_quantization(&[inputs[0], b], range));
            let result = builder.node(Op::Binary(function), &[inputs[0], b], quantization)?;
            builder.activate(result, activation)
        })
    }

    /// A layer of weights. `arrange` may replace the input and the weights, and gives the operation.
    fn product(
        &mut self,
        kind: &str,
        name: Name,
        reads: [&str; 2],
        options: Dense,
        arrange: impl FnOnce(&mut Self, &mut [ValueId]) -> Result<Op>,
    ) -> Result<&mut Self> {
        let reads: Vec<&str> = reads.into_iter().chain(options.bias).collect();
        self.layer(kind, name, &reads, |builder, inputs, quantization| {
            let scale =
                |position: usize| match builder.graph.spec(*inputs.get(position)?).quantization {
                    Some(Quantization::PerTensor { scale, .. }) => Some(scale),
                    _ => None,
                };
            if let [Some(x), Some(weights), Some(bias)] = [0, 1, 2].map(scale) {
                let implied = x * weights;
                ensure!(
                    (bias - implied).abs() <= 1e-5 * implied,
                    "the bias's scale is {bias}, not {implied}"
                );
            }
            let mut inputs = inputs.to_vec();
            let op = arrange(builder, &mut inputs)?;
            let sums = builder.node(op, &inputs, quantization)?;
            builder.activate(sums, options.activation)
        })
    }

    fn pool(
        &mut self,
        layer: &str,
        name: Name,
        x: &str,
        kind: Pool,
        options: Pool2d,
    ) -> Result<&mut Self> {
        let Pool2d { size, strides, padding, activation } = options;
        self.layer(layer, name, &[x], |builder, inputs, quantization| {
            if let Padding::Explicit(pads) = &padding {
                let inside = pads.iter().zip(size).all(|(pads, size)| pads[0].max(pads[1]) < size);
                ensure!(inside, "the padding must be smaller than the window");
            }
            let window = Window { strides: strides.into(), padding, ..Window::unit(2) };
            let quantization = quantization.or_else(|| builder.common_quantization(inputs));
            let pooled = builder.node(
                Op::Pool { kind, size: size.into(), window, ceil: false },
                inputs,
                quantization,
            )?;
            builder.activate(pooled, activation)
        })
    }

    /// Moves the elements of `x` as constant lists say.
    fn with_lists(
        &mut self,
        op: Op,
        x: ValueId,
        lists: &[&[i64]],
        quantization: Option<Quantization>,
    ) -> Result<ValueId> {
        let lists = lists.iter().map(|list| self.list(list));
        let inputs = [Ok(x)].into_iter().chain(lists).collect::<Result<Vec<_>>>()?;
        if quantization.is_some() {
            self.node(op, &inputs, quantization)
        } else {
            self.graph.op(op, &inputs)
        }
    }

    fn activate(&mut self, x: ValueId, activation: Activation) -> Result<ValueId> {
        activation.function().map_or(Ok(x), |function| self.graph.op(Op::Unary(function), &[x]))
    }

    fn size(&self, x: ValueId, axis: usize) -> Result<usize> {
        let spec = self.graph.spec(x);
        let size = spec.shape.dims().and_then(|dims| *dims.get(axis)?);
        size.ok_or_else(|| invalid!("{spec} needs an axis {axis} of known size"))
    }

    fn default_quantization(&self, inputs: &[ValueId], range: Range) -> Option<Quantization> {
        let shared = self.common_quantization(inputs)?;
        let stored = self.graph.spec(inputs[0]).dtype.integer_range()?;
        match range {
            Range::Inputs => Some(shared),
            Range::Open => None,
            Range::Fixed { lowest } => {
                let scale = (1.0 - lowest) / (stored.end() - stored.start() + 1) as f32;
                let zero_point = *stored.start() + (-lowest / scale) as i128;
                Some(Quantization::PerTensor { scale, zero_point: zero_point.try_into().ok()? })
            }
        }
    }
}
