//! Channels whose weights are zero.

use std::sync::Arc;

use burst_model::op::{Padding, Pool, Unary};
use burst_model::{DataType, Graph, Op, Quantization, Value, ValueId};

use crate::support::{Case, F32, I8, U8, check_graph, same, window};

/// Zeroes about this share of the rows, and of the last axis, of every filter.
fn thin_out(graph: &mut Graph, share: f32, random: &mut fastrand::Rng) {
    let layers = graph
        .main
        .nodes
        .iter()
        .filter(|node| matches!(node.op, Op::Conv { .. } | Op::MatMul { .. }));
    for filter in layers.map(|node| node.input(1).unwrap()) {
        let Value { spec, constant } = &mut graph.main.values[filter.0];
        let weights = Arc::make_mut(constant.as_mut().unwrap());
        let zero = match spec.quantization {
            Some(Quantization::PerTensor { zero_point, .. }) => zero_point.into(),
            _ => 0.0,
        };
        let (rows, depth) = (weights.dims()[0], *weights.dims().last().unwrap());
        let [idle_rows, idle_inputs] = [rows, depth]
            .map(|count| Vec::from_iter((0..count).map(|_| count > 1 && random.f32() < share)));
        let (values, row) = (weights.to_floats(), weights.len() / rows);
        let idle = |at: usize| idle_rows[at / row] || idle_inputs[at % depth];
        weights.write_floats(
            values.into_iter().enumerate().map(|(at, x)| if idle(at) { zero } else { x }),
        );
    }
}

fn any_link(case: &mut Case, x: ValueId) -> ValueId {
    match case.below(6) {
        0 | 1 => case.unary(Unary::RELU, x),
        2 => case.rescaled(Op::Unary(Unary::Sigmoid), &[x]),
        3 => case.depthwise(x, &[3, 3], same(1)),
        4 => case
            .op(Op::Pool { kind: Pool::Max, size: vec![2, 2], window: same(1), ceil: false }, &[x]),
        _ => {
            let planar = case.with_lists(Op::Transpose, x, &[&[0, 3, 1, 2]]);
            let planar = case.unary(Unary::RELU6, planar);
            case.with_lists(Op::Transpose, planar, &[&[0, 2, 3, 1]])
        }
    }
}

fn any_layer(case: &mut Case, x: ValueId, channels: usize) -> ValueId {
    match case.below(5) {
        0 => case.dense(x, channels),
        1 => case.conv(x, channels, &[3, 3], same(1), 1),
        2 => case.conv(x, channels, &[2, 2], window(1, 1, Padding::Valid), 1),
        3 => case.conv(x, channels, &[1, 1], window(1, 1, Padding::Explicit(vec![[1, 0]; 2])), 1),
        _ => case.conv(x, channels, &[1, 1], same(1), 1),
    }
}

fn has_all_channels(steps: &[String]) -> bool {
    steps.iter().any(|step| step.ends_with(",53]"))
}

#[test]
fn idle_channels_go_and_results_stay() {
    let mut pruned = 0;
    for seed in 0..90 {
        let mut case = Case::new(seed);
        let mut x = case.input([F32, I8, U8][seed as usize % 3], &[1, 5, 6, 7]);
        for _ in 0..2 {
            x = any_layer(&mut case, x, 53);
            x = (0..case.below(4)).fold(x, |x, _| any_link(&mut case, x));
        }
        let y = any_layer(&mut case, x, 9);
        let (mut graph, inputs) = case.finish(&[y]);
        thin_out(
            &mut graph,
            [0.2, 0.5, 1.0][seed as usize / 30],
            &mut fastrand::Rng::with_seed(seed),
        );
        pruned += usize::from(!has_all_channels(&check_graph(&graph, &inputs)));
    }
    assert!(pruned >= 80, "{pruned}");
}

#[test]
fn channels_that_something_else_sees_stay() {
    for op in [Op::Identity, Op::Shape] {
        let mut case = Case::new(0);
        let x = case.input(DataType::F32, &[3, 7]);
        let hidden = case.dense(x, 53);
        let outputs = [case.dense(hidden, 5), case.op(op, &[hidden])];
        let (mut graph, inputs) = case.finish(&outputs);
        thin_out(&mut graph, 0.7, &mut fastrand::Rng::with_seed(0));
        assert!(has_all_channels(&check_graph(&graph, &inputs)));
    }
}
