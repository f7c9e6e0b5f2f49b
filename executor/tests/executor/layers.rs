//! Pools, reductions, normalisations, resizing and recurrent layers.

use burst_model::op::{
    Coordinates, Gru, IntegerLstm, Interpolation, Lstm, LstmInputs, Padding, Pool, Reduce, Resize,
    Rounding, Sequence, Unary,
};
use burst_model::{DataType, Op, Quantization, Shape, TensorSpec};

use crate::support::{Case, F32, I8, U8, window};

#[test]
fn pools() {
    for seed in 0..400 {
        let mut case = Case::new(seed);
        let size = vec![case.pick(&[1, 2, 3, 5]), case.pick(&[2, 3])];
        let dims = [
            case.pick(&[1, 2]),
            5 + case.below(6),
            3 + case.below(9),
            case.pick(&[1, 3, 16, 20, 70]),
        ];
        let x = case.input([F32, I8, U8][seed as usize % 3], &dims);
        let padding = [Padding::Valid, Padding::Same, Padding::Explicit(vec![[0, 0], [1, 1]])]
            [case.below(3)]
        .clone();
        let kind = case.pick(&[Pool::Max, Pool::Average, Pool::AverageWithPadding, Pool::Sum]);
        let op = Op::Pool {
            kind,
            size,
            window: window(case.pick(&[1, 2, 3]), 1, padding),
            ceil: seed % 5 == 0,
        };
        let y = if kind == Pool::Max { case.op(op, &[x]) } else { case.rescaled(op, &[x]) };
        case.check(&[y]);
    }
}

fn any_dims(case: &mut Case) -> Vec<usize> {
    (0..1 + case.below(3)).map(|_| case.pick(&[2, 3, 7, 16, 17, 70])).collect()
}

/// At least one axis.
fn any_axes(case: &mut Case, rank: usize) -> Vec<i64> {
    let chosen = 1 + case.below((1 << rank) - 1);
    (0..rank as i64).filter(|axis| chosen >> axis & 1 == 1).collect()
}

#[test]
fn reductions_over_any_axes() {
    for seed in 0..250 {
        let mut case = Case::new(seed);
        let (dims, dtype) = (any_dims(&mut case), case.pick(&[F32, F32, I8, U8]));
        let (x, axes) = (case.input(dtype, &dims), any_axes(&mut case, dims.len()));
        let kind = case.pick(&[Reduce::Mean, Reduce::Max, Reduce::Sum, Reduce::Min]);
        let y = case.with_lists(Op::Reduce { kind, keep_dims: seed % 2 == 0 }, x, &[&axes]);
        case.check(&[y]);
    }
}

#[test]
fn softmax_along_any_axis() {
    for seed in 0..120 {
        let mut case = Case::new(seed);
        let (dims, dtype) = (any_dims(&mut case), case.pick(&[F32, F32, I8, U8]));
        let (x, axis) = (case.input(dtype, &dims), case.below(dims.len()) as i64);
        let op = Op::Softmax {
            axis,
            beta: case.pick(&[1.0, 0.3, 40.0]),
            log: dtype == F32 && seed % 3 == 0,
        };
        let spec = case.spec_of(dtype, Shape::UNKNOWN, 1.0 / 256.0);
        let y = case.graph.op_as(op, &[x], spec).unwrap();
        case.check(&[y]);
    }
}

#[test]
fn normalisation_over_any_axes() {
    for seed in 0..80 {
        let mut case = Case::new(seed);
        let dims = any_dims(&mut case);
        let (x, axes) = (case.input(F32, &dims), any_axes(&mut case, dims.len()));
        let (scale, bias) = (
            case.constant(F32, &dims[dims.len() - 1..], 1.0),
            case.constant(F32, &dims[seed as usize % dims.len()..], 1.0),
        );
        let y = case
            .op(Op::Normalize { axes, epsilon: 0.01, center: seed % 2 == 0 }, &[x, scale, bias]);
        case.check(&[y]);
    }
}

#[test]
fn resizing() {
    for seed in 0..120 {
        let mut case = Case::new(seed);
        let interpolation = case.pick(&[
            Interpolation::Nearest(Rounding::Floor),
            Interpolation::Linear,
            Interpolation::Cubic { a: -0.75 },
        ]);
        let dtype = if matches!(interpolation, Interpolation::Nearest(_)) {
            case.pick(&[F32, I8])
        } else {
            F32
        };
        let dims = [
            case.pick(&[1, 2]),
            case.pick(&[1, 4, 7]),
            case.pick(&[3, 6]),
            case.pick(&[1, 3, 16, 21]),
        ];
        let x = case.input(dtype, &dims);
        let axes = case.pick(&[[1, 2], [1, 2], [2, 3]]);
        let sizes = axes
            .map(|axis| case.pick(&[2 * dims[axis as usize], dims[axis as usize], 2, 11]) as i64);
        let coordinates = case.pick(&[
            Coordinates::Asymmetric,
            Coordinates::AlignCorners,
            Coordinates::HalfPixel,
        ]);
        let options = Resize {
            axes: axes.to_vec(),
            interpolation,
            coordinates,
            antialias: seed % 4 == 0,
            exclude_outside: false,
        };
        let y = case.with_lists(Op::Resize(options), x, &[&sizes]);
        case.check(&[y]);
    }
}

#[test]
fn lstm_and_gru() {
    for seed in 0..48 {
        let mut case = Case::new(seed);
        let (units, depth, batch) =
            (case.pick(&[1, 5, 16, 20, 33]), case.pick(&[1, 7, 18]), case.pick(&[1, 3]));
        let sequence = Sequence { batch_major: seed & 1 == 1, reverse: seed & 2 == 2 };
        let x =
            Some(case.input(
                F32,
                &if sequence.batch_major { [batch, 4, depth] } else { [4, batch, depth] },
            ));
        let [h, c] = [(); 2].map(|()| (seed & 4 == 0).then(|| case.input(F32, &[batch, units])));
        let mut weights = |dims: &[usize]| Some(case.constant(F32, dims, 0.4));
        let (gate, candidate) = (Unary::Sigmoid, Unary::Tanh);
        let (op, inputs) = if seed < 24 {
            let [weights, recurrent, biases] = [&[units, depth][..], &[units, units], &[units]]
                .map(|dims| [(); 4].map(|()| weights(dims)));
            let cell_clip = (seed & 8 == 0).then_some(0.7);
            let layer = Lstm {
                sequence,
                gate,
                candidate,
                output: candidate,
                gate_clip: None,
                cell_clip,
                projection_clip: None,
            };
            (
                Op::Lstm(layer),
                LstmInputs { x, weights, recurrent, biases, h, c, ..LstmInputs::default() }
                    .into_list(),
            )
        } else {
            let layer = Gru {
                sequence,
                gate,
                candidate,
                linear_before_reset: seed & 8 == 0,
                gate_clip: None,
            };
            (
                Op::Gru(layer),
                vec![
                    x,
                    weights(&[3 * units, depth]),
                    weights(&[3 * units, units]),
                    weights(&[3 * units]),
                    weights(&[3 * units]),
                    h,
                ],
            )
        };
        let outputs = case.graph.node(op, &inputs).unwrap();
        case.check(&outputs);
    }
}

#[test]
fn extremes_and_their_places_with_ties() {
    for seed in 0..100 {
        let mut case = Case::new(seed);
        let (dims, dtype) = (any_dims(&mut case), case.pick(&[F32, I8, U8]));
        let (x, axis) = (case.input(dtype, &dims), case.below(dims.len()));
        // Rounding makes ties and both zeros, and the root makes NaNs.
        let function = case.pick(&[Unary::Round, Unary::Sqrt, Unary::Neg]);
        let (x, largest, last) = (case.unary(function, x), seed & 1 == 0, seed & 2 == 0);
        let count = 1 + case.below(dims[axis]) as i64;
        let (count, axis) = (case.graph.list(&[count]), axis as i64);
        let mut outputs = case.graph.node(Op::TopK { axis, largest, last }, &[x, count]).unwrap();
        outputs
            .push(case.op(Op::ArgReduce { axis, largest, last, keep_dims: seed & 4 == 0 }, &[x]));
        case.check(&outputs);
    }
}

#[test]
fn integer_lstm() {
    for seed in 0..8 {
        let mut case = Case::new(seed);
        let (units, depth, batch) =
            (case.pick(&[3, 20, 33]), case.pick(&[1, 7, 18]), case.pick(&[1, 3]));
        let sequence = Sequence { batch_major: seed & 1 == 1, reverse: seed & 2 == 2 };
        let x =
            Some(case.input(
                I8,
                &if sequence.batch_major { [batch, 4, depth] } else { [4, batch, depth] },
            ));
        let h = Some(case.input(I8, &[batch, units]));
        let mut symmetric = |dtype, dims: &[usize], scale| {
            let quantization = Some(Quantization::PerTensor { scale, zero_point: 0 });
            let tensor = case.tensor(dtype, dims, 2000.0);
            case.graph
                .constant_as(
                    TensorSpec { quantization, ..TensorSpec::new("", dtype, dims) },
                    tensor,
                )
                .ok()
        };
        let [weights, recurrent] = [depth, units].map(|depth| {
            [0.002, 0.003, 0.001, 0.004].map(|scale| symmetric(I8, &[units, depth], scale))
        });
        let (biases, c) = (
            [(); 4].map(|()| symmetric(DataType::I32, &[units], 1e-4)),
            symmetric(DataType::I16, &[batch, units], 1.0 / 2048.0),
        );
        let (gate_scales, cell_clip) = ([1.0 / 4096.0; 4], (seed & 4 == 0).then_some(0.7));
        let layer = IntegerLstm {
            sequence,
            gate_scales,
            hidden_scale: 0.007,
            hidden_zero_point: -3,
            cell_clip,
            projection_clip: None,
        };
        let inputs =
            LstmInputs { x, weights, recurrent, biases, h, c, ..LstmInputs::default() }.into_list();
        let outputs = case.graph.node(Op::IntegerLstm(layer), &inputs).unwrap();
        case.check(&outputs);
    }
}
