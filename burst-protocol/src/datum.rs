//! The 24-byte element of both rings, and the reading and writing that both kinds of packet share.

use arrayvec::ArrayVec;
use burst_model::{Dim, MAX_RANK};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most datums in a packet, whichever way it travels.
pub const MAX_PACKET_DATUMS: usize = 1 << 18;

/// Numbers the calls of a burst, from 1. It wraps.
pub type Sequence = u32;

/// A shape of known rank.
pub type Dims = ArrayVec<Dim, MAX_RANK>;

/// The values of [`Datum::tag`]. Those below 7 are Android's, and depend on the direction.
#[allow(missing_docs)]
pub mod tag {
    pub const HEADER: u8 = 0;

    pub const INPUT: u8 = 1;
    pub const INPUT_DIMENSION: u8 = 2;
    pub const OUTPUT: u8 = 3;
    pub const OUTPUT_DIMENSION: u8 = 4;
    pub const POOL: u8 = 5;
    pub const MEASURE: u8 = 6;

    pub const SHAPE: u8 = 1;
    pub const SHAPE_DIMENSION: u8 = 2;
    pub const TIMING: u8 = 3;

    pub const HINT: u8 = 7;
    pub const BYTES: u8 = 8;
    pub const SHORT: u8 = 9;
    pub const RESET: u8 = 10;
    pub const DETOUR: u8 = 11;
    pub const REPEAT: u8 = 12;
}

/// One element of a packet. The tag gives the other fields their meaning; unused ones are zero.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Datum {
    pub tag: u8,
    /// 1 if the packet goes on. Framing ignores the contents, so a bad packet cannot harm the next.
    pub more: u8,
    pub flags: u16,
    pub word: u32,
    pub first: u64,
    pub second: u64,
}

const _: () = assert!(size_of::<Datum>() == 24);

impl Datum {
    /// A datum that ends its packet.
    #[inline]
    pub const fn new(tag: u8, flags: u16, word: u32, first: u64, second: u64) -> Self {
        Self { tag, more: 0, flags, word, first, second }
    }

    /// Keeps the place in a ring of a packet that travels over the socket.
    pub const fn detour(sequence: Sequence) -> Self {
        Self::new(tag::DETOUR, 0, sequence, 0, 0)
    }

    /// Whether this is exactly a [`Self::detour`].
    #[inline]
    pub fn is_detour(&self) -> bool {
        self.tag == tag::DETOUR && *self == Self::detour(self.word)
    }

    /// A packet as bytes, for the socket.
    pub fn to_bytes(packet: &[Self]) -> Vec<u8> {
        packet.as_bytes().to_vec()
    }

    /// The whole datums in these bytes.
    pub fn from_bytes(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks::<24>().0.iter().map(|&chunk| zerocopy::transmute!(chunk))
    }
}

/// Marks where a packet ends.
#[inline]
pub fn frame(packet: &mut [Datum]) {
    if let Some((last, rest)) = packet.split_last_mut() {
        rest.iter_mut().for_each(|datum| datum.more = 1);
        last.more = 0;
    }
}

/// Why a packet was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum DecodeError {
    #[error("the packet ends after {0} datums, before all that it announced")]
    Truncated(usize),
    #[error("the packet claims {claimed} datums but has {received}")]
    Size { claimed: u64, received: usize },
    #[error("datum {position} has tag {found} where tag {expected} belongs")]
    Tag { position: usize, expected: u8, found: u8 },
    #[error("datum {0} has a field out of range")]
    Field(usize),
    #[error("the packet goes on after its last datum, number {0}")]
    Trailing(usize),
}

/// Walks a packet, checking every step.
pub(crate) struct Reader<'a> {
    packet: &'a [Datum],
    position: usize,
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(packet: &'a [Datum]) -> Self {
        Self { packet, position: 0 }
    }

    #[inline]
    pub fn take(&mut self, expected: u8) -> Result<Datum, DecodeError> {
        let position = self.position;
        let datum = *self.packet.get(position).ok_or(DecodeError::Truncated(position))?;
        if datum.tag != expected {
            return Err(DecodeError::Tag { position, expected, found: datum.tag });
        }
        self.position += 1;
        self.require(datum.more == u8::from(self.position < self.packet.len()))?;
        Ok(datum)
    }

    /// Blames the datum just taken.
    #[inline]
    pub fn bad_field(&self) -> DecodeError {
        DecodeError::Field(self.position - 1)
    }

    #[inline]
    pub fn require(&self, condition: bool) -> Result<(), DecodeError> {
        if condition { Ok(()) } else { Err(self.bad_field()) }
    }

    #[inline]
    pub fn check_size(&self, claimed: u64) -> Result<(), DecodeError> {
        match self.packet.len() {
            received if received as u64 == claimed => Ok(()),
            received => Err(DecodeError::Size { claimed, received }),
        }
    }

    /// Reads the dimensions that a [`rank_code`] announced.
    #[inline]
    pub fn dims(&mut self, tag: u8, code: u16) -> Result<Option<Dims>, DecodeError> {
        let Some(rank) = usize::from(code).checked_sub(1) else { return Ok(None) };
        self.require(rank <= MAX_RANK)?;
        let mut dims = Dims::new();
        for _ in 0..rank {
            dims.push(match self.take(tag)? {
                Datum { flags: 0, word: 0, first, second: 0, .. } => Some(first as usize),
                Datum { flags: 1, word: 0, first: 0, second: 0, .. } => None,
                _ => return Err(self.bad_field()),
            });
        }
        Ok(Some(dims))
    }

    /// Hands over `len` bytes, in pieces. Storage grows with what is there, not with `len`.
    pub fn bytes(&mut self, mut len: u64, target: &mut Vec<u8>) -> Result<(), DecodeError> {
        while len > 0 {
            let datum = self.take(tag::BYTES)?;
            let words = [datum.first, datum.second];
            let (used, padding) = words.as_bytes().split_at(len.min(16) as usize);
            self.require(
                datum.flags == 0 && datum.word == 0 && padding.iter().all(|&byte| byte == 0),
            )?;
            target.extend_from_slice(used);
            len -= used.len() as u64;
        }
        Ok(())
    }

    /// Replaces `target` with `len` bytes of UTF-8, reusing its storage.
    #[inline]
    pub fn text(&mut self, len: u64, target: &mut String) -> Result<(), DecodeError> {
        target.clear();
        if len > 0 {
            let mut bytes = std::mem::take(target).into_bytes();
            self.bytes(len, &mut bytes)?;
            *target = String::from_utf8(bytes).map_err(|_| self.bad_field())?;
        }
        Ok(())
    }

    #[inline]
    pub fn finish(self) -> Result<(), DecodeError> {
        if self.position == self.packet.len() {
            Ok(())
        } else {
            Err(DecodeError::Trailing(self.position - 1))
        }
    }
}

/// The rank plus one, or zero for no dimensions given.
#[inline]
pub(crate) fn rank_code(dims: &Option<Dims>) -> u16 {
    dims.as_ref().map_or(0, |dims| dims.len() as u16 + 1)
}

#[inline]
pub(crate) fn write_dims(packet: &mut Vec<Datum>, tag: u8, dims: &Option<Dims>) {
    for dim in dims.iter().flatten() {
        packet.push(Datum::new(tag, dim.is_none().into(), 0, dim.unwrap_or(0) as u64, 0));
    }
}

pub(crate) fn write_bytes(packet: &mut Vec<Datum>, bytes: &[u8]) {
    packet.extend(bytes.chunks(16).map(|chunk| {
        let mut words = [0u64; 2];
        words.as_mut_bytes()[..chunk.len()].copy_from_slice(chunk);
        Datum::new(tag::BYTES, 0, 0, words[0], words[1])
    }));
}
