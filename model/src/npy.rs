//! numpy's `.npy` files.
//!
//! The header is read here, as `npyz` overflows on a huge shape.

use std::io;

use crate::{DataType, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";

/// Each type with numpy's name for it, less the byte order.
const TYPES: [(DataType, &str); 12] = [
    (DataType::F16, "f2"),
    (DataType::F32, "f4"),
    (DataType::F64, "f8"),
    (DataType::I8, "i1"),
    (DataType::I16, "i2"),
    (DataType::I32, "i4"),
    (DataType::I64, "i8"),
    (DataType::U8, "u1"),
    (DataType::U16, "u2"),
    (DataType::U32, "u4"),
    (DataType::U64, "u8"),
    (DataType::Bool, "b1"),
];

struct Header<'a> {
    descr: &'a str,
    fortran_order: bool,
    dims: Vec<usize>,
}

/// Splits a file into its header, a Python dictionary, and its elements.
fn parse(bytes: &[u8]) -> Option<(Header<'_>, &[u8])> {
    let (len, rest) = match bytes.strip_prefix(MAGIC)? {
        [1, _, a, b, rest @ ..] => ([*a, *b, 0, 0], rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => ([*a, *b, *c, *d], rest),
        _ => return None,
    };
    let (text, elements) = rest.split_at_checked(u32::from_le_bytes(len) as usize)?;
    let text = std::str::from_utf8(text).ok()?;
    let field = |key: &str| Some(text.split_once(key)?.1.split_once(':')?.1.trim_start());
    let sizes = field("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
    let header = Header {
        descr: field("descr")?.split(',').next()?.trim_matches(['\'', '"', '}', ' ', '\n']),
        fortran_order: field("fortran_order")?.starts_with("True"),
        dims: sizes
            .filter(|size| !size.is_empty())
            .map(|size| size.parse().ok())
            .collect::<Option<_>>()?,
    };
    Some((header, elements))
}

impl Tensor {
    /// Reads the contents of a `.npy` file, in either byte order and either axis order.
    pub fn from_npy(bytes: &[u8]) -> io::Result<Self> {
        let (Header { descr, fortran_order, dims }, elements) = parse(bytes)
            .ok_or_else(|| io::Error::other("it is not a .npy file, or its header is damaged"))?;
        let name = descr.strip_prefix(['<', '>', '|', '=']);
        let known = TYPES.into_iter().find(|&(_, known)| Some(known) == name);
        let (dtype, _) =
            known.ok_or_else(|| io::Error::other(format!("type {descr:?} is not supported")))?;
        let mut tensor = Self::from_bytes(dtype, &dims, elements).map_err(io::Error::other)?;
        if fortran_order {
            for (offset, element) in elements.chunks(dtype.size()).enumerate() {
                // The file's fastest axis is the tensor's slowest.
                let step = |(rest, to): (usize, usize), size: &usize| {
                    (rest / size, to * size + rest % size)
                };
                let (_, target) = dims.iter().fold((offset, 0), step);
                tensor.bytes_mut()[target * element.len()..][..element.len()]
                    .copy_from_slice(element);
            }
        }
        if descr.starts_with('>') {
            tensor.bytes_mut().chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(tensor)
    }

    /// The contents of a `.npy` file of format 1.0.
    pub fn to_npy(&self) -> Vec<u8> {
        let name =
            TYPES.iter().find(|(dtype, _)| *dtype == self.dtype()).map_or("", |entry| entry.1);
        let shape: String = self.dims().iter().map(|size| format!("{size},")).collect();
        let fields = format!("{{'descr': '<{name}', 'fortran_order': False, 'shape': ({shape})}}");
        // The elements start at a multiple of 64 bytes, after a version, a length and a newline.
        let fixed = MAGIC.len() + 5;
        let width = (fixed + fields.len()).next_multiple_of(64) - fixed;
        let header = format!("{fields:width$}\n");
        [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), self.bytes()]
            .concat()
    }
}
