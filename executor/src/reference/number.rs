//! The two domains that kernels compute in: `f64` for real values, `i128` for integers and booleans.

use burst_model::op::Binary;
use burst_model::{DataType, Tensor};

use super::{Argument, Job, Result};

pub trait Number: Copy + PartialOrd + From<i32> {
    fn read(input: Argument) -> Result<Vec<Self>>;

    fn store(job: &Job, output: usize, numbers: impl IntoIterator<Item = Self>) -> Result<Tensor>;

    /// The lowest and highest values of a type.
    fn limits(dtype: DataType) -> [Self; 2];

    /// Combines two elements of a tensor of this type.
    fn combine(function: Binary, dtype: DataType, a: Self, b: Self) -> Self;
}

/// Calls a generic kernel in the domain of the job's first input.
macro_rules! by_kind {
    ($($path:ident)::+, $job:expr $(, $argument:expr)*) => {
        match $job.input(0).kind() {
            burst_model::infer::Kind::Float | burst_model::infer::Kind::Quantized => {
                $($path)::+::<f64>($job $(, $argument)*)
            }
            _ => $($path)::+::<i128>($job $(, $argument)*),
        }
    };
}

pub(super) use by_kind;

impl Number for f64 {
    fn read(input: Argument) -> Result<Vec<Self>> {
        input.reals()
    }

    fn store(job: &Job, output: usize, numbers: impl IntoIterator<Item = Self>) -> Result<Tensor> {
        job.store_reals(output, numbers)
    }

    fn limits(_: DataType) -> [Self; 2] {
        [Self::NEG_INFINITY, Self::INFINITY]
    }

    fn combine(function: Binary, dtype: DataType, a: Self, b: Self) -> Self {
        match function {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => a / b,
            // The floor is of the quotient as the type holds it: 1 / 0.1 is 10 in `f32`.
            Binary::FloorDiv if dtype == DataType::F64 => (a / b).floor(),
            Binary::FloorDiv => Self::from((a / b) as f32).floor(),
            Binary::Rem => a % b,
            Binary::FloorMod if a % b == 0.0 => 0f64.copysign(b),
            Binary::FloorMod if (a < 0.0) != (b < 0.0) => a % b + b,
            Binary::FloorMod => a % b,
            Binary::Pow => a.powf(b),
            Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => Self::NAN,
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            Binary::SquaredDifference => (a - b) * (a - b),
            Binary::Prelu if a < 0.0 => a * b,
            Binary::Prelu => a,
            Binary::Atan2 => a.atan2(b),
            Binary::And | Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight => {
                unreachable!("inference refuses {function:?} on real values")
            }
        }
    }
}

impl Number for i128 {
    fn read(input: Argument) -> Result<Vec<Self>> {
        input.integers()
    }

    fn store(job: &Job, output: usize, numbers: impl IntoIterator<Item = Self>) -> Result<Tensor> {
        job.store_integers(output, numbers)
    }

    fn limits(dtype: DataType) -> [Self; 2] {
        dtype.integer_range().map_or([Self::MIN, Self::MAX], |range| [*range.start(), *range.end()])
    }

    fn combine(function: Binary, dtype: DataType, a: Self, b: Self) -> Self {
        let remainder = || a.checked_rem(b).unwrap_or(0);
        let rounded_up = || remainder() != 0 && (a < 0) != (b < 0);
        let shift = || if (0..8 * dtype.size() as Self).contains(&b) { b as u32 } else { 64 };
        match function {
            Binary::Add => a.wrapping_add(b),
            Binary::Sub => a.wrapping_sub(b),
            Binary::Mul => a.wrapping_mul(b),
            Binary::Div => a.checked_div(b).unwrap_or(0),
            Binary::FloorDiv => a.checked_div(b).unwrap_or(0) - Self::from(rounded_up()),
            Binary::Rem => remainder(),
            Binary::FloorMod => remainder() + if rounded_up() { b } else { 0 },
            Binary::Pow => power(a, b),
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            Binary::SquaredDifference => a.wrapping_sub(b).wrapping_pow(2),
            Binary::Prelu if a < 0 => a.wrapping_mul(b),
            Binary::Prelu => a,
            Binary::And => a & b,
            Binary::Or => a | b,
            Binary::Xor => a ^ b,
            Binary::ShiftLeft => a << shift(),
            Binary::ShiftRight => a >> shift(),
            Binary::Atan2 => unreachable!("inference refuses Atan2 on integers"),
        }
    }
}

/// Wraps on overflow. A negative exponent gives the true power, truncated.
fn power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let exponent = exponent.unsigned_abs();
    let (high, low) = ((exponent >> 32) as u32, exponent as u32);
    base.wrapping_pow(high)
        .wrapping_pow(1 << 16)
        .wrapping_pow(1 << 16)
        .wrapping_mul(base.wrapping_pow(low))
}
