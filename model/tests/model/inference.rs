//! What inference knows of partly known shapes.

use burst_model::infer::{SliceRange, slice_ranges};
use burst_model::op::{Binary, PadMode, Padding, Pool, Reduce, Window};
use burst_model::{GraphBuilder, GraphError, Op, Quantization, Shape, TensorSpec};

use crate::assert_fails;

/// The output shapes. An input is `f32` of a shape such as `[2,?]`, a constant list such as
/// `=1,-1`, or `#N`: a list of `N` entries that comes with the call.
fn infer(op: Op, inputs: &str) -> Result<String, GraphError> {
    let mut builder = GraphBuilder::new();
    let mut ids = Vec::new();
    for input in inputs.split(' ') {
        let entries = input[1..].trim_end_matches(']').split(',').filter(|entry| !entry.is_empty());
        ids.push(match &input[..1] {
            "=" => builder.list(&entries.map(|entry| entry.parse().unwrap()).collect::<Vec<_>>()),
            "#" => builder.input(TensorSpec::of::<i32>("", [input[1..].parse().unwrap()]))?,
            _ if input == "[...]" => builder.input(TensorSpec::of::<f32>("", Shape::UNKNOWN))?,
            _ => builder.input(TensorSpec::of::<f32>(
                "",
                entries.map(|size| size.parse().ok()).collect::<Shape>(),
            ))?,
        });
    }
    let outputs = builder.node(op, &ids)?;
    Ok(outputs.iter().map(|&id| builder.spec(id).shape.to_string()).collect::<Vec<_>>().join(" "))
}

const ADD: Op = Op::Binary(Binary::Add);
const RESHAPE: Op = Op::Reshape { copy_zeros: false };
const REGROUP: Op = Op::Reshape { copy_zeros: true };
const MATMUL: Op = Op::MatMul { transpose_a: false, transpose_b: true };
const SUM: Op = Op::Reduce { kind: Reduce::Sum, keep_dims: false };

fn window(stride: usize, padding: Padding) -> Window {
    Window { strides: vec![stride], dilations: vec![1], padding }
}

fn conv(stride: usize, padding: Padding, groups: usize) -> Op {
    Op::Conv { window: window(stride, padding), groups }
}

fn ceil_pool(size: usize, stride: usize, padding: Padding) -> Op {
    Op::Pool { kind: Pool::Max, size: vec![size], window: window(stride, padding), ceil: true }
}

#[test]
fn what_can_be_known_is_known() {
    let transposed =
        Op::ConvTranspose { window: window(2, Padding::Valid), groups: 1, output_padding: vec![1] };
    let cases = [
        (ADD, "[?,1,3] [4,?]", "[?,4,3]"),
        (ADD, "[0,1] [1,?]", "[0,?]"),
        (ADD, "[...] [2]", "[...]"),
        (RESHAPE, "[2,3,4] =-1,4", "[6,4]"),
        (RESHAPE, "[?,3,4] =-1,4", "[?,4]"),
        (RESHAPE, "[2,3] #3", "[?,?,?]"),
        (REGROUP, "[?,3,4] =0,-1", "[?,12]"),
        (REGROUP, "[0,3,4] =0,5", "[0,5]"),
        (MATMUL, "[5,1,?,3] [2,4,?]", "[5,2,?,4]"),
        (conv(2, Padding::Same, 2), "[?,7,4] [6,3,2]", "[?,4,6]"),
        (conv(1, Padding::Valid, 1), "[...] [6,3,2]", "[?,?,6]"),
        (transposed, "[1,3,2] [5,3,2]", "[1,8,5]"),
        (ceil_pool(2, 2, Padding::Valid), "[1,5,1]", "[1,3,1]"),
        (ceil_pool(2, 2, Padding::Explicit(vec![[1, 1]])), "[1,3,1]", "[1,2,1]"),
        (SUM, "[2,?,4] =1,-2", "[2,4]"),
        (SUM, "[2,3] =", "[2,3]"),
        (SUM, "[...]", "[]"),
        (SUM, "[2,3] #1", "[...]"),
        (Op::Concat { axis: -1 }, "[?,2] [3,5] [?,0]", "[3,7]"),
        (Op::Split { axis: 0, parts: 3 }, "[7]", "[3] [3] [1]"),
        (Op::Split { axis: 0, parts: 2 }, "[7] =-1,2", "[5] [2]"),
        (Op::Slice, "[5,6] #1 #1 =1", "[5,?]"),
        (Op::Slice, "[?,6] =0,-1 =2,-100 =0,1 =1,-4", "[?,2]"),
        (Op::Pad(PadMode::Edge), "[4,?] =-1,3,1,1", "[6,?]"),
        (Op::Pad(PadMode::Constant), "[3] =-4,2", "[1]"),
        (Op::Unsqueeze, "[2,?] =-1,0", "[1,2,?,1]"),
        (Op::Squeeze, "[1,?]", "[...]"),
        (Op::Transpose, "[...] =1,0", "[?,?]"),
        (Op::Gather { axis: 1, batch_dims: 0, wrap: true }, "[2,9,4] #3", "[2,3,4]"),
        (Op::Range, "=10 =1 =-4", "[3]"),
    ];
    for (op, inputs, expected) in cases {
        assert_eq!(infer(op.clone(), inputs).unwrap(), expected, "{op:?} on {inputs}");
    }
}

#[test]
fn what_cannot_work_is_refused() {
    let cases = [
        (ADD, "[2,3] [4]", "[2,3] and [4] do not broadcast"),
        (ADD, "[65536,1] [65536]", "above the limit"),
        (ADD, "[2] #2", "input 1 cannot be i32[2]"),
        (RESHAPE, "[2,3] =4,-1", "cannot be reshaped to [4, -1]"),
        (RESHAPE, "[2,3] =-1,-1", "cannot be reshaped"),
        (RESHAPE, "[0] =4611686018427387904,4,0", "above the limit"),
        (MATMUL, "[2,3] [4,5]", "sizes 3 and 5 must be equal (inputs: f32[2,3], f32[4,5])"),
        (conv(0, Padding::Valid, 1), "[1,4,1] [1,1,1]", "must be positive"),
        (conv(1, Padding::Valid, 0), "[1,4,1] [1,1,1]", "divided by 0"),
        (conv(1, Padding::Valid, 2), "[1,4,3] [2,1,1]", "2 group(s)"),
        (conv(1, Padding::Valid, 1), "[1,2,1] [1,3,1]", "a window of 3 does not fit an axis of 2"),
        (conv(usize::MAX, Padding::Same, 1), "[1,2,1] [1,1,1]", "does not fit"),
        (conv(1, Padding::Explicit(vec![[usize::MAX; 2]]), 1), "[1,2,1] [1,1,1]", "does not fit"),
        (SUM, "[2] =-9223372036854775808", "outside rank 1"),
        (Op::Transpose, "[2,3] =0,0", "listed twice"),
        (Op::Slice, "[4] =0 =4 =0 =0", "step of 0"),
        (Op::Pad(PadMode::Constant), "[4] =-3,-2", "crop more"),
        (Op::Split { axis: 0, parts: usize::MAX }, "[4]", "parts"),
        (Op::Squeeze, "[2,3] =0", "must have size 1"),
    ];
    for (op, inputs, cause) in cases {
        assert_fails(infer(op, inputs), cause);
    }
}

#[test]
fn slices_follow_python() {
    let range =
        |start, end, step| slice_ranges(&[5], &[start], &[end], None, Some(&[step])).unwrap()[0];
    assert_eq!(range(-2, i64::MAX, 1), SliceRange { start: 3, step: 1, len: 2 });
    assert_eq!(range(i64::MAX, i64::MIN, -2), SliceRange { start: 4, step: -2, len: 3 });
    assert_eq!(range(1, 4, i64::MAX), SliceRange { start: 1, step: 1, len: 1 });
    assert_eq!(range(3, 1, 1).len, 0);
    assert_eq!(range(-9, i64::MIN, -1).len, 0);
}

#[test]
fn the_channel_axis_follows_its_weights() {
    let channels = |axis| {
        Some(Quantization::PerChannel { scales: vec![1.0; 3], zero_points: vec![0; 3], axis })
    };
    let mut builder = GraphBuilder::new();
    let weights = builder
        .input(TensorSpec { quantization: channels(1), ..TensorSpec::of::<i8>("", [4, 3]) })
        .unwrap();
    let transposed = builder.transpose(weights, &[1, 0]).unwrap();
    assert_eq!(builder.spec(transposed).quantization, channels(0));
    let regrouped = builder.reshape(weights, &[2, 2, 3]).unwrap();
    assert_eq!(builder.spec(regrouped).quantization, channels(2));
    assert_fails(builder.reshape(weights, &[3, 4]), "channel axis would be lost");
}
