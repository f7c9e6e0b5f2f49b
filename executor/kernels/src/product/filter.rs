//! Weights, packed in the order in which tiles read them.
//!
//! The columns are cut into *panels* a few vectors wide. A panel is a list of *words*: for each
//! 32 bits of a left-hand row, the 32 bits of each column that they multiply.

use std::ops::Range;

use half::f16;

use crate::memory::Block;
use crate::simd::{DotForm, Isa};

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    F32,
    F16,
    /// As the level's [`DotForm`] says.
    Integer,
}

#[derive(Clone, Debug)]
pub(super) struct Panel {
    pub columns: Range<usize>,
    pub vectors: usize,
    pub group: usize,
    /// Where its weights start, in bytes.
    pub start: usize,
    /// Bytes from one word's weights to the next.
    pub step: usize,
    /// Words past the filter's depth, each of which reads the listed left-hand word again.
    pub repeats: Vec<u32>,
}

/// The shape of a weight matrix given as `[columns][runs][run]`.
///
/// A *run* is a stretch of a left-hand row that is contiguous in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct FilterShape {
    pub columns: usize,
    pub runs: usize,
    pub run: usize,
    /// Equal parts of the columns, each of which reads its own part of the left-hand side.
    pub groups: usize,
}

impl FilterShape {
    /// One group and one run.
    pub fn matrix(columns: usize, depth: usize) -> Self {
        Self { columns, runs: 1, run: depth, groups: 1 }
    }
}

/// A packed weight matrix, which any number of plans may share.
#[derive(Debug)]
pub struct Filter {
    pub(super) format: Format,
    pub(super) shape: FilterShape,
    /// Words in a run.
    pub(super) words: usize,
    pub(super) panels: Vec<Panel>,
    /// Absent if the weights arrive with each run.
    pub(super) data: Option<Block>,
    /// The sum of each column, for integers.
    pub(super) sums: Vec<i32>,
}

/// The widest panel, in vectors, that leaves registers for enough rows.
pub(super) const fn widest_panel(registers: usize) -> usize {
    if registers == 32 { 4 } else { 3 }
}

impl Filter {
    /// The panels, of nearly equal widths, without their weights.
    fn outline(isa: Isa, format: Format, shape: FilterShape, per_word: usize) -> Self {
        let width = shape.columns / shape.groups;
        let vectors = width.div_ceil(isa.lanes());
        // Sixteen registers hold most sums with two vectors a row; a third only takes up an odd one.
        let count = match isa.registers {
            32 => vectors.div_ceil(widest_panel(32)),
            _ => (vectors / 2).max(1),
        };
        let mut panels = Vec::with_capacity(count * shape.groups);
        for group in 0..shape.groups {
            let column = |panel: usize| (panel * vectors).div_ceil(count) * isa.lanes();
            panels.extend((0..count).map(|panel| {
                let (first, end) = (column(panel), column(panel + 1));
                let columns = group * width + first..group * width + end.min(width);
                let vectors = (end - first) / isa.lanes();
                Panel { columns, vectors, group, start: 0, step: 0, repeats: Vec::new() }
            }));
        }
        let words = shape.run.div_ceil(per_word);
        Self { format, shape, words, panels, data: None, sums: Vec::new() }
    }

    pub(super) fn depth(&self) -> usize {
        self.shape.runs * self.words
    }

    /// Places the panels one after another, and returns a block for them.
    fn allocate(&mut self, vector_bytes: usize) -> Block {
        let (depth, mut end) = (self.depth(), 0);
        for panel in &mut self.panels {
            (panel.start, panel.step) = (end, panel.vectors * vector_bytes);
            end += (depth + panel.repeats.len()) * panel.step;
        }
        Block::zeroed(end)
    }

    /// Packs floats. With `narrow` they are kept at half precision, if that loses nothing: this
    /// halves the traffic of a product with one row, and slows any other.
    pub fn floats(isa: Isa, shape: FilterShape, weights: &[f32], narrow: bool) -> Self {
        fn fill<T: bytemuck::Pod>(filter: &mut Filter, lanes: usize, get: impl Fn(usize) -> T) {
            let (depth, mut data) = (filter.depth(), filter.allocate(lanes * size_of::<T>()));
            for panel in &filter.panels {
                let words = data.values_mut()[panel.start / size_of::<T>()..]
                    .chunks_mut(panel.vectors * lanes);
                for (word, slots) in words.take(depth).enumerate() {
                    for (slot, column) in slots.iter_mut().zip(panel.columns.clone()) {
                        *slot = get(column * depth + word);
                    }
                }
            }
            filter.data = Some(data);
        }
        let exact = |&weight: &f32| f16::from_f32(weight).to_f32() == weight;
        let narrow = narrow && isa.bytes > 16 && weights.iter().all(exact);
        let mut filter =
            Self::outline(isa, if narrow { Format::F16 } else { Format::F32 }, shape, 1);
        match narrow {
            true => fill(&mut filter, isa.lanes(), |index| f16::from_f32(weights[index])),
            false => fill(&mut filter, isa.lanes(), |index| weights[index]),
        }
        filter
    }

    /// Packs 8-bit weights from which their zero points have been subtracted.
    ///
    /// Such a weight may not fit a signed byte. What is left over goes into a repeat of its word, which
    /// only the tails of the distribution need, so no product has to sum its left-hand rows.
    pub fn integers(isa: Isa, shape: FilterShape, weights: &[i16]) -> Self {
        let per_word = if isa.dot == DotForm::Pairs { 2 } else { 4 };
        let mut filter = Self::outline(isa, Format::Integer, shape, per_word);
        let (depth, words, column_len) = (filter.depth(), filter.words, shape.runs * shape.run);
        let word = |column: usize, word: usize| {
            let run = &weights[column * column_len + word / words * shape.run..][..shape.run];
            let first = word % words * per_word;
            &run[first..shape.run.min(first + per_word)]
        };
        // The part of a weight that its word's `pass`-th appearance carries.
        let part = |weight: i16, pass: i16| {
            (weight - weight.clamp(-128 * pass, 127 * pass)).clamp(-128, 127)
        };
        if per_word == 4 && weights.iter().any(|&weight| part(weight, 1) != 0) {
            for panel in &mut filter.panels {
                for index in 0..depth {
                    let all = || panel.columns.clone().flat_map(|column| word(column, index));
                    let needed = |&pass: &i16| all().any(|&weight| part(weight, pass) != 0);
                    panel.repeats.extend((1..).take_while(needed).map(|_| index as u32));
                }
            }
        }
        let mut data = filter.allocate(isa.bytes);
        for panel in &filter.panels {
            let repeats =
                panel.repeats.chunk_by(|a, b| a == b).flat_map(|same| same.iter().zip(1..));
            let listed = (0..depth).map(|index| (index, 0));
            let listed = listed.chain(repeats.map(|(&index, pass)| (index as usize, pass)));
            let rows = data.values_mut::<u8>()[panel.start..].chunks_mut(panel.step);
            for ((index, pass), row) in listed.zip(rows) {
                for (slot, column) in row.chunks_mut(4).zip(panel.columns.clone()) {
                    for (place, &weight) in word(column, index).iter().enumerate() {
                        match per_word {
                            4 => slot[place] = part(weight, pass) as u8,
                            _ => slot[2 * place..][..2].copy_from_slice(&weight.to_le_bytes()),
                        }
                    }
                }
            }
        }
        let sum = |column: &[i16]| column.iter().fold(0i32, |sum, &w| sum.wrapping_add(w.into()));
        filter.sums = weights.chunks(column_len).map(sum).collect();
        filter.data = Some(data);
        filter
    }

    /// Describes floats that arrive with each run: `depth` rows of `columns`, `stride` bytes apart.
    pub fn unpacked(isa: Isa, columns: usize, depth: usize, stride: usize) -> Self {
        let mut filter = Self::outline(isa, Format::F32, FilterShape::matrix(columns, depth), 1);
        for panel in &mut filter.panels {
            (panel.start, panel.step) = (panel.columns.start * 4, stride);
        }
        filter
    }

    /// The size of the packed weights.
    pub fn bytes(&self) -> usize {
        self.data.as_ref().map_or(0, |data| data.values::<u8>().len())
    }
}
