//! A tensor's elements as a JSON array, exactly: each value comes back as it was.
//!
//! JSON has no infinities or NaN. They travel as the strings that protobuf's JSON mapping uses,
//! which numpy, and so `tritonclient`, turns back into numbers.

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

/// Fills a tensor from a flat or nested array, of which only the balance of brackets is known.
pub fn parse(array: &str, tensor: &mut Tensor) -> Result<(), String> {
    fn fill<T: Scalar>(array: &str, tensor: &mut Tensor) -> Result<(), String> {
        let dtype = super::datatype(tensor.dtype());
        let elements = bytemuck::cast_slice_mut::<_, T>(tensor.bytes_mut());
        let (count, mut index, mut rest, mut last) = (elements.len(), 0, array.as_bytes(), b',');
        while let Some(&byte) = rest.first() {
            let mut len = 1;
            // `last` is the last bracket or comma; a scalar counts as a closed array.
            last = match (byte, last) {
                (b' ' | b'\t' | b'\n' | b'\r', _) => last,
                (b',', b']') | (b'[', b'[' | b',') | (b']', b'[' | b']') => byte,
                (b',' | b'[' | b']', _) | (_, b']') => {
                    return Err(format!("its array is malformed after {index} elements"));
                }
                _ => {
                    let too_many = || format!("it has more than {count} elements");
                    let wrong = || {
                        let word = String::from_utf8_lossy(word(rest));
                        format!("element {index} is not {dtype}: {word}")
                    };
                    let element = elements.get_mut(index).ok_or_else(too_many)?;
                    let is_whole = |(_, len): &(T, usize)| rest.get(*len).is_none_or(is_gap);
                    (*element, len) = T::parse(rest).filter(is_whole).ok_or_else(wrong)?;
                    index += 1;
                    b']'
                }
            };
            rest = &rest[len..];
        }
        if index < count { Err(format!("it has {index} elements, not {count}")) } else { Ok(()) }
    }
    for_type!(tensor.dtype(), fill::<_>(array, tensor))
}

fn is_gap(byte: &u8) -> bool {
    matches!(byte, b',' | b'[' | b']' | ..=b' ')
}

fn word(text: &[u8]) -> &[u8] {
    &text[..text.iter().position(is_gap).unwrap_or(text.len())]
}

/// The value of whichever name the text starts with, and that name's length.
fn named<T: Copy>(text: &[u8], names: &[(&str, T)]) -> Option<(T, usize)> {
    let found = names.iter().find(|(name, _)| text.starts_with(name.as_bytes()));
    found.map(|&(name, value)| (value, name.len()))
}

/// The whole number that the text starts with, and its length.
#[inline]
fn integer(text: &[u8]) -> Option<(i128, usize)> {
    let sign = usize::from(text.first() == Some(&b'-'));
    let (mut size, mut len) = (0u64, sign);
    while let Some(digit) = text.get(len).filter(|byte| byte.is_ascii_digit()) {
        (size, len) = (size.checked_mul(10)?.checked_add((digit - b'0').into())?, len + 1);
    }
    (len > sign).then_some((if sign == 0 { size.into() } else { -i128::from(size) }, len))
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
    /// The value that the text starts with, and its length.
    fn parse(text: &[u8]) -> Option<(Self, usize)>;
    fn shown(self) -> impl Serialize;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Scalar for $integer {
            #[inline]
            fn parse(text: &[u8]) -> Option<(Self, usize)> {
                integer(text).and_then(|(number, len)| Some((number.try_into().ok()?, len)))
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

/// Python's JSON writers leave the quotes out.
const NOT_FINITE: [(&str, f32); 6] = [
    ("\"NaN\"", f32::NAN),
    ("\"Infinity\"", f32::INFINITY),
    ("\"-Infinity\"", f32::NEG_INFINITY),
    ("NaN", f32::NAN),
    ("Infinity", f32::INFINITY),
    ("-Infinity", f32::NEG_INFINITY),
];

macro_rules! floats {
    ($($float:ty as $printed:ty: $narrow:path),*) => {$(
        impl Scalar for $float {
            #[inline]
            fn parse(text: &[u8]) -> Option<(Self, usize)> {
                let number = fast_float2::parse_partial::<$printed, _>(text).ok();
                let number = number.map(|(number, len)| ($narrow(number), len));
                number.filter(|(number, _)| number.is_finite()).or_else(|| {
                    let (number, len) = named(text, &NOT_FINITE)?;
                    Some(($narrow(<$printed>::from(number)), len))
                })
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

floats!(f16 as f32: f16::from_f32, f32 as f32: f32::from, f64 as f64: f64::from);

/// A boolean's byte.
impl Scalar for [u8; 1] {
    fn parse(text: &[u8]) -> Option<(Self, usize)> {
        named(text, &[("false", [0]), ("true", [1])])
    }

    fn shown(self) -> impl Serialize {
        self != [0]
    }
}
