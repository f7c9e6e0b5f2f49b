//! Float layers with 8-bit weights.
//!
//! TFLite rounds such a layer's input to 8 bits, by the range that it has in this call. Skipping
//! that would move results by about one part in a hundred, so the same steps are spelled out here.
//! The product then runs on whole numbers held in floats, which is exact while sums stay below 2^24.

use burst_model::op::Binary::{Add, Div, Max, Min, Mul, Sub};
use burst_model::op::Compare::Equal;
use burst_model::op::Reduce;
use burst_model::op::Unary::{Abs, Clamp, Floor};
use burst_model::{DataType, GraphBuilder, Op, Quantization, Tensor, ValueId};

use crate::build::Build;
use crate::build::compose::keeping;
use crate::error::Result;

/// Which elements of the input share a range.
#[derive(Clone, Copy)]
pub enum Grouping {
    Images,
    Rows,
    /// Those of a matrix that the product transposes.
    Columns,
}

/// Runs a convolution or matrix product. `rest` is its bias, then any further inputs.
pub fn product(
    g: &mut GraphBuilder,
    node: Op,
    [x, weights]: [ValueId; 2],
    rest: &[Option<ValueId>],
    grouping: Grouping,
    asymmetric: bool,
) -> Result<ValueId> {
    let scales = match g.quantization(weights) {
        Some(Quantization::PerChannel { scales, .. }) => Tensor::new(&[scales.len()], scales)?,
        Some(Quantization::PerTensor { scale, .. }) => Tensor::new(&[], &[*scale])?,
        None => Tensor::new(&[], &[1f32])?,
    };
    refuse_if!(g.dtype(weights).size() != 1, "its float input meets {} weights", g.dtype(weights));
    // The first converters declared these signed bytes as unsigned.
    let whole = Quantization::PerTensor { scale: 1.0, zero_point: 0 };
    let weights = g.relabel(weights, DataType::I8, Some(whole))?;

    let axes = match grouping {
        Grouping::Images => vec![1, 2, 3],
        Grouping::Rows => vec![-1],
        Grouping::Columns => vec![-2],
    };
    let (steps, mut step) =
        if asymmetric { by_bounds(g, x, axes)? } else { by_magnitude(g, x, axes)? };
    if let Grouping::Columns = grouping {
        step = emit!(g, Op::Unsqueeze, emit!(g, Op::Squeeze, step, [-2])?, [-1])?;
    }
    let inputs = [&[Some(steps), Some(weights), None], rest.get(1..).unwrap_or_default()].concat();
    let sums = g.op(node, &inputs)?;
    let y = emit!(g, Mul, sums, emit!(g, Mul, step, g.constant(scales))?)?;
    rest.first().copied().flatten().map_or(Ok(y), |bias| emit!(g, Add, y, bias))
}

/// `x` in whole steps of a 127th of its largest magnitude, and that step.
fn by_magnitude(g: &mut GraphBuilder, x: ValueId, axes: Vec<i64>) -> Result<(ValueId, ValueId)> {
    let range = emit!(g, keeping(Reduce::Max), emit!(g, Abs, x)?, axes)?;
    let range = emit!(g, Op::Select, emit!(g, Equal, range, 0.0)?, 127.0, range)?;
    let steps = emit!(g, Mul, x, emit!(g, Div, 127.0, range)?)?;
    Ok((round_away(g, steps)?, emit!(g, Div, range, 127.0)?))
}

/// `x` in whole steps of a 255th of the span of its values and zero, and that step.
fn by_bounds(g: &mut GraphBuilder, x: ValueId, axes: Vec<i64>) -> Result<(ValueId, ValueId)> {
    let low = emit!(g, Min, emit!(g, keeping(Reduce::Min), x, axes.clone())?, 0.0)?;
    let high = emit!(g, Max, emit!(g, keeping(Reduce::Max), x, axes)?, 0.0)?;
    let (low, high) = (g.cast(low, DataType::F64)?, g.cast(high, DataType::F64)?);
    let step = emit!(g, Div, emit!(g, Sub, high, low)?, 255.0)?;
    let step = emit!(g, Op::Select, emit!(g, Equal, step, 0.0)?, 1.0, step)?;
    let zero = emit!(g, Sub, -128.0, emit!(g, Div, low, step)?)?;
    let zero = round_away(g, zero)?;
    let (zero, step) = (g.cast(zero, g.dtype(x))?, g.cast(step, g.dtype(x))?);

    let stored = emit!(g, Add, emit!(g, Mul, x, emit!(g, Div, 1.0, step)?)?, zero)?;
    let stored = emit!(g, Clamp { min: -128.0, max: 127.0 }, round_away(g, stored)?)?;
    Ok((emit!(g, Sub, stored, zero)?, step))
}

/// Rounds to nearest, with ties away from zero.
fn round_away(g: &mut GraphBuilder, x: ValueId) -> Result<ValueId> {
    let magnitude = emit!(g, Floor, emit!(g, Add, emit!(g, Abs, x)?, 0.5)?)?;
    // This is the sign wherever the magnitude is not zero, and vectorises better.
    let sign = emit!(g, Clamp { min: -1.0, max: 1.0 }, emit!(g, Add, x, x)?)?;
    emit!(g, Mul, magnitude, sign)
}
