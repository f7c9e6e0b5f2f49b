//! Quantised depthwise convolution.
//!
//! Up to four taps are interleaved into a word for the dot product, and packing the results undoes
//! the order that this leaves. A row is cut into *strips* one vector wide, which move down the image.
//! With a stride of one a strip may span pixels, so few channels still fill a vector.
#![allow(unsafe_code)]

use std::ops::Range;

use burst_view::{View, ViewMut};

use super::{STAGE_BYTES, is_three_by_three, tap_offsets};
use crate::epilogue::{ByteRange, rescale};
use crate::memory::{Block, Kernel, Memory, Operand};
use crate::simd::{DotForm, Isa, Simd, with_dot};
use crate::window::{Chunk, Frame, Geometry, Storage};

/// The most output rows that a 3x3 strip moves down at once.
const SWEEP: usize = 32;

#[derive(Clone, Copy, Debug)]
struct Strip {
    /// Bytes from the start of a row to its first window, which for 3x3 means the middle column.
    input: usize,
    output: usize,
    len: usize,
    /// Where its weights start.
    weights: usize,
    /// Whether any weight needs its second vector.
    wide: bool,
}

/// See the [module](super).
#[derive(Debug)]
pub struct ByteDepthwise {
    isa: Isa,
    geometry: Geometry,
    strips: Vec<Strip>,
    /// For each channel at which a strip may start, groups of four vectors: the bias, the scales, and
    /// for each word of taps its weights and their second vectors. Those hold what does not fit a
    /// signed byte or, at levels that multiply pairs, the odd taps.
    weights: Block,
    input_zero: u8,
    range: ByteRange,
    /// The frame and its words of taps, unless the window is 3x3.
    general: Option<(Frame, Vec<[usize; 4]>)>,
}

/// The numbers of each channel, with the zero points subtracted from the weights.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ByteChannels<'a> {
    pub weights: &'a [i16],
    pub bias: &'a [i32],
    pub scales: &'a [f32],
}

impl ByteDepthwise {
    /// As [`crate::Epilogue::Integer`] describes.
    pub fn new(
        isa: Isa,
        geometry: Geometry,
        numbers: ByteChannels,
        input_zero: u8,
        range: ByteRange,
    ) -> Self {
        let Geometry { height, width, channels } = geometry;
        let taps = height.kernel * width.kernel;
        let general = (!is_three_by_three(&geometry)).then(|| {
            let frame =
                Frame::new(isa, geometry, Storage::default(), Some(input_zero), false, STAGE_BYTES);
            let word = |taps: &[usize]| std::array::from_fn(|tap| taps[tap.min(taps.len() - 1)]);
            let words = tap_offsets(&frame).chunks(4).map(word).collect();
            (frame, words)
        });
        let per_word = if general.is_some() { 4 } else { 3 };
        let origin = if general.is_some() { 0 } else { (1 - width.before) * channels };

        let mut strips = Self::cut(isa, &geometry, origin);
        strips.sort_by_key(|strip| strip.output % channels);
        let same = |a: &Strip, b: &Strip| a.output % channels == b.output % channels;
        let size = (2 + 2 * taps.div_ceil(per_word)) * 4 * isa.bytes;
        let mut weights = Block::zeroed(strips.chunk_by(same).count() * size);
        for (index, class) in strips.chunk_by_mut(same).enumerate() {
            let words = &mut weights.values_mut::<[u8; 4]>()[index * size / 4..][..size / 4];
            let wide = pack(isa, words, numbers, class[0].output, per_word, input_zero);
            class.iter_mut().for_each(|strip| (strip.weights, strip.wide) = (index * size, wide));
        }
        Self { isa, geometry, strips, weights, input_zero, range, general }
    }

    fn cut(isa: Isa, Geometry { width, channels, .. }: &Geometry, origin: usize) -> Vec<Strip> {
        // Strips that span pixels start at more channels, and each start needs its own weights.
        let starts = channels / (1 << channels.trailing_zeros()).min(isa.bytes);
        let spanning =
            width.stride == 1 && starts * 2 <= (width.output * channels).div_ceil(isa.bytes);
        let (pieces, len) =
            if spanning { (1, width.output * channels) } else { (width.output, *channels) };
        let strip = |piece: usize, at: usize| Strip {
            input: origin + piece * width.stride * len + at,
            output: piece * len + at,
            len: isa.bytes.min(len - at),
            weights: 0,
            wide: false,
        };
        (0..pieces)
            .flat_map(|piece| (0..len).step_by(isa.bytes).map(move |at| strip(piece, at)))
            .collect()
    }

    #[inline(always)]
    fn three_by_three<S: Simd>(&self, s: S, memory: &Memory, operands: &[Operand], chunk: Chunk) {
        let Geometry { height, width, channels } = self.geometry;
        let source = memory.readable(&operands[1]);
        let mut lines = [std::ptr::null(); 2 * SWEEP + 1];
        for (index, line) in lines[..height.covered(chunk.len)].iter_mut().enumerate() {
            let y = (chunk.y * height.stride + index).wrapping_sub(height.before);
            if y < height.input {
                let start = operands[1].row(chunk.image_row + y);
                let around =
                    start.wrapping_sub(S::BYTES)..start + width.input * channels + S::BYTES;
                *line = source.slice(around).as_ptr().wrapping_add(S::BYTES);
            }
        }
        let out_stride = operands[0].stride;
        let out_len = (chunk.len - 1) * out_stride + width.output * channels;
        let out = memory.write(&operands[0], chunk.first).slice(0..out_len).as_mut_ptr();
        let sweep = &Sweep { lines: &lines, rows: chunk.len, out, out_stride };
        macro_rules! go {
            ($strips:expr, $stride:literal, $wide:literal) => {
                // SAFETY: each line is readable for a vector beyond both ends, and each output row
                // is writable.
                unsafe {
                    s.enter(
                        #[inline(always)]
                        || self.sweep::<S, $stride, $wide>(s, sweep, $strips),
                    )
                }
            };
        }
        for strips in self.strips.chunk_by(|a, b| a.weights == b.weights) {
            if const { matches!(S::DOT, DotForm::Bytes { .. }) } && !strips[0].wide {
                if height.stride == 1 { go!(strips, 1, false) } else { go!(strips, 2, false) }
            } else if height.stride == 1 {
                go!(strips, 1, true)
            } else {
                go!(strips, 2, true)
            }
        }
    }

    /// Moves strips that share their weights down the lines.
    #[inline(always)]
    unsafe fn sweep<S: Simd, const STRIDE: usize, const WIDE: bool>(
        &self,
        s: S,
        sweep: &Sweep,
        strips: &[Strip],
    ) {
        let &Sweep { lines, rows, out, out_stride } = sweep;
        let (channels, range, padding) =
            (self.geometry.channels, self.range, s.splat_u8(self.input_zero));
        let line_len = self.geometry.width.input * channels;
        let packed = self.weights.view().skip(strips[0].weights).slice(0..32 * S::BYTES);
        let bias = group(s, packed, 0);
        for strip in strips {
            // Bytes of the side columns that fall outside the line are replaced by padding; a column
            // that is wholly outside is not even read.
            let outside_left = channels.saturating_sub(strip.input);
            let inside_right = line_len.saturating_sub(strip.input + channels);
            let left = if outside_left < S::BYTES { channels } else { 0 };
            let right = if inside_right > 0 { channels } else { 0 };
            let (at, len, mut to) = (strip.input, strip.len, out.wrapping_add(strip.output));
            let mut lines = lines.as_ptr();
            // SAFETY: `lines` has an entry for each row under the chunk, and every read starts less
            // than a vector before its line or within it.
            unsafe {
                macro_rules! next {
                    () => {{
                        let line = lines.read();
                        lines = lines.add(1);
                        if line.is_null() {
                            [padding; 4]
                        } else {
                            let middle = s.read(line.add(at));
                            let left = s.blend_first(
                                outside_left,
                                padding,
                                s.read(line.add(at).sub(left)),
                            );
                            let right =
                                s.blend_first(inside_right, s.read(line.add(at + right)), padding);
                            s.interleave_bytes([left, middle, right, right])
                        }
                    }};
                }
                // `top` holds a window's first row; `middle` its first two.
                let mut top = add::<S, WIDE>(s, bias, next!(), packed, 0);
                let mut middle = top;
                if STRIDE == 1 {
                    let words = next!();
                    middle = add::<S, WIDE>(s, top, words, packed, 1);
                    top = add::<S, WIDE>(s, bias, words, packed, 0);
                }
                for _ in 0..rows {
                    if STRIDE == 2 {
                        middle = add::<S, WIDE>(s, top, next!(), packed, 1);
                    }
                    let words = next!();
                    let sums = add::<S, WIDE>(s, middle, words, packed, 2);
                    s.write_first(to, len, requantize(s, sums, packed, range));
                    to = to.wrapping_add(out_stride);
                    if STRIDE == 1 {
                        middle = add::<S, WIDE>(s, top, words, packed, 1);
                    }
                    top = add::<S, WIDE>(s, bias, words, packed, 0);
                }
            }
        }
    }

    #[inline(always)]
    fn any_window<S: Simd>(&self, s: S, words: &[[usize; 4]], input: View<u8>, out: ViewMut<u8>) {
        let reach = words[words.len() - 1][3] + S::BYTES;
        for strip in &self.strips {
            let packed = self.weights.view().skip(strip.weights);
            let corner = input.skip(strip.input).slice(0..reach).as_ptr();
            let mut sums = group(s, packed, 0);
            for (index, taps) in words.iter().enumerate() {
                let mut cells = [s.zero(); 4];
                for tap in 0..4 {
                    // SAFETY: the taps ascend, and `reach` covers the last.
                    cells[tap] = unsafe { s.read(corner.add(taps[tap])) };
                }
                let cells = s.interleave_bytes(cells);
                let weights = packed.skip(index * 8 * S::BYTES).slice(0..16 * S::BYTES);
                sums = match strip.wide {
                    true => add::<S, true>(s, sums, cells, weights, 0),
                    false => add::<S, false>(s, sums, cells, weights, 0),
                };
            }
            s.store_until(
                out,
                strip.output,
                strip.output + strip.len,
                requantize(s, sums, packed, self.range),
            );
        }
    }
}

/// The rows under a chunk; a line of padding is null.
struct Sweep<'a> {
    lines: &'a [*const u8; 2 * SWEEP + 1],
    rows: usize,
    out: *mut u8,
    out_stride: usize,
}

/// Packs the weights of a strip that starts at byte `first` of a row. Returns whether it is wide.
fn pack(
    isa: Isa,
    words: &mut [[u8; 4]],
    numbers: ByteChannels,
    first: usize,
    per_word: usize,
    zero: u8,
) -> bool {
    let (channels, lanes, mut wide) = (numbers.bias.len(), isa.lanes(), isa.widens_bytes());
    for slot in 0..isa.bytes {
        let (vector, lane) = (slot / lanes, slot % lanes);
        let channel = (first + lane / 4 * 16 + vector * 4 + lane % 4) % channels;
        let taps: Vec<i16> = numbers.weights[channel..].iter().step_by(channels).copied().collect();
        // Two signed bytes reach -256 but only 254. Rounding is symmetric, so the sign is free.
        let sign: i16 = if taps.contains(&255) { -1 } else { 1 };
        let sum = taps.iter().map(|&tap| i32::from(tap)).sum();
        let bias = isa.dot.bias(numbers.bias[channel], zero, sum).wrapping_mul(sign.into());
        words[slot] = bias.to_le_bytes();
        words[isa.bytes + slot] = (numbers.scales[channel] * f32::from(sign)).to_le_bytes();
        for (index, taps) in taps.chunks(per_word).enumerate() {
            let weights: [i16; 4] =
                std::array::from_fn(|tap| taps.get(tap).map_or(0, |w| w * sign));
            let [a, b, c, d] = weights;
            let fitting = weights.map(|weight| weight.clamp(-128, 127));
            wide |= fitting != weights;
            let parts: [[u8; 4]; 2] = match isa.dot {
                DotForm::Pairs => bytemuck::cast([a, c, b, d]),
                DotForm::Bytes { .. } => [
                    fitting.map(|w| w as u8),
                    std::array::from_fn(|tap| (weights[tap] - fitting[tap]) as u8),
                ],
            };
            words[(2 + 2 * index) * isa.bytes + slot] = parts[0];
            words[(3 + 2 * index) * isa.bytes + slot] = parts[1];
        }
    }
    wide
}

#[inline(always)]
fn group<S: Simd>(s: S, packed: View<u8>, index: usize) -> [S::V; 4] {
    let mut vectors = [s.zero(); 4];
    for (at, vector) in vectors.iter_mut().enumerate() {
        *vector = s.load(packed, (4 * index + at) * S::BYTES);
    }
    vectors
}

/// Adds interleaved cells times the weights of one word of taps.
#[inline(always)]
fn add<S: Simd, const WIDE: bool>(
    s: S,
    mut sums: [S::V; 4],
    cells: [S::V; 4],
    packed: View<u8>,
    word: usize,
) -> [S::V; 4] {
    let (first, second) = (group(s, packed, 2 + 2 * word), group(s, packed, 3 + 2 * word));
    for (at, sum) in sums.iter_mut().enumerate() {
        let [a, b] =
            if S::DOT == DotForm::Pairs { s.split_bytes(cells[at]) } else { [cells[at]; 2] };
        *sum = s.dot(*sum, a, first[at]);
        if WIDE {
            *sum = s.dot(*sum, b, second[at]);
        }
    }
    sums
}

#[inline(always)]
fn requantize<S: Simd>(s: S, mut sums: [S::V; 4], packed: View<u8>, range: ByteRange) -> S::V {
    let scales = group(s, packed, 1);
    for at in 0..4 {
        sums[at] = rescale(s, sums[at], scales[at]);
    }
    range.clamp(s, s.pack_interleaved(sums, range.zero(s)))
}

impl Kernel for ByteDepthwise {
    fn run(&self, memory: &Memory, operands: &[Operand], rows: Range<usize>) {
        let height = &self.geometry.height;
        let Some((frame, words)) = &self.general else {
            for chunk in height.chunks(rows, SWEEP) {
                with_dot!(self.isa, |s| self.three_by_three(s, memory, operands, chunk));
            }
            return;
        };
        for chunk in height.chunks(rows, frame.chunk) {
            let image = frame.lend(memory, operands, chunk);
            for row in 0..chunk.len {
                let input = image.skip(row * height.stride * frame.row);
                let out = memory.write(&operands[0], chunk.first + row);
                with_dot!(self.isa, |s| self.any_window(s, words, input, out));
            }
        }
    }

    fn scratch(&self) -> usize {
        self.general.as_ref().map_or(0, |(frame, _)| frame.scratch())
    }

    fn weights(&self) -> Option<&Block> {
        Some(&self.weights)
    }
}
