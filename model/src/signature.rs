//! What a caller must know about a model: its named inputs and outputs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DataType, Element, RunError, Shape};

/// How stored integers stand for real numbers: `real = scale * (stored - zero_point)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Quantization {
    /// One pair for the whole tensor.
    PerTensor { scale: f32, zero_point: i32 },
    /// One pair for each index along `axis`.
    PerChannel { scales: Vec<f32>, zero_points: Vec<i32>, axis: usize },
}

/// The declaration of one tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorSpec {
    /// The name that the model's author gave it. Any text, possibly empty.
    pub name: String,
    /// The element type.
    pub dtype: DataType,
    /// What is known about the shape.
    pub shape: Shape,
    /// Present on quantised tensors.
    pub quantization: Option<Quantization>,
}

impl TensorSpec {
    /// Declares an unquantised tensor.
    pub fn new(name: impl Into<String>, dtype: DataType, shape: impl Into<Shape>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), quantization: None }
    }

    /// Declares an unquantised tensor of `T`.
    pub fn of<T: Element>(name: impl Into<String>, shape: impl Into<Shape>) -> Self {
        Self::new(name, T::DTYPE, shape)
    }

    /// The size in bytes, if the shape is fully known and does not overflow.
    pub fn byte_len(&self) -> Option<usize> {
        self.shape.dims()?.iter().try_fold(self.dtype.size(), |len, dim| len.checked_mul((*dim)?))
    }

    /// Checks that a tensor of this type and shape may stand here; the error names both.
    #[inline]
    pub fn check(&self, dtype: DataType, dims: &[usize]) -> Result<(), RunError> {
        if dtype == self.dtype && self.shape.accepts(dims) {
            return Ok(());
        }
        let Self { name, dtype: wanted, shape, .. } = self;
        let given = Shape::fixed(dims);
        Err(RunError::InvalidArgument(format!(
            "tensor {name:?} must be {wanted}{shape}, not {dtype}{given}"
        )))
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}{}", self.name, self.dtype, self.shape)
    }
}

/// A model's inputs and outputs, in call order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    /// What each call takes.
    pub inputs: Vec<TensorSpec>,
    /// What each call gives.
    pub outputs: Vec<TensorSpec>,
    /// Whether a call leaves state behind for the next one.
    pub stateful: bool,
    /// What the model's author calls the dimensions. It constrains nothing.
    pub dim_names: DimNames,
}

/// For each input and output, a name for each axis. Any may be missing or empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct DimNames {
    pub inputs: Vec<Vec<String>>,
    pub outputs: Vec<Vec<String>>,
}

impl Signature {
    /// Whether every output's shape is known before a call.
    pub fn fixes_output_shapes(&self) -> bool {
        self.outputs.iter().all(|output| output.byte_len().is_some())
    }

    /// Checks that a call brings as many inputs as the model takes.
    pub fn check_input_count(&self, given: usize) -> Result<(), RunError> {
        match self.inputs.len() {
            wanted if wanted == given => Ok(()),
            wanted => Err(RunError::InvalidArgument(format!(
                "the model takes {wanted} input(s), but {given} were given"
            ))),
        }
    }
}
