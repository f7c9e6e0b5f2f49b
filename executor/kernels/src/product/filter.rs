//! Weights, packed in the order in which tiles read them.
//!
//! The columns are cut into *panels* a few vectors wide. A panel is a list of *words*: for each
//! 32 bits of a left-hand row, the 32 bits of each column that they multiply.

use std::ops::Range;

use bytemuck::Pod;
use half::f16;

use crate::memory::Block;
use crate::pages::{Pages, Settled};
use crate::simd::{DotForm, Isa};

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    F32,
    F16,
    /// A word is two floats of a left-hand row, and each column takes two lanes. A vector then holds
    /// half as many columns, so narrow layers waste fewer lanes and broadcast half as often.
    Pairs,
    /// As the level's [`DotForm`] says.
    Integer,
    /// Signed bytes that are widened to pairs as they are read.
    NarrowInteger,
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

/// The bytes of a [`Filter`]. Nothing reads past them.
#[derive(Debug)]
pub(super) enum Packed {
    Heap(Block),
    Settled(Settled),
}

impl Packed {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(block) => block.values(),
            Self::Settled(settled) => settled.bytes(),
        }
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
    pub(super) data: Option<Packed>,
    /// The sum of each column, for integers.
    pub(super) sums: Vec<i32>,
}

/// The widest panel, in vectors.
pub(super) const WIDEST_PANEL: usize = 4;

/// How a filter will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// By one row, which is bound by reading it: a narrower type is used if it loses nothing.
    OneRow,
    /// By several rows.
    Rows,
    /// By rows whose runs are not contiguous.
    Scattered,
}

impl Format {
    pub(super) fn columns_per_vector(self, isa: Isa) -> usize {
        if self == Self::Pairs { isa.lanes() / 2 } else { isa.lanes() }
    }

    pub(super) fn is_integer(self) -> bool {
        matches!(self, Self::Integer | Self::NarrowInteger)
    }

    /// Left-hand elements in a word.
    fn per_word(self, isa: Isa) -> usize {
        match self {
            Self::F32 | Self::F16 => 1,
            Self::Integer if isa.dot != DotForm::Pairs => 4,
            Self::Pairs | Self::Integer | Self::NarrowInteger => 2,
        }
    }

    /// The time for one row, in tenths of a vector multiply-add.
    fn cost(self, isa: Isa, shape: FilterShape) -> usize {
        let width = shape.columns / shape.groups;
        let (vectors, words) = (
            width.div_ceil(self.columns_per_vector(isa)),
            shape.runs * shape.run.div_ceil(self.per_word(isa)),
        );
        // A tile one vector wide is bound by its loads.
        let each = if vectors == 1 { 14 } else { 10 };
        let finishing = if self == Self::F32 { 30 } else { 50 };
        shape.groups * (vectors * words * each + finishing * width.div_ceil(isa.lanes()))
    }

    fn for_floats(isa: Isa, shape: FilterShape, usage: Usage) -> Self {
        let possible = has_pairs(isa.bytes) && usage != Usage::Scattered && shape.run >= 2;
        if possible && Self::Pairs.cost(isa, shape) < Self::F32.cost(isa, shape) {
            Self::Pairs
        } else {
            Self::F32
        }
    }
}

/// Narrower vectors waste too little to need [`Format::Pairs`].
pub(super) const fn has_pairs(vector_bytes: usize) -> bool {
    vector_bytes == 64
}

impl FilterShape {
    /// A measure of the time for one row, to compare shapes by.
    pub fn cost(self, isa: Isa, integers: bool, usage: Usage) -> usize {
        if integers { Format::Integer } else { Format::for_floats(isa, self, usage) }
            .cost(isa, self)
    }
}

impl Filter {
    /// The panels, of nearly equal widths, without their weights.
    fn outline(isa: Isa, format: Format, shape: FilterShape, usage: Usage) -> Self {
        let (width, lanes) = (shape.columns / shape.groups, format.columns_per_vector(isa));
        let vectors = width.div_ceil(lanes);
        // Sixteen registers hold most sums with two vectors a row; a third only takes up an odd one.
        let count = if isa.registers == 32 || usage == Usage::OneRow {
            vectors.div_ceil(WIDEST_PANEL)
        } else {
            (vectors / 2).max(1)
        };
        let mut panels = Vec::with_capacity(count * shape.groups);
        for group in 0..shape.groups {
            let column = |panel: usize| (panel * vectors).div_ceil(count) * lanes;
            panels.extend((0..count).map(|panel| {
                let (first, end) = (column(panel), column(panel + 1));
                let columns = group * width + first..group * width + end.min(width);
                Panel {
                    columns,
                    vectors: (end - first) / lanes,
                    group,
                    start: 0,
                    step: 0,
                    repeats: Vec::new(),
                }
            }));
        }
        let words = shape.run.div_ceil(format.per_word(isa));
        Self { format, shape, words, panels, data: None, sums: Vec::new() }
    }

    pub(super) fn depth(&self) -> usize {
        self.shape.runs * self.words
    }

    /// Places the panels one after another, and fills each column's slot of each word. `encode` takes
    /// the word's weights, of which the last of a run may have fewer, and which repeat of it this is.
    fn fill<T, Slot: Pod, const PER_WORD: usize>(
        mut self,
        isa: Isa,
        weights: &[T],
        encode: impl Fn(&[T], i16) -> Slot,
    ) -> Self {
        let (FilterShape { runs, run, .. }, depth, mut end) = (self.shape, self.depth(), 0);
        for panel in &mut self.panels {
            (panel.start, panel.step) =
                (end, panel.vectors * self.format.columns_per_vector(isa) * size_of::<Slot>());
            end += (depth + panel.repeats.len()) * panel.step;
        }
        let mut data = Block::zeroed(end);
        for panel in &self.panels {
            let (slots, step) = (
                &mut data.values_mut::<Slot>()[panel.start / size_of::<Slot>()..],
                panel.step / size_of::<Slot>(),
            );
            for (mut at, column) in weights
                .chunks(runs * run)
                .skip(panel.columns.start)
                .take(panel.columns.len())
                .enumerate()
            {
                let mut push = |slot| (slots[at], at) = (slot, at + step);
                for (whole, rest) in column.chunks(run).map(<[T]>::as_chunks::<PER_WORD>) {
                    whole.iter().for_each(|word| push(encode(word, 0)));
                    if !rest.is_empty() {
                        push(encode(rest, 0));
                    }
                }
                for (&word, pass) in
                    panel.repeats.chunk_by(|a, b| a == b).flat_map(|same| same.iter().zip(1..))
                {
                    let (index, first) =
                        (word as usize / self.words, word as usize % self.words * PER_WORD);
                    push(encode(&column[index * run..][first..run.min(first + PER_WORD)], pass));
                }
            }
        }
        Self { data: Some(Packed::Heap(data)), ..self }
    }

    /// Packs floats.
    pub fn floats(isa: Isa, shape: FilterShape, weights: &[f32], usage: Usage) -> Self {
        let exact = |&weight: &f32| f16::from_f32(weight).to_f32() == weight;
        if usage == Usage::OneRow
            && isa.bytes > 16
            && shape.columns >= isa.lanes()
            && weights.iter().all(exact)
        {
            return Self::outline(isa, Format::F16, shape, usage).fill::<_, _, 1>(
                isa,
                weights,
                |word, _| f16::from_f32(word[0]),
            );
        }
        let filter = Self::outline(isa, Format::for_floats(isa, shape, usage), shape, usage);
        match filter.format {
            // The last word of an odd run starts one float early, so as to read nothing beyond it.
            Format::Pairs => filter.fill::<_, _, 2>(isa, weights, |word, _| {
                <[f32; 2]>::try_from(word).unwrap_or([0.0, word[0]])
            }),
            _ => filter.fill::<_, _, 1>(isa, weights, |word, _| word[0]),
        }
    }

    /// Packs 8-bit weights from which their zero points have been subtracted.
    ///
    /// Such a weight may not fit a signed byte. What is left over goes into a repeat of its word, which
    /// only the tails of the distribution need, so no product has to sum its left-hand rows.
    pub fn integers(isa: Isa, shape: FilterShape, weights: &[i16], usage: Usage) -> Self {
        let narrow = isa.dot == DotForm::Pairs
            && usage == Usage::OneRow
            && weights.iter().all(|&weight| i8::try_from(weight).is_ok());
        let mut filter = Self::outline(
            isa,
            if narrow { Format::NarrowInteger } else { Format::Integer },
            shape,
            usage,
        );
        let columns = || weights.chunks(shape.runs * shape.run);
        filter.sums = columns()
            .map(|column| column.iter().fold(0i32, |sum, &weight| sum.wrapping_add(weight.into())))
            .collect();
        let at = |word: &[i16], place: usize| word.get(place).copied().unwrap_or(0);
        if narrow {
            return filter
                .fill::<_, _, 2>(isa, weights, |word, _| [word[0] as i8, at(word, 1) as i8]);
        }
        if isa.dot == DotForm::Pairs {
            return filter.fill::<_, _, 2>(isa, weights, |word, _| [word[0], at(word, 1)]);
        }
        let passes =
            |weight: i16| u8::from(!(-128..=127).contains(&weight)) + u8::from(weight > 254);
        for panel in &mut filter.panels {
            let mut most = vec![0; shape.runs * shape.run];
            for column in columns().skip(panel.columns.start).take(panel.columns.len()) {
                most.iter_mut()
                    .zip(column)
                    .for_each(|(most, &weight)| *most = passes(weight).max(*most));
            }
            for (index, word) in most.chunks(shape.run).flat_map(|run| run.chunks(4)).enumerate() {
                panel
                    .repeats
                    .extend((0..word.iter().copied().fold(0, u8::max)).map(|_| index as u32));
            }
        }
        // The part of a weight that the `pass`-th repeat of its word carries.
        let part = |weight: i16, pass: i16| {
            (weight - weight.max(-128 * pass).min(127 * pass)).clamp(-128, 127) as i8
        };
        filter.fill::<_, [i8; 4], 4>(isa, weights, |word, pass| {
            std::array::from_fn(|place| part(at(word, place), pass))
        })
    }

    /// Describes floats that arrive with each run: `depth` rows of `columns`, `stride` bytes apart.
    pub fn unpacked(isa: Isa, columns: usize, depth: usize, stride: usize) -> Self {
        let mut filter =
            Self::outline(isa, Format::F32, FilterShape::matrix(columns, depth), Usage::Rows);
        for panel in &mut filter.panels {
            (panel.start, panel.step) = (panel.columns.start * 4, stride);
        }
        filter
    }

    /// The size of the packed weights.
    pub fn bytes(&self) -> usize {
        self.data.as_ref().map_or(0, |data| data.bytes().len())
    }

    /// Moves the weights to follow those placed before, unless they are too few to matter.
    #[must_use]
    pub fn settled(mut self, pages: &mut Pages) -> Self {
        let large = self.data.as_ref().map(Packed::bytes).filter(|bytes| bytes.len() >= 16 << 10);
        if let Some(settled) = large.and_then(|bytes| pages.place(bytes)) {
            self.data = Some(Packed::Settled(settled));
        }
        self
    }
}
