//! Each layer of `ModelBuilder`, on values worked out from its definition.

use std::f64::consts::{E, LN_2};

use burst_conformance::engine::Source;
use burst_model::builder::{Activation, Conv2d, Dense, Name, Pool2d, StridedSlice};
use burst_model::op::Padding;
use burst_model::{GraphError, ModelBuilder, Tensor, TensorSpec};

use crate::{assert_close, call, tensor};

type Built<'a> = Result<&'a mut ModelBuilder, GraphError>;

/// Runs the layers that `build` adds after an input named `x`.
fn run(name: impl Into<Name>, x: Tensor, build: fn(&mut ModelBuilder) -> Built) -> Tensor {
    let mut builder = ModelBuilder::new();
    let spec = TensorSpec {
        quantization: name.into().quantization,
        ..TensorSpec::new("x", x.dtype(), x.dims())
    };
    build(builder.input_as(spec).unwrap()).unwrap();
    let inferred = builder.shape("y").unwrap().to_fixed();
    let y = call(Source::Graph(builder.finish().unwrap()), [Some(x)]).unwrap().remove(0);
    assert_eq!(inferred.as_deref(), Some(y.dims()));
    y
}

/// Declares a test of layers on an `f32` input.
macro_rules! layers {
    ($($name:ident: $dims:expr, $x:expr, $build:expr => $output_dims:expr, $y:expr;)+) => {$(
        #[test]
        fn $name() {
            let x = tensor(&$dims, &$x.map(|value| value as f32));
            assert_close(&run("x", x, $build), &$output_dims, &$y.map(f64::from));
        }
    )+};
}

const SQUARE: [usize; 4] = [1, 3, 3, 1];
const ONE_TO_NINE: [i32; 9] = [1, 2, 3, 4, 5, 6, 7, 8, 9];

layers! {
    relu: [2], [-1, 2], |b| b.relu("y", "x") => [2], [0, 2];
    tanh: [2], [0.0, LN_2], |b| b.tanh("y", "x") => [2], [0.0, 0.6];
    logistic: [2], [0.0, 2.0 * LN_2], |b| b.logistic("y", "x") => [2], [0.5, 0.8];
    neg: [2], [-1, 2], |b| b.neg("y", "x") => [2], [1, -2];
    abs: [2], [-1, 2], |b| b.abs("y", "x") => [2], [1, 2];
    exp: [2], [0, 1], |b| b.exp("y", "x") => [2], [1.0, E];
    log: [2], [1, 2], |b| b.log("y", "x") => [2], [0.0, LN_2];
    floor: [2], [-0.5, 1.9], |b| b.floor("y", "x") => [2], [-1, 1];
    softmax: [2, 2], [0.0, LN_2, 5.0, 5.0], |b| b.softmax("y", "x", 2.0) => [2, 2], [0.2, 0.8, 0.5, 0.5];

    add: [2, 1], [1, 4], |b| b.constant("c", &[2], &[1f32, 3.0])?.add("y", "x", "c", Activation::Relu6)
        => [2, 2], [2, 4, 5, 6];
    sub: [3], [0.0, 2.5, 9.0], |b| b.sub("y", "x", 2.0, Activation::Relu1) => [3], [-1.0, 0.5, 1.0];
    mul: [2], [-3, 4], |b| b.mul("y", "x", -2.0, Activation::Relu) => [2], [6, 0];
    pow: [2], [-2, 3], |b| b.pow("y", "x", 3.0) => [2], [-8, 27];
    minimum: [2], [1, 5], |b| b.minimum("y", "x", 2.0) => [2], [1, 2];
    maximum: [2], [1, 5], |b| b.maximum("y", "x", 2.0) => [2], [2, 5];
    prelu: [2, 2], [-2, -2, 3, 3], |b| b.constant("alpha", &[2], &[0.5f32, 2.0])?.prelu("y", "x", "alpha")
        => [2, 2], [-1, -4, 3, 3];

    conv_2d: SQUARE, ONE_TO_NINE, |b| {
        let padding = Padding::Explicit(vec![[1, 0], [0, 0]]);
        let options = Conv2d { bias: Some("b"), strides: [2, 1], dilations: [1, 2], padding, ..Conv2d::default() };
        b.constant("w", &[1, 2, 2, 1], &[1f32, 2.0, 3.0, 4.0])?.constant("b", &[1], &[100f32])?;
        b.conv_2d("y", "x", "w", options)
    } => [1, 2, 1, 1], [115, 173];
    depthwise_conv_2d: [1, 1, 2, 2], [1, 2, 3, 4], |b| {
        b.constant("w", &[1, 1, 2, 4], &[1f32, 0.0, 1.0, 0.0, 0.0, 1.0, 0.0, 10.0])?;
        b.depthwise_conv_2d("y", "x", "w", Conv2d::default())
    } => [1, 1, 1, 4], [1, 3, 2, 40];
    fully_connected: [1, 2, 2], [1, 2, 3, 4], |b| {
        b.constant("w", &[2, 2], &[1f32, 1.0, 1.0, -1.0])?;
        b.fully_connected("y", "x", "w", Dense { bias: None, activation: Activation::Relu6 })
    } => [2, 2], [3, 0, 6, 0];
    average_pool_2d: SQUARE, ONE_TO_NINE,
        |b| b.average_pool_2d("y", "x", Pool2d { padding: Padding::Same, ..Pool2d::tiles([2, 2]) })
        => [1, 2, 2, 1], [3.0, 4.5, 7.5, 9.0];
    max_pool_2d: SQUARE, ONE_TO_NINE, |b| b.max_pool_2d("y", "x", Pool2d::tiles([1, 3])) => [1, 3, 1, 1], [3, 6, 9];
    local_response_normalization: [3], [1, 2, 3], |b| b.local_response_normalization("y", "x", 1, 1.0, 0.5, 1.0)
        => [3], [1.0 / 3.5, 2.0 / 8.0, 3.0 / 7.5];

    concatenation: [2, 1], [1, 2], |b| b.neg("n", "x")?.concatenation("y", &["x", "n", "x"], -1)
        => [2, 3], [1, -1, 1, 2, -2, 2];
    strided_slice: [3, 3], ONE_TO_NINE, |b| {
        let (begin, end, strides) = (&[1, 0], &[2, 0], &[1, -2]);
        b.strided_slice("y", "x", StridedSlice { begin, end, strides, begin_mask: 2, end_mask: 2, shrink_mask: 1 })
    } => [2], [6, 4];
    space_to_batch_nd: [1, 1, 3, 1], [1, 2, 3], |b| b.space_to_batch_nd("y", "x", [1, 2], [[0, 0], [1, 0]])
        => [2, 1, 2, 1], [0, 2, 1, 3];
    batch_to_space_nd: [2, 1, 2, 1], [0, 2, 1, 3], |b| b.batch_to_space_nd("y", "x", [1, 2])
        => [1, 1, 4, 1], [0, 1, 2, 3];
}

#[test]
fn dequantize() {
    let y =
        run(Name::quantized("x", 0.5, 128), tensor(&[2], &[0u8, 131]), |b| b.dequantize("y", "x"));
    assert_close(&y, &[2], &[-64.0, 1.5]);
}

#[test]
fn quantised_layers_take_per_channel_weights_and_numbers() {
    // x is (1, 2); the channels give 3 and -2; adding -1.5 gives 1.5 and -3.5.
    let y = run(Name::quantized("x", 0.5, 10), tensor(&[1, 1, 1, 2], &[12i8, 14]), |b| {
        b.constant(Name::per_channel("w", &[1.0, 0.25], 3), &[1, 1, 1, 2], &[3i8, -4])?;
        b.depthwise_conv_2d(Name::quantized("c", 0.25, 0), "x", "w", Conv2d::default())?;
        b.add(Name::quantized("y", 0.5, 1), "c", -1.5, Activation::None)
    });
    assert_eq!(y, tensor(&[1, 1, 1, 2], &[4i8, -6]));
}
