//! A flat FlexBuffers map of numbers: how custom operators store their options.

use crate::error::Result;

const INT: u8 = 1;
const UINT: u8 = 2;
const FLOAT: u8 = 3;
const MAP: u8 = 9;
const BOOL: u8 = 26;

/// More entries than any operator has.
const MAX_ENTRIES: usize = 256;

/// The entries of a map that hold numbers or booleans. Each key is the start of the bytes beside
/// it, up to a zero.
pub struct Numbers<'a>(Vec<(&'a [u8], f64)>);

impl<'a> Numbers<'a> {
    pub fn read(buffer: &'a [u8]) -> Result<Self> {
        entries(buffer).map(Self).ok_or_else(|| malformed!("its options are not a FlexBuffers map"))
    }

    pub fn get(&self, key: &str) -> Option<f64> {
        let names = |bytes: &[u8]| {
            bytes.strip_prefix(key.as_bytes()).is_some_and(|rest| rest.starts_with(&[0]))
        };
        self.0.iter().find(|entry| names(entry.0)).map(|entry| entry.1)
    }
}

fn entries(buffer: &[u8]) -> Option<Vec<(&[u8], f64)>> {
    let unsigned = |at: usize, width: usize| {
        let mut bytes = [0; 8];
        bytes.get_mut(..width)?.copy_from_slice(buffer.get(at..)?.get(..width)?);
        Some(u64::from_le_bytes(bytes))
    };
    // Offsets point backwards from where they are stored.
    let follow = |at: usize, width: usize| at.checked_sub(unsigned(at, width)? as usize);

    // A buffer ends with its root's offset, its root's type and the width of that offset.
    let (rest, &[root_type, root_width]) =
        buffer.split_last_chunk().filter(|(_, end)| end[0] >> 2 == MAP)?;
    let values = follow(rest.len().checked_sub(root_width.into())?, root_width.into())?;
    // The values follow the keys' offset, the keys' width and the length, and precede their types.
    let width = 1 << (root_type & 3);
    let keys = follow(values.checked_sub(3 * width)?, width)?;
    let key_width =
        Some(unsigned(values - 2 * width, width)? as usize).filter(|&width| width <= 8)?;
    let len = Some(unsigned(values - width, width)? as usize).filter(|&len| len <= MAX_ENTRIES)?;

    let mut entries = Vec::new();
    for entry in 0..len {
        let (bits, spare) = (unsigned(values + entry * width, width)?, 64 - 8 * width);
        let number = match (buffer.get(values + len * width + entry)? >> 2, width) {
            (INT, _) => ((bits << spare) as i64 >> spare) as f64,
            (UINT | BOOL, _) => bits as f64,
            (FLOAT, 4) => f32::from_bits(bits as u32).into(),
            (FLOAT, 8) => f64::from_bits(bits),
            _ => continue,
        };
        entries.push((&buffer[follow(keys + entry * key_width, key_width)?..], number));
    }
    Some(entries)
}
