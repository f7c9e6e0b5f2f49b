//! A tensor's elements as a JSON array, exactly: each value comes back as it was.
//!
//! JSON has no infinities or NaN. They travel as the strings that protobuf's JSON mapping uses,
//! which numpy, and so `tritonclient`, turns back into numbers.

use std::str::FromStr;

use burst_client::{DataType, Tensor, f16};
use bytemuck::Pod;
use serde::{Serialize, Serializer};

/// Calls a function that is generic over a [`Scalar`].
macro_rules! for_type {
    ($dtype:expr, $function:ident::<_ $(, $other:ty)?> $arguments:tt) => {
        match $dtype {
            DataType::F16 => $function::<f16 $(, $other)?> $arguments,
            DataType::F32 => $function::<f32 $(, $other)?> $arguments,
            DataType::F64 => $function::<f64 $(, $other)?> $arguments,
            DataType::I8 => $function::<i8 $(, $other)?> $arguments,
            DataType::I16 => $function::<i16 $(, $other)?> $arguments,
            DataType::I32 => $function::<i32 $(, $other)?> $arguments,
            DataType::I64 => $function::<i64 $(, $other)?> $arguments,
            DataType::U8 => $function::<u8 $(, $other)?> $arguments,
            DataType::U16 => $function::<u16 $(, $other)?> $arguments,
            DataType::U32 => $function::<u32 $(, $other)?> $arguments,
            DataType::U64 => $function::<u64 $(, $other)?> $arguments,
            DataType::Bool => $function::<[u8; 1] $(, $other)?> $arguments,
        }
    };
}

/// Fills a tensor from a flat or nested array that is known to be well-formed JSON.
pub fn parse(array: &str, tensor: &mut Tensor) -> Result<(), String> {
    fn fill<T: Scalar>(array: &str, tensor: &mut Tensor) -> Result<(), String> {
        let dtype = super::datatype(tensor.dtype());
        let (elements, mut words) =
            (bytemuck::cast_slice_mut::<_, T>(tensor.bytes_mut()), words(array));
        let count = elements.len();
        for (index, element) in elements.iter_mut().enumerate() {
            let word =
                words.next().ok_or_else(|| format!("it has {index} elements, not {count}"))?;
            *element =
                T::parse(word).ok_or_else(|| format!("element {index} is not {dtype}: {word}"))?;
        }
        words.next().map_or(Ok(()), |_| Err(format!("it has more than {count} elements")))
    }
    for_type!(tensor.dtype(), fill::<_>(array, tensor))
}

/// What lies between brackets, commas and white space. Any part of an object or of another string
/// keeps a brace or a quote, and so is no scalar.
fn words(array: &str) -> impl Iterator<Item = &str> {
    let is_gap = |byte: &u8| matches!(byte, b',' | b'[' | b']' | ..=b' ');
    let (bytes, mut end) = (array.as_bytes(), 0);
    std::iter::from_fn(move || {
        let start = end + bytes[end..].iter().position(|byte| !is_gap(byte))?;
        end = bytes[start..].iter().position(is_gap).map_or(bytes.len(), |len| start + len);
        array.get(start..end)
    })
}

/// Serialises as a flat array.
pub struct Elements<'a>(pub &'a Tensor);

impl Serialize for Elements<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fn print<T: Scalar, S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
            let elements = bytemuck::cast_slice::<_, T>(bytes);
            serializer.collect_seq(elements.iter().map(|element| element.shown()))
        }
        for_type!(self.0.dtype(), print::<_, S>(self.0.bytes(), serializer))
    }
}

trait Scalar: Pod {
    fn parse(word: &str) -> Option<Self>;
    fn shown(self) -> impl Serialize;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Scalar for $integer {
            fn parse(word: &str) -> Option<Self> {
                word.parse().ok()
            }

            fn shown(self) -> impl Serialize {
                self
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

#[derive(Serialize)]
#[serde(untagged)]
enum Float<T> {
    Number(T),
    Name(&'static str),
}

macro_rules! floats {
    ($($float:ty as $printed:ty),*) => {$(
        impl Scalar for $float {
            #[inline]
            fn parse(word: &str) -> Option<Self> {
                match word {
                    "\"NaN\"" => Some(Self::NAN),
                    "\"Infinity\"" => Some(Self::INFINITY),
                    "\"-Infinity\"" => Some(Self::NEG_INFINITY),
                    _ => Self::from_str(word).ok().filter(|number| number.is_finite()),
                }
            }

            fn shown(self) -> impl Serialize {
                match self {
                    _ if self.is_finite() => Float::Number(<$printed>::from(self)),
                    _ if self.is_nan() => Float::Name("NaN"),
                    _ if self.is_sign_positive() => Float::Name("Infinity"),
                    _ => Float::Name("-Infinity"),
                }
            }
        }
    )*};
}

floats!(f16 as f32, f32 as f32, f64 as f64);

/// A boolean's byte.
impl Scalar for [u8; 1] {
    fn parse(word: &str) -> Option<Self> {
        word.parse::<bool>().ok().map(|truth| [truth.into()])
    }

    fn shown(self) -> impl Serialize {
        self != [0]
    }
}
