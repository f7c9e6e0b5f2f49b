//! The quantised arithmetic that vector kernels match bit for bit.
//!
//! Each rule finds a number of output steps in `f32`, without fused multiply-adds. That is rounded
//! to nearest, ties to even, then moved by the output's zero point and saturated. Below, `a` and `b`
//! are stored values less their zero points, `sa`, `sb` and `so` are scales, and sums are exact.
//!
//! | Operation | Steps |
//! |---|---|
//! | convolutions, matrix products | `sum * (sa * sb / so)` |
//! | add, subtract | `a * (sa / so) ± b * (sb / so)` |
//! | multiply | `(a * b) * (sa * sb / so)` |
//! | average pool, mean | `sum * (sa / so / count)` |
//! | sum pool, sum | `sum * (sa / so)` |
//! | 8-bit softmax | `weight * (1 / (sum of weights * so))`, see [`softmax_weight`] |
//! | anything else | `real / so` |

use burst_model::{Quantization, TensorSpec};

use super::layout::count;

/// The longest axis on which an 8-bit softmax uses [`softmax_weight`]. Up to here, the weights'
/// rounding costs under a quarter of a step and their sum fits `u32`.
pub const SOFTMAX_MAX_LEN: usize = 2048;

/// The weight of an element that is `distance` steps below the largest. `beta` is positive.
pub fn softmax_weight(distance: u8, scale: f32, beta: f32) -> u32 {
    let exponent = -f64::from(beta) * f64::from(scale) * f64::from(distance);
    (exponent.exp() * f64::from(1 << 20)).round() as u32
}

/// One scale and zero point.
#[derive(Clone, Copy, Debug)]
pub(super) struct Affine {
    pub scale: f32,
    pub zero_point: i32,
}

impl Affine {
    /// The pair of one channel of a tensor; the identity if it is not quantised.
    pub fn of(spec: &TensorSpec, channel: usize) -> Self {
        let identity = Self { scale: 1.0, zero_point: 0 };
        spec.quantization.as_ref().map_or(identity, |quantization| Self::at(quantization, channel))
    }

    fn at(quantization: &Quantization, channel: usize) -> Self {
        match *quantization {
            Quantization::PerTensor { scale, zero_point } => Self { scale, zero_point },
            Quantization::PerChannel { ref scales, ref zero_points, .. } => {
                Self { scale: scales[channel], zero_point: zero_points[channel] }
            }
        }
    }

    pub fn real(self, stored: f64) -> f64 {
        f64::from((stored - f64::from(self.zero_point)) as f32 * self.scale)
    }

    pub fn quantize(self, real: f64) -> f64 {
        self.settle(real as f32 / self.scale)
    }

    /// The number to store for this many steps; storing saturates it. NaN counts as zero.
    pub fn settle(self, steps: f32) -> f64 {
        let steps = if steps.is_nan() { 0.0 } else { steps.round_ties_even() };
        f64::from(steps) + f64::from(self.zero_point)
    }

    /// The number to store for the mean of `count` values of `input`, given their centred sum.
    pub fn mean(self, input: Self, sum: f64, count: usize) -> f64 {
        self.settle(sum as f32 * (input.scale / self.scale / count as f32))
    }
}

/// The pair of each element in turn.
pub(super) fn each_element(
    quantization: &Quantization,
    dims: &[usize],
) -> impl Iterator<Item = Affine> {
    let (channels, run) = match *quantization {
        Quantization::PerTensor { .. } => (1, usize::MAX),
        Quantization::PerChannel { axis, .. } => (dims[axis], count(&dims[axis + 1..])),
    };
    (0..channels)
        .cycle()
        .flat_map(move |channel| std::iter::repeat_n(Affine::at(quantization, channel), run.max(1)))
}
