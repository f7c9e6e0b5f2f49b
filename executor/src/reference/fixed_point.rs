//! The fixed-point arithmetic that integer LSTMs are defined by.
//!
//! Their 16-bit cell state shows every rounding, so these follow gemmlowp's scheme step by step
//! rather than rounding the true function. `Qk` is a 16-bit number with `k` integer bits.

/// The nearest that `Q0` comes to 1.
pub const ONE: i64 = i16::MAX as i64;

pub fn saturate(x: i64) -> i64 {
    x.clamp(i16::MIN.into(), i16::MAX.into())
}

/// Divides by `2^bits`, rounding half away from zero.
pub fn shift_down(x: i64, bits: u32) -> i64 {
    x.signum() * ((x.abs() + (1 << bits >> 1)) >> bits)
}

/// A non-negative factor as a 31-bit mantissa and an exponent.
#[derive(Clone, Copy, Debug)]
pub struct Multiplier {
    mantissa: i64,
    exponent: i32,
}

impl Multiplier {
    pub fn new(factor: f64) -> Self {
        let (fraction, exponent) = libm::frexp(if factor.is_finite() { factor } else { 0.0 });
        match ((fraction * f64::from(1u32 << 31)).round() as i64, exponent.min(30)) {
            (_, ..-31) => Self { mantissa: 0, exponent: 0 },
            (0x8000_0000, exponent) => Self { mantissa: 1 << 30, exponent: exponent + 1 },
            (mantissa, exponent) => Self { mantissa, exponent },
        }
    }

    /// `1 / sqrt(x)` for a positive `x`. The mantissa is left three bits short of full, as the scheme
    /// has it, which moves the first rounding.
    pub fn inverse_sqrt(x: i64) -> Self {
        let shift = ((x.ilog2() as i32 + 1) / 2 - 3).max(0);
        Self { mantissa: (2f64.powi(31 + shift) / (x as f64).sqrt()) as i64, exponent: -shift }
    }

    /// Rounds twice: after the mantissa, and after the exponent.
    pub fn apply(self, x: i64) -> i64 {
        let scaled =
            x.saturating_mul(1 << self.exponent.max(0)).clamp(i32::MIN.into(), i32::MAX.into());
        shift_down((scaled * self.mantissa + (1 << 30)) >> 31, self.exponent.min(0).unsigned_abs())
    }
}

fn constant(value: f64, integer_bits: u32) -> i64 {
    (value * f64::from(1 << (15 - integer_bits))).round() as i64
}

/// `Qj` times `Qk` gives `Q(j + k)`.
fn multiply(a: i64, b: i64) -> i64 {
    saturate((a * b + (1 << 14)) >> 15)
}

/// `e^x` as `Q0`, for a `Q(integer_bits)` that is not positive.
fn exp(x: i64, integer_bits: u32) -> i64 {
    let quarter = constant(0.25, integer_bits);
    if x == 0 || x < -128 * quarter {
        return if x == 0 { ONE } else { 0 };
    }
    // A Taylor series around -1/8 covers [-1/4, 0); each whole quarter left is a constant factor.
    let part = (x & (quarter - 1)) - quarter;
    let t = (part << integer_bits) + constant(0.125, 0);
    let t2 = multiply(t, t);
    let (t3, t4) = (multiply(t2, t), multiply(t2, t2));
    let tail = shift_down(multiply(shift_down(t4, 2) + t3, constant(1.0 / 3.0, 0)) + t2, 1);
    let center = constant((-0.125f64).exp(), 0);
    let quarters = (part - x) / quarter;
    (0..7)
        .filter(|bit| quarters >> bit & 1 == 1)
        .fold(saturate(center + multiply(center, t + tail)), |result, bit| {
            multiply(result, constant((-f64::from(1 << bit) / 4.0).exp(), 0))
        })
}

/// `2 / (1 + x)` as `Q2`, for a `Q0` in `[0, 1]`, by three Newton steps.
fn two_over_one_plus(x: i64) -> i64 {
    let half = shift_down(x + ONE, 1);
    let guess = constant(48.0 / 17.0, 2) + multiply(half, constant(-32.0 / 17.0, 2));
    (0..3).fold(guess, |y, _| y + saturate(multiply(y, constant(1.0, 2) - multiply(half, y)) << 2))
}

/// From `Q3` to `Q0`.
pub fn sigmoid(x: i64) -> i64 {
    let positive = saturate(two_over_one_plus(exp(-x.abs(), 3)) << 1);
    match x.signum() {
        0 => constant(0.5, 0),
        1 => positive,
        _ => ONE - positive,
    }
}

/// From `Q(integer_bits)` to `Q0`.
pub fn tanh(x: i64, integer_bits: u32) -> i64 {
    let magnitude = two_over_one_plus(exp(-x.abs(), integer_bits + 1)) - constant(1.0, 2);
    x.signum() * saturate(magnitude << 2)
}
