//! What happens to a sum of products before it is stored.

use crate::simd::{MAX_VECTOR, Simd};

/// A function that float kernels apply to each result.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Activation {
    /// Leaves it alone.
    #[default]
    None,
    /// Keeps it between two bounds.
    Clamp(f32, f32),
    /// Multiplies negative results by their channel's slope.
    Leak(Vec<f32>),
}

/// How a rounded `i32` becomes a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteRange {
    /// Added first.
    pub zero_point: u8,
    /// The least result.
    pub low: u8,
    /// The greatest result.
    pub high: u8,
}

impl ByteRange {
    /// Whether saturating is all there is to do, as after most quantised ReLUs.
    #[inline(always)]
    pub(crate) fn is_plain(self) -> bool {
        (self.zero_point, self.low, self.high) == (0, 0, u8::MAX)
    }

    /// Makes bytes of `i32`s, which are in their natural order unless `INTERLEAVED`. `PLAIN` promises
    /// [`Self::is_plain`].
    #[inline(always)]
    pub(crate) fn pack<S: Simd, const INTERLEAVED: bool, const PLAIN: bool>(
        self,
        s: S,
        words: [S::V; 4],
    ) -> S::V {
        let zero =
            if PLAIN { None } else { Some(s.splat_i32(i32::from(self.zero_point) * 0x1_0001)) };
        let bytes = if INTERLEAVED { s.pack_interleaved(words, zero) } else { s.pack(words, zero) };
        if PLAIN {
            bytes
        } else {
            s.min_u8(s.splat_u8(self.high), s.max_u8(s.splat_u8(self.low), bytes))
        }
    }

    /// Rounds floats of any size and stores them as the first bytes of a vector.
    #[inline(always)]
    pub(crate) fn quantize<S: Simd>(self, s: S, mut values: [S::V; 4]) -> S::V {
        for value in &mut values {
            *value = s.round_to_i32(s.clamp(*value, -512.0, 512.0));
        }
        self.pack::<S, false, false>(s, values)
    }
}

/// The per-channel numbers around a sum of products. Lists have one entry an output channel.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Epilogue {
    /// Floats in and out.
    Float { bias: Vec<f32>, activation: Activation },
    /// Bytes in, less `input_zero`. The output is the exact `i32` sum or, with a `requantize`, that
    /// sum as an `f32` times its channel's scale, rounded to a byte. Neither may overflow an `i32`.
    Integer { input_zero: u8, bias: Vec<i32>, requantize: Option<(Vec<f32>, ByteRange)> },
}

/// `round(f32(sum) * scale)`: the one rounding rule of every integer product.
#[inline(always)]
pub(crate) fn rescale<S: Simd>(s: S, sum: S::V, scale: S::V) -> S::V {
    s.round_to_i32(s.mul(s.i32_to_f32(sum), scale))
}

/// A vector of zeros that stands in for padding.
pub(crate) static ZEROS: [u8; MAX_VECTOR] = [0; MAX_VECTOR];

impl Epilogue {
    /// Float sums as they are.
    pub fn plain(columns: usize) -> Self {
        Self::Float { bias: vec![0.0; columns], activation: Activation::None }
    }

    /// Repeats the channels, for a layer that computes several pixels as one.
    pub fn repeat(&mut self, times: usize) {
        let factors = match self {
            Self::Float { bias, activation } => {
                *bias = bias.repeat(times);
                if let Activation::Leak(slopes) = activation { Some(slopes) } else { None }
            }
            Self::Integer { bias, requantize, .. } => {
                *bias = bias.repeat(times);
                requantize.as_mut().map(|(scales, _)| scales)
            }
        };
        factors.into_iter().for_each(|factors| *factors = factors.repeat(times));
    }
}
