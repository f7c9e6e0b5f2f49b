//! Whole random graphs, which mix fusion, views, bands and threads.

use burst_model::op::{Binary, Pool, Unary};
use burst_model::{Op, ValueId};

use crate::movement::rearrange;
use crate::support::{Case, F32, I8, U8, same};

/// Adds one layer on the image `x`, perhaps with one of the earlier values as a second input.
fn image_layer(case: &mut Case, x: ValueId, earlier: &[ValueId]) -> ValueId {
    let (dims, stride) = (case.dims(x), case.pick(&[1, 1, 1, 2]));
    let alike = |case: &Case, axes: usize| {
        earlier.iter().copied().find(|&other| case.dims(other)[..axes] == dims[..axes]).unwrap_or(x)
    };
    match case.below(9) {
        0 | 1 => {
            let channels = case.pick(&[dims[3].min(24), 8, 20]);
            case.conv(x, channels, &[1, 1], same(1), 1)
        }
        2 => {
            let (kernel, channels) = (case.pick(&[[3, 3], [3, 1]]), case.pick(&[4, 16]));
            case.conv(x, channels, &kernel, same(stride), 1)
        }
        3 | 4 => {
            let kernel = case.pick(&[[3, 3], [3, 3], [5, 2]]);
            case.depthwise(x, &kernel, same(stride))
        }
        5 => case.op(
            Op::Pool { kind: Pool::Max, size: vec![2, 3], window: same(stride), ceil: false },
            &[x],
        ),
        6 => case.binary(Binary::Add, x, alike(case, 4)),
        7 if dims[3] < 30 => {
            let (other, spec) = (alike(case, 3), case.graph.spec(x).clone());
            let spec = burst_model::TensorSpec { shape: Default::default(), ..spec };
            case.graph.op_as(Op::Concat { axis: 3 }, &[x, other], spec).unwrap()
        }
        _ => {
            let function = case.pick(&[Unary::RELU, Unary::Tanh, Unary::HardSwish]);
            case.unary(function, x)
        }
    }
}

#[test]
fn large_images_run_in_bands() {
    for seed in 0..12 {
        let mut case = Case::new(seed);
        let dtype = case.pick(&[F32, F32, I8, U8]);
        let height = case.pick(&[93, 110]) * if dtype == F32 { 1 } else { 3 };
        let dims = [case.pick(&[1, 1, 2]), height, case.pick(&[45, 64]), 16];
        let mut values = vec![case.input(dtype, &dims)];
        for _ in 0..6 {
            values.push(image_layer(&mut case, values[values.len() - 1], &values));
        }
        let extra = case.pick(&[values[3], values[6]]);
        case.check(&[values[6], extra]);
    }
}

#[test]
fn small_graphs_of_everything() {
    for seed in 0..400 {
        let mut case = Case::new(seed);
        let (dtype, dims) = (
            case.pick(&[F32, F32, I8, U8]),
            [1, 2, 3, 4].map(|most| case.pick(&[1, 2, 5, 18][..most])),
        );
        let mut values = vec![case.input(dtype, &dims)];
        for _ in 0..10 {
            let x = values[values.len() - 1 - case.pick(&[0, 0, 0, 1, 2]).min(values.len() - 1)];
            let dims = case.dims(x);
            let others = |keep: &dyn Fn(Vec<usize>) -> bool| {
                values.iter().copied().filter(|&other| keep(case.dims(other))).collect::<Vec<_>>()
            };
            let (images, twins) =
                (others(&|other| other.len() == 4), others(&|other| other == dims));
            values.push(match case.below(8) {
                0..3 if dims.len() == 4 => image_layer(&mut case, x, &images),
                3 if dims.len() >= 2 => case.dense(x, 1 + seed as usize % 20),
                4 => {
                    let (function, twin) =
                        (case.pick(&[Binary::Add, Binary::Sub]), case.pick(&twins));
                    case.binary(function, twin, x)
                }
                5 => {
                    let (function, other) = (
                        case.pick(&[Binary::Add, Binary::Mul]),
                        case.constant(dtype, &dims[dims.len() - 1..], 1.0),
                    );
                    case.binary(function, x, other)
                }
                6 => case.unary(Unary::RELU1, x),
                _ => rearrange(&mut case, x),
            });
        }
        let outputs = [values[10], case.pick(&values), case.pick(&values[6..])];
        case.check_any(&outputs);
    }
}
