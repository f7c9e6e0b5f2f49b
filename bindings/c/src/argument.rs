//! Checks what C passes.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::{Fault, Outcome};

/// Unwraps a pointer parameter, or fails with its name.
macro_rules! given {
    ($parameter:ident) => {
        match $parameter {
            Some(value) => value,
            None => return Err($crate::error::Fault::Null(stringify!($parameter))),
        }
    };
}
pub(crate) use given;

/// A C enumeration. C may pass any integer as one, so parameters are `u32` and are looked up.
pub trait Enumeration {
    type Meaning;

    fn meaning_of(code: u32) -> Option<Self::Meaning>;
}

macro_rules! enumerations {
    ($($name:ty: $meaning:ty { $($variant:ident => $value:expr,)* })*) => {$(
        impl $crate::argument::Enumeration for $name {
            type Meaning = $meaning;

            fn meaning_of(code: u32) -> Option<$meaning> {
                $(if code == Self::$variant as u32 {
                    return Some($value);
                })*
                None
            }
        }
    )*};
}
pub(crate) use enumerations;

pub fn known<E: Enumeration>(code: u32, kind: &'static str) -> Outcome<E::Meaning> {
    E::meaning_of(code).ok_or(Fault::Unknown { kind, code })
}

/// The bytes of a string, which must be null or terminated.
pub unsafe fn bytes<'a>(string: *const c_char, name: &'static str) -> Outcome<&'a [u8]> {
    // SAFETY: it is not null, so the caller promises a terminator.
    let bytes = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_bytes());
    bytes.ok_or(Fault::Null(name))
}

pub unsafe fn path<'a>(string: *const c_char, name: &'static str) -> Outcome<&'a Path> {
    // SAFETY: the caller's promise is the one that `bytes` needs.
    Ok(OsStr::from_bytes(unsafe { bytes(string, name) }?).as_ref())
}

pub unsafe fn text<'a>(string: *const c_char, name: &'static str) -> Outcome<&'a str> {
    // SAFETY: the caller's promise is the one that `bytes` needs.
    str::from_utf8(unsafe { bytes(string, name) }?)
        .map_err(|_| Fault::Invalid(format!("{name} is not UTF-8")))
}

/// An array, which must be null or have `len` elements.
pub unsafe fn array<'a, T>(start: *const T, len: usize, name: &'static str) -> Outcome<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => Err(Fault::Null(name)),
        _ if std::alloc::Layout::array::<T>(len).is_err() => {
            Err(Fault::Invalid(format!("{name} cannot have {len} elements")))
        }
        // SAFETY: it is not null, so the caller promises that many elements.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}
