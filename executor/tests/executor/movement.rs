//! Operations that only move elements.

use burst_model::op::{PadMode, Unary, Window};
use burst_model::{DataType, Op, Tensor, ValueId};

use crate::support::{Case, F32, I8, count};

/// Applies one random rearrangement.
pub fn rearrange(case: &mut Case, x: ValueId) -> ValueId {
    let dims = case.dims(x);
    let (rank, small) = (dims.len(), dims.iter().product::<usize>() < 4000);
    let axis = case.below(rank);
    let size = dims[axis] as i64;
    match case.below(if small { 9 } else { 5 }) {
        0 => {
            let mut order: Vec<i64> = (0..rank as i64).collect();
            (0..rank).for_each(|place| order.swap(place, case.below(rank)));
            case.with_lists(Op::Transpose, x, &[&order])
        }
        1 => {
            let (start, step) = (case.below(dims[axis]) as i64, case.pick(&[1, 1, 2, -1, -3]));
            case.with_lists(
                Op::Slice,
                x,
                &[&[start], &[if step > 0 { i64::MAX } else { i64::MIN }], &[axis as i64], &[step]],
            )
        }
        2 => {
            let shape = [vec![-1, size], vec![size, 1, -1], vec![dims[0] as i64, -1]]
                [case.below(3)]
            .clone();
            case.with_lists(Op::Reshape { copy_zeros: false }, x, &[&shape])
        }
        3 => {
            let parts = case.graph.node(Op::Split { axis: axis as i64, parts: 2 }, &[x]).unwrap();
            case.op(Op::Concat { axis: axis as i64 }, &[parts[1], parts[0]])
        }
        4 => {
            let indices: Vec<i64> =
                (0..1 + case.below(4)).map(|_| case.below(2 * dims[axis]) as i64 - size).collect();
            let indices = Tensor::new(&[indices.len()], &indices).unwrap();
            let indices =
                if case.below(2) == 0 { case.given(indices) } else { case.graph.constant(indices) };
            case.op(Op::Gather { axis: axis as i64, batch_dims: 0, wrap: true }, &[x, indices])
        }
        5 => {
            let mode = case.pick(&[
                PadMode::Constant,
                PadMode::Reflect,
                PadMode::Symmetric,
                PadMode::Edge,
                PadMode::Wrap,
            ]);
            let pads: Vec<i64> =
                (0..2 * rank).map(|at| case.below(dims[at / 2].min(3)) as i64).collect();
            case.with_lists(Op::Pad(mode), x, &[&pads])
        }
        6 => {
            let repeats: Vec<i64> = (0..rank).map(|_| case.pick(&[1, 1, 2])).collect();
            case.with_lists(Op::Tile, x, &[&repeats])
        }
        7 if rank < 5 => case.with_lists(Op::Broadcast, x, &[&[&[2][..], &vec![1; rank]].concat()]),
        _ => {
            let other = case.op(Op::Identity, &[x]);
            case.op(Op::Concat { axis: axis as i64 }, &[x, other, x])
        }
    }
}

#[test]
fn chains_of_rearrangements() {
    for seed in 0..500 {
        let mut case = Case::new(seed);
        let dims: Vec<usize> =
            (0..1 + case.below(3)).map(|_| case.pick(&[1, 2, 3, 9, 16, 21])).collect();
        let dtype = case.pick(&[F32, F32, I8, DataType::I64, DataType::F16]);
        let x = case.input(dtype, &dims);
        let y = (0..1 + seed % 4).fold(x, |x, _| rearrange(&mut case, x));
        case.check(&[y]);
    }
}

#[test]
fn transpositions_around_the_square_edges() {
    transpose_each_pair(F32, [2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33]);
    transpose_each_pair(I8, [3, 4, 7, 16, 17, 31, 33, 63, 64, 65, 130]);
}

fn transpose_each_pair(dtype: DataType, sizes: [usize; 11]) {
    let mut case = Case::new(0);
    let pairs = sizes.into_iter().flat_map(|rows| sizes.map(|columns| [2, rows, columns]));
    let outputs: Vec<_> = pairs
        .map(|dims| {
            let x = case.input(dtype, &dims);
            case.with_lists(Op::Transpose, x, &[&[0, 2, 1]])
        })
        .collect();
    case.check(&outputs);
}

#[test]
fn rows_of_constant_tables() {
    let mut case = Case::new(0);
    let indices = case.given(Tensor::new(&[2, 2], &[4i32, 0, -1, 2]).unwrap());
    let outputs = [(F32, 0), (F32, 1), (I8, 0)].map(|(dtype, axis)| {
        let table = case.constant(dtype, &[5, 7], 1.0);
        case.op(Op::Gather { axis, batch_dims: 0, wrap: true }, &[table, indices])
    });
    case.check(&outputs);
}

#[test]
fn depth_and_space() {
    let mut case = Case::new(0);
    let x = case.input(I8, &[2, 4, 6, 12]);
    let ops = [true, false].map(|channel_major| Op::DepthToSpace { block: 2, channel_major });
    let outputs: Vec<_> = ops
        .into_iter()
        .chain([Op::SpaceToDepth { block: 2 }])
        .map(|op| case.op(op, &[x]))
        .collect();
    case.check(&outputs);
}

#[test]
fn transpositions_cancel_and_concatenation_is_in_place() {
    let mut case = Case::new(0);
    let x = case.input(F32, &[1, 5, 6, 16]);
    let x = case.unary(Unary::Abs, x);
    let branches = [16, 24].map(|channels| {
        let y = case.conv(x, channels, &[1, 1], Window::unit(2), 1);
        let y = case.with_lists(Op::Transpose, y, &[&[0, 3, 1, 2]]);
        case.unary(Unary::Tanh, y)
    });
    let y = case.op(Op::Concat { axis: 1 }, &branches);
    let y = case.with_lists(Op::Transpose, y, &[&[0, 2, 3, 1]]);
    let y = case.conv(y, 8, &[1, 1], Window::unit(2), 1);
    // Only the input and the output are copied.
    assert_eq!(count(&case.check(&[y]), "copy"), 2);
}

#[test]
fn batch_and_space() {
    let mut case = Case::new(0);
    let x = case.input(F32, &[6, 4, 6, 5]);
    let outputs = [Op::SpaceToBatch, Op::BatchToSpace]
        .map(|op| [&[2, 3][..], &[2]].map(|blocks| case.with_lists(op.clone(), x, &[blocks])));
    case.check(outputs.as_flattened());
}
