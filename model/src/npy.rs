//! numpy's `.npy` files.

use std::io;

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use crate::{DataType, Tensor};

/// Each type with numpy's letter for its kind.
const TYPES: [(DataType, TypeChar); 12] = [
    (DataType::F16, TypeChar::Float),
    (DataType::F32, TypeChar::Float),
    (DataType::F64, TypeChar::Float),
    (DataType::I8, TypeChar::Int),
    (DataType::I16, TypeChar::Int),
    (DataType::I32, TypeChar::Int),
    (DataType::I64, TypeChar::Int),
    (DataType::U8, TypeChar::Uint),
    (DataType::U16, TypeChar::Uint),
    (DataType::U32, TypeChar::Uint),
    (DataType::U64, TypeChar::Uint),
    (DataType::Bool, TypeChar::Bool),
];

impl Tensor {
    /// Reads the contents of a `.npy` file, in either byte order and either axis order.
    pub fn from_npy(mut bytes: &[u8]) -> io::Result<Self> {
        let header = NpyHeader::from_reader(&mut bytes)?;
        let unsupported =
            || io::Error::other(format!("type {} is not supported", header.dtype().descr()));
        let DType::Plain(kind) = header.dtype() else { return Err(unsupported()) };
        let matches = |(dtype, letter): &(DataType, TypeChar)| {
            *letter == kind.type_char() && dtype.size() as u64 == kind.size_field()
        };
        let (dtype, _) = TYPES.into_iter().find(matches).ok_or_else(unsupported)?;
        let dims: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
        let mut tensor = Self::from_bytes(dtype, &dims, bytes).map_err(io::Error::other)?;
        if header.order() == Order::Fortran {
            for (offset, element) in bytes.chunks(dtype.size()).enumerate() {
                // The file's fastest axis is the tensor's slowest.
                let step = |(rest, to): (usize, usize), size: &usize| {
                    (rest / size, to * size + rest % size)
                };
                let (_, target) = dims.iter().fold((offset, 0), step);
                tensor.bytes_mut()[target * element.len()..][..element.len()]
                    .copy_from_slice(element);
            }
        }
        if kind.endianness() == Endianness::Big {
            tensor.bytes_mut().chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(tensor)
    }

    /// The contents of a `.npy` file of format 1.0.
    pub fn to_npy(&self) -> Vec<u8> {
        const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
        let letters = TYPES.iter().filter(|(dtype, _)| *dtype == self.dtype());
        let letter: String = letters.map(|(_, letter)| letter.to_str()).collect();
        let size = self.dtype().size();
        let shape: String = self.dims().iter().map(|size| format!("{size},")).collect();
        let fields =
            format!("{{'descr': '<{letter}{size}', 'fortran_order': False, 'shape': ({shape})}}");
        // The elements start at a multiple of 64 bytes.
        let width = (MAGIC.len() + fields.len() + 3).next_multiple_of(64) - MAGIC.len() - 3;
        let header = format!("{fields:width$}\n");
        [MAGIC, &(header.len() as u16).to_le_bytes(), header.as_bytes(), self.bytes()].concat()
    }
}
