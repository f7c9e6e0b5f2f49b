//! What is wrong with a graph.

use std::fmt;

use crate::{RunError, Source, TensorError};

/// Why a graph, or one of its nodes on given inputs, is invalid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphError {
    /// The operation at fault, if it is one.
    pub operation: Option<Source>,
    /// The cause.
    pub message: String,
}

impl GraphError {
    /// An error that names no operation yet.
    pub fn new(message: impl Into<String>) -> Self {
        Self { operation: None, message: message.into() }
    }

    /// Blames an operation, unless one is blamed already.
    #[must_use]
    pub fn at(mut self, source: &Source) -> Self {
        self.operation.get_or_insert_with(|| source.clone());
        self
    }
}

impl fmt::Display for GraphError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.operation {
            Some(source) => write!(f, "{source}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for GraphError {}

impl From<TensorError> for GraphError {
    fn from(error: TensorError) -> Self {
        Self::new(error.to_string())
    }
}

impl From<GraphError> for RunError {
    fn from(error: GraphError) -> Self {
        Self::InvalidArgument(error.to_string())
    }
}

pub(crate) type Result<T> = std::result::Result<T, GraphError>;

/// Formats a [`GraphError`].
macro_rules! invalid {
    ($($message:tt)+) => { $crate::GraphError::new(format!($($message)+)) };
}

/// Returns a [`GraphError`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::invalid!($($message)+)),
        }
    };
}

pub(crate) use {ensure, invalid};
