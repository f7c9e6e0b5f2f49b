//! Steps with state, branches and loops.

use burst_model::op::{Binary, Compare};
use burst_model::{DataType, GraphError, Op, SubgraphId, Tensor, TensorSpec, ValueId};

use crate::generator::{Generator, Made, Step, require};
use crate::{layers, movement};

pub const STEPS: &[Step] = &[state, branch, repeat];

/// Reads what the last call left, and leaves `x`, or the end of both as a streaming model does.
fn state(g: &mut Generator, x: ValueId) -> Made {
    let (spec, axis) = (g.builder.spec(x).clone(), g.axis(x));
    let initial = g.tensor(&spec, 1.0);
    let (state, before) = g.builder.state(spec, initial)?;
    if g.one_in(2) {
        g.builder.update_state(state, x);
        return Ok(before);
    }
    let joined = g.builder.op(Op::Concat { axis: axis as i64 }, &[before, x])?;
    let (size, start) = (g.dims(x)[axis] as i64, g.size(1..=g.dims(x)[axis]) as i64);
    let next =
        g.builder.op_with_lists(Op::Slice, joined, &[&[start], &[start + size], &[axis as i64]])?;
    g.builder.update_state(state, next);
    Ok(joined)
}

/// A subgraph on inputs that are declared as these values are.
fn subgraph(
    g: &mut Generator,
    like: &[ValueId],
    body: impl FnOnce(&mut Generator, &[ValueId]) -> Result<Vec<ValueId>, GraphError>,
) -> Result<SubgraphId, GraphError> {
    let specs: Vec<TensorSpec> = like.iter().map(|&id| g.builder.spec(id).clone()).collect();
    g.builder.begin_subgraph();
    let inputs =
        specs.into_iter().map(|spec| g.builder.input(spec)).collect::<Result<Vec<_>, _>>()?;
    let outside = (
        std::mem::replace(&mut g.earlier, vec![inputs[0]]),
        std::mem::replace(&mut g.nested, true),
    );
    body(g, &inputs)?.into_iter().for_each(|output| g.builder.output(output));
    (g.earlier, g.nested) = outside;
    Ok(g.builder.end_subgraph())
}

/// Some steps that end in the shape and quantisation that they began with.
fn round_trip(g: &mut Generator, x: ValueId, steps: &[Step]) -> Made {
    let y = (0..g.size(0..=2)).fold(x, |value, _| g.grow(value, steps));
    require(g.dims(y) == g.dims(x))?;
    g.builder.convert(y, g.dtype, g.builder.spec(x).quantization.clone())
}

fn branch(g: &mut Generator, x: ValueId) -> Made {
    let steps = [layers::STEPS, movement::STEPS, &[branch]].concat();
    let mut side = || subgraph(g, &[x], |g, inputs| Ok(vec![round_trip(g, inputs[0], &steps)?]));
    let (then, otherwise) = (side()?, side()?);
    let flag = TensorSpec::new("", DataType::Bool, [1]);
    let flag = if g.one_in(2) { g.input(flag, 1.0) } else { g.operand(flag, 1.0) }?;
    g.builder.op(Op::If { then, otherwise }, &[flag, x, x])
}

fn repeat(g: &mut Generator, x: ValueId) -> Made {
    let counts = [0, 1].map(|_| Tensor::filled(DataType::I32, &[], g.size(0..=3) as f64).unwrap());
    let (limit, zero) =
        (g.input_of(TensorSpec::of::<i32>("", []), counts)?, g.builder.scalar(DataType::I32, 0.0));
    let condition = subgraph(g, &[x, zero, limit], |g, inputs| {
        g.builder.node(Op::Compare(Compare::Less), &inputs[1..])
    })?;
    let body = subgraph(g, &[x, zero], |g, inputs| {
        let (next, one) = (
            round_trip(g, inputs[0], &[layers::unary, layers::binary])?,
            g.builder.scalar(DataType::I32, 1.0),
        );
        let bounded = g.builder.op(Op::Unary(burst_model::op::Unary::RELU1), &[next])?;
        Ok(vec![bounded, g.builder.op(Op::Binary(Binary::Add), &[inputs[1], one])?, inputs[0]])
    })?;
    let results = g.builder.node(Op::While { condition, body, carried: 2 }, &[x, zero, limit])?;
    g.builder.output(results[1]);
    Ok(results[0])
}
