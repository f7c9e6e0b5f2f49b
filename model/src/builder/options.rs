//! What layers take beside tensors. Pairs are height first.

use crate::Quantization;
use crate::op::{Padding, Unary, Window};

/// The name of a new tensor, with its quantisation if it has one. Plain text converts to it.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Name {
    pub text: String,
    pub quantization: Option<Quantization>,
}

impl Name {
    /// A tensor whose real values are `scale * (stored - zero_point)`.
    pub fn quantized(text: impl Into<String>, scale: f32, zero_point: i32) -> Self {
        Self {
            text: text.into(),
            quantization: Some(Quantization::PerTensor { scale, zero_point }),
        }
    }

    /// Symmetric weights with a scale for each position along an axis.
    pub fn per_channel(text: impl Into<String>, scales: &[f32], axis: usize) -> Self {
        let (scales, zero_points) = (scales.to_vec(), vec![0; scales.len()]);
        Self {
            text: text.into(),
            quantization: Some(Quantization::PerChannel { scales, zero_points, axis }),
        }
    }
}

impl<T: Into<String>> From<T> for Name {
    fn from(text: T) -> Self {
        Self { text: text.into(), quantization: None }
    }
}

/// The second operand of an arithmetic layer. Names and numbers convert to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term<'a> {
    /// A tensor, by name.
    Tensor(&'a str),
    /// A number in the first operand's type. Layers share equal ones.
    Number(f64),
}

impl<'a> From<&'a str> for Term<'a> {
    fn from(name: &'a str) -> Self {
        Self::Tensor(name)
    }
}

impl From<f64> for Term<'_> {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

/// A clamp on a layer's result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    /// No clamp.
    #[default]
    None,
    /// To `[0, inf)`.
    Relu,
    /// To `[-1, 1]`.
    Relu1,
    /// To `[0, 6]`.
    Relu6,
}

impl Activation {
    pub(super) fn function(self) -> Option<Unary> {
        match self {
            Self::None => None,
            Self::Relu => Some(Unary::RELU),
            Self::Relu1 => Some(Unary::RELU1),
            Self::Relu6 => Some(Unary::RELU6),
        }
    }
}

/// What follows a product. The default is a bias of zeros and no activation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Dense<'a> {
    /// With a quantised input, `i32` in units of the input's scale times the weights'.
    pub bias: Option<&'a str>,
    pub activation: Activation,
}

/// How a convolution slides. The default has steps of one, no padding and a bias of zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Conv2d<'a> {
    /// As [`Dense::bias`].
    pub bias: Option<&'a str>,
    pub strides: [usize; 2],
    pub dilations: [usize; 2],
    pub padding: Padding,
    pub activation: Activation,
}

impl Default for Conv2d<'_> {
    fn default() -> Self {
        let (padding, activation) = (Padding::Valid, Activation::None);
        Self { bias: None, strides: [1, 1], dilations: [1, 1], padding, activation }
    }
}

impl<'a> Conv2d<'a> {
    pub(super) fn split(self) -> (Window, Dense<'a>) {
        let Self { bias, strides, dilations, padding, activation } = self;
        (
            Window { strides: strides.into(), dilations: dilations.into(), padding },
            Dense { bias, activation },
        )
    }
}

/// How a pool slides.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Pool2d {
    pub size: [usize; 2],
    pub strides: [usize; 2],
    /// Padding is never counted, and must be smaller than the window.
    pub padding: Padding,
    pub activation: Activation,
}

impl Pool2d {
    /// Windows of this size that tile the image.
    pub fn tiles(size: [usize; 2]) -> Self {
        Self { size, strides: size, padding: Padding::Valid, activation: Activation::None }
    }
}

/// Python's `x[begin:end:stride]` on each leading axis. Bit `d` of a mask is about axis `d`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct StridedSlice<'a> {
    pub begin: &'a [i64],
    pub end: &'a [i64],
    pub strides: &'a [i64],
    /// Ignores `begin`, as if it were left out in Python.
    pub begin_mask: u32,
    /// Ignores `end`, likewise.
    pub end_mask: u32,
    /// Drops the axis, of which the slice must take one position.
    pub shrink_mask: u32,
}
