//! Where kernels find their tensors.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use burst_view::{View, ViewMut};
use bytemuck::Pod;

use crate::simd::MAX_VECTOR;

/// Spare bytes that the arena keeps at both ends, and a [`Block`] at its end. Kernels read whole
/// vectors there and discard what they do not need; they never write outside a tensor.
pub const SLACK: usize = 4 * MAX_VECTOR;

/// Zeroed bytes that start on a cache line, followed by [`SLACK`].
pub struct Block {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Block {
    /// `len` zero bytes.
    pub fn zeroed(len: usize) -> Self {
        Self::within(vec![0; len + SLACK + MAX_VECTOR], len)
    }

    /// `len` zero bytes, unless memory has run out.
    pub fn try_zeroed(len: usize) -> Option<Self> {
        let storage = bytemuck::allocation::try_zeroed_vec(len.checked_add(SLACK + MAX_VECTOR)?);
        Some(Self::within(storage.ok()?, len))
    }

    fn within(storage: Vec<u8>, len: usize) -> Self {
        Self { start: storage.as_ptr().addr().wrapping_neg() % MAX_VECTOR, storage, len }
    }

    /// A copy of the values.
    pub fn of<T: Pod>(values: &[T]) -> Self {
        let mut block = Self::zeroed(size_of_val(values));
        block.values_mut().copy_from_slice(values);
        block
    }

    /// The size of the contents.
    #[allow(clippy::len_without_is_empty)]
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Where the contents start.
    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *const u8 {
        self.storage.as_ptr().wrapping_add(self.start)
    }

    /// The contents, without the slack.
    #[inline]
    pub fn values<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.storage[self.start..][..self.len])
    }

    /// The contents, without the slack, for writing.
    pub fn values_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.storage[self.start..][..self.len])
    }

    /// The contents and the slack.
    #[inline(always)]
    pub fn view(&self) -> View<'_, u8> {
        self.storage[self.start..].into()
    }

    /// The contents and the slack, for writing.
    #[inline(always)]
    pub fn view_mut(&mut self) -> ViewMut<'_, u8> {
        (&mut self.storage[self.start..]).into()
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes)", self.len)
    }
}

/// The memory that an [`Operand`] is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The runner's own.
    Arena,
    /// One of [`Memory::constants`].
    Constant(u32),
    /// The caller's. It has no slack and may change at any moment, so it is only ever copied.
    Caller,
}

/// A tensor as numbered rows.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// Which memory it is in.
    pub space: Space,
    /// The byte at which row 0 starts.
    pub start: usize,
    /// Bytes from one row to the next.
    pub stride: usize,
    /// How many rows are kept; row `y` replaces row `y - ring`.
    pub ring: u32,
}

impl Operand {
    /// The byte at which a row starts.
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> usize {
        let ring = self.ring as usize;
        self.start + if row < ring { row } else { (row as u32 % self.ring) as usize } * self.stride
    }
}

/// Everything that one kernel call may touch.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    /// Temporaries and state.
    pub arena: ViewMut<'a, u8>,
    /// Constants that are read as ordinary tensors.
    pub constants: &'a [Arc<Block>],
    /// The caller's input that this call reads, if any.
    pub input: View<'a, u8>,
    /// The caller's output that this call writes, if any.
    pub output: ViewMut<'a, u8>,
    /// Which of how many equal parts of a product's columns this call computes.
    pub share: (usize, usize),
}

impl<'a> Memory<'a> {
    #[inline(always)]
    pub(crate) fn readable(&self, operand: &Operand) -> View<'a, u8> {
        match operand.space {
            Space::Arena => *self.arena,
            Space::Constant(index) => self.constants[index as usize].view(),
            Space::Caller => self.input,
        }
    }

    #[inline(always)]
    pub(crate) fn writable(&self, operand: &Operand) -> ViewMut<'a, u8> {
        if operand.space == Space::Caller { self.output } else { self.arena }
    }

    /// The bytes from the start of a row to the end of its memory.
    #[inline(always)]
    pub fn read(&self, operand: &Operand, row: usize) -> View<'a, u8> {
        self.readable(operand).skip(operand.row(row))
    }

    /// The bytes from the start of a row to the end of its memory, for writing.
    #[inline(always)]
    pub fn write(&self, operand: &Operand, row: usize) -> ViewMut<'a, u8> {
        self.writable(operand).skip(operand.row(row))
    }
}

/// A computation whose shapes are fixed and whose weights are packed.
///
/// The operands are the output, then the inputs that the kernel documents, then any scratch space.
/// A wrong operand is a fault of the planner: it may panic or
/// give wrong values, but touches nothing outside [`Memory`].
pub trait Kernel: fmt::Debug + Send + Sync {
    /// Computes some rows of the output. They lie one after another in each operand that is read or
    /// written row for row; only an image under a window may wrap around its ring.
    fn run(&self, memory: &Memory, operands: &[Operand], rows: Range<usize>);

    /// Bytes of scratch space that a run needs.
    fn scratch(&self) -> usize {
        0
    }

    /// The packed weights that a run reads.
    fn weights(&self) -> &[u8] {
        &[]
    }
}
