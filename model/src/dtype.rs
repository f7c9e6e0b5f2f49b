//! Element types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::element_count;

/// How one element of a tensor is stored. Quantisation is described separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum DataType {
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    /// One byte; anything but zero is true. Accessed as `u8`.
    Bool,
}

impl DataType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Bytes in a tensor of this type, or `None` on overflow.
    #[inline]
    pub fn byte_len(self, dims: &[usize]) -> Option<usize> {
        element_count(dims)?.checked_mul(self.size())
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    /// Whether elements of this type are read and written as `T`.
    #[inline]
    pub fn is_stored_as<T: Element>(self) -> bool {
        self == T::DTYPE || (self == Self::Bool && T::DTYPE == Self::U8)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::Pod + fmt::Debug + PartialOrd + Send + Sync {
    /// The matching element type.
    const DTYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust {
            const DTYPE: DataType = DataType::$dtype;
        })*
    };
}

elements!(half::f16 => F16, f32 => F32, f64 => F64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64);
