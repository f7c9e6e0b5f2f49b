//! Losses, which models keep when they are exported to score their inputs.

use burst_model::op::Binary::{Div, Mul};
use burst_model::op::Compare::NotEqual;
use burst_model::op::{Reduce, Unary};
use burst_model::{DataType, Op, ValueId};

use super::layout::Laid;
use super::node::Node;
use crate::build::{Build, take};
use crate::error::Result;

pub fn cross_entropy(n: &mut Node) -> Result<Vec<Laid>> {
    let logarithms = emit!(n, Op::Softmax { axis: 1, beta: 1.0, log: true }, n.operand(0)?)?;
    Ok(vec![negative_likelihood(n, logarithms)?.into(), logarithms.into()])
}

/// The loss of the labels in input 1, under the weights in input 2.
pub fn negative_likelihood(n: &mut Node, logarithms: ValueId) -> Result<ValueId> {
    let (labels, dtype) = (n.operand(1)?, n.dtype(logarithms));
    let labels = n.cast(labels, DataType::I64)?;
    let counted = emit!(n, NotEqual, labels, [n.int_or("ignore_index", i64::MIN)?])?;
    let labels = emit!(n, Op::Select, counted, labels, 0.0)?;
    let weights = match n.optional(2)? {
        Some(weights) => emit!(n, Op::Select, counted, emit!(n, take(0), weights, labels)?, 0.0)?,
        None => n.cast(counted, dtype)?,
    };
    let picked = emit!(
        n,
        Op::GatherElements { axis: 1 },
        logarithms,
        emit!(n, Op::Unsqueeze, labels, [1])?
    )?;
    let losses = emit!(n, Unary::Neg, emit!(n, Op::Squeeze, picked, [1])?)?;
    let losses = emit!(n, Op::Select, counted, emit!(n, Mul, losses, weights)?, 0.0)?;

    let sum = |n: &mut Node, x| emit!(n, Op::Reduce { kind: Reduce::Sum, keep_dims: false }, x);
    match n.choice(
        "reduction",
        &[("mean", Some(Reduce::Mean)), ("sum", Some(Reduce::Sum)), ("none", None)],
    )? {
        Some(Reduce::Mean) => emit!(n, Div, sum(n, losses)?, sum(n, weights)?),
        Some(_) => sum(n, losses),
        None => Ok(losses),
    }
}
