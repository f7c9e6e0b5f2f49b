//! 3x3 float convolution with fewer multiplications: Winograd's F(2x2, 3x3) and F(4x4, 3x3).
//!
//! Each tile of the image is transformed, each of its `SIDE * SIDE` positions is multiplied by its own
//! filter (as groups of one product), and the results are transformed back.

use std::ops::Range;
use std::sync::Arc;

use burst_view::{View, ViewMut};

use crate::conv::Destination;
use crate::epilogue::{Activation, Epilogue};
use crate::memory::{Block, Kernel, Memory, Operand, SLACK};
use crate::product::{Filter, FilterShape, Matrices, Product, RowLayout, Strided, Usage};
use crate::simd::{Isa, Simd, with_simd};
use crate::window::{Chunk, Frame, Geometry, Slide, Storage};

/// The larger form interpolates at 0, infinity, and plus and minus these. Reciprocal points near 1
/// round several times less than the textbook's 1 and 2.
const NEAR: f32 = 1.0 / FAR;
const FAR: f32 = 1.5;

/// Inputs: the image, any residual. Each row of work is a row of tiles.
#[derive(Debug)]
pub struct Winograd {
    isa: Isa,
    product: Product,
    /// Its windows are the tiles.
    frame: Frame,
    /// The output's height and width.
    size: [usize; 2],
    columns: usize,
    /// How many tiles are multiplied at once.
    batch: usize,
    bias: Block,
    slopes: Option<Block>,
    bounds: (f32, f32),
    destination: Destination,
}

impl Winograd {
    /// Packs weights ordered `[columns][3][3][channels]` for output tiles 2 or 4 a side.
    pub fn pack(isa: Isa, tile: usize, weights: &[f32], channels: usize) -> Filter {
        let (side, columns) = (tile + 2, weights.len() / 9 / channels);
        let at = |point: f32, other: f32| {
            let (point, other) = (f64::from(point), f64::from(other));
            [1.0, point, point * point]
                .map(|power| power / (2.0 * point * point * (point * point - other * other)))
        };
        let (zero, infinity) = ([1.0, 0.0, 0.0], [0.0, 0.0, 1.0]);
        let points = match tile {
            2 => vec![zero, [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], infinity],
            _ => vec![zero, at(NEAR, FAR), at(-NEAR, FAR), at(FAR, NEAR), at(-FAR, NEAR), infinity],
        };
        let width = columns.next_multiple_of(isa.lanes());
        let mut spread = vec![0.0; side * side * width * channels];
        for (index, row) in
            spread.chunks_mut(channels).enumerate().filter(|(index, _)| index % width < columns)
        {
            let (down, across) = (points[index / width / side], points[index / width % side]);
            let factors: [f64; 9] = std::array::from_fn(|tap| down[tap / 3] * across[tap % 3]);
            let taps = &weights[index % width * 9 * channels..][..9 * channels];
            for (channel, slot) in row.iter_mut().enumerate() {
                *slot = (0..9)
                    .map(|tap| factors[tap] * f64::from(taps[tap * channels + channel]))
                    .sum::<f64>() as f32;
            }
        }
        Filter::floats(
            isa,
            FilterShape {
                groups: side * side,
                ..FilterShape::matrix(side * side * width, channels)
            },
            &spread,
            Usage::Rows,
        )
    }

    /// The filter must come from [`Self::pack`] with the same `tile`.
    pub fn new(
        isa: Isa,
        (geometry, storage): (Geometry, Storage),
        (filter, tile): (Arc<Filter>, usize),
        (bias, activation): (&[f32], &Activation),
        destination: Destination,
    ) -> Self {
        let tiled = |slide: Slide| Slide {
            output: slide.output.div_ceil(tile),
            kernel: tile + 2,
            stride: tile,
            ..slide
        };
        let tiles =
            Geometry { height: tiled(geometry.height), width: tiled(geometry.width), ..geometry };
        // Few tiles stay in the first-level cache, but every batch reads all the weights.
        let batch: usize = match filter.bytes() {
            0..=65_536 => 16,
            65_537..=400_000 => 24,
            _ => 48,
        };
        let mut frame = Frame::new(isa, tiles, storage, None, false, 0);
        frame.chunk = (batch / tiles.width.output).clamp(1, tiles.height.output);
        let count = frame.chunk * tiles.width.output;
        let layout = RowLayout {
            group: (geometry.channels * 4).next_multiple_of(isa.bytes),
            ..RowLayout::DENSE
        };
        let width = bias.len().next_multiple_of(isa.lanes());
        Self {
            isa,
            product: Product::new(
                isa,
                filter,
                &layout,
                &Epilogue::plain((tile + 2).pow(2) * width),
            ),
            frame,
            size: [geometry.height.output, geometry.width.output],
            columns: bias.len(),
            batch: if count < 2 * batch { count } else { batch },
            bias: Block::of(bias),
            slopes: if let Activation::Leak(slopes) = activation {
                Some(Block::of(slopes))
            } else {
                None
            },
            bounds: if let Activation::Clamp(low, high) = *activation {
                (low, high)
            } else {
                (f32::NEG_INFINITY, f32::INFINITY)
            },
            destination,
        }
    }

    /// Bytes between positions and between tiles, for so many channels. The spare cache line keeps
    /// tiles out of each other's cache sets.
    fn strides(&self, channels: usize) -> (usize, usize) {
        let position = (channels * 4).next_multiple_of(self.isa.bytes);
        (position, self.frame.geometry.height.kernel.pow(2) * position + 64)
    }

    #[inline(always)]
    fn spread<S: Simd, const SIDE: usize>(&self, s: S, corner: View<u8>, out: ViewMut<u8>) {
        let (&Frame { row, pixel, .. }, (position, _)) =
            (&self.frame, self.strides(self.frame.geometry.channels));
        for block in 0..position / S::BYTES {
            let (corner, out) = (corner.skip(block * S::BYTES), out.skip(block * S::BYTES));
            let mut half = [[s.zero(); SIDE]; SIDE];
            for y in 0..SIDE {
                let cells = forward::<S, SIDE>(s, s.load_strided(corner.skip(y * row), pixel));
                for x in 0..SIDE {
                    half[x][y] = cells[x];
                }
            }
            for x in 0..SIDE {
                s.store_strided(out.skip(x * position), SIDE * position, forward(s, half[x]));
            }
        }
    }

    /// Transforms one tile back. `first` is its first pixel, and `size` what lies inside the image.
    #[inline(always)]
    fn gather<S: Simd, const SIDE: usize>(
        &self,
        s: S,
        sums: View<u8>,
        out: ViewMut<u8>,
        residual: View<u8>,
        first: usize,
        size: [usize; 2],
    ) {
        let ((position, _), (low, high), line) =
            (self.strides(self.columns), self.bounds, self.size[1]);
        let (pixel, end) = (self.destination.pixel, self.columns * 4);
        let (residual_pixel, residual_end) = self
            .destination
            .residual
            .map_or((0, 0), |residual| (residual.pixel, residual.channels * 4));
        for block in 0..position / S::BYTES {
            let at = block * S::BYTES;
            let mut half = [[s.zero(); SIDE]; 4];
            for x in 0..SIDE {
                let cells = backward::<S, SIDE>(
                    s,
                    s.load_strided(sums.skip(x * position + at), SIDE * position),
                );
                for y in 0..SIDE - 2 {
                    half[y][x] = cells[y];
                }
            }
            let bias = s.load(self.bias.view(), at);
            let slope = self.slopes.as_ref().map(
                #[inline(always)]
                |slopes| s.load(slopes.view(), at),
            );
            for y in 0..(SIDE - 2).min(size[0]) {
                let cells = backward::<S, SIDE>(s, half[y]);
                for x in 0..SIDE - 2 {
                    if x < size[1] {
                        let (place, mut value) = (first + y * line + x, s.add(cells[x], bias));
                        if at < residual_end {
                            let more = s.load(residual, place * residual_pixel + at);
                            value = s.add(value, s.blend_first(residual_end - at, more, s.zero()));
                        }
                        let value = if let Some(slope) = slope {
                            s.leak(value, slope)
                        } else {
                            s.clamp(value, low, high)
                        };
                        s.store_until(out, place * pixel + at, place * pixel + end, value);
                    }
                }
            }
        }
    }

    fn chunk<const SIDE: usize>(&self, memory: &Memory, operands: &[Operand], chunk: Chunk) {
        let (Geometry { height, width, channels }, tile) = (self.frame.geometry, SIDE - 2);
        let (image, out) =
            (self.frame.lend(memory, operands, chunk), memory.write(&operands[0], 0));
        let residual =
            if self.destination.residual.is_some() { memory.read(&operands[2], 0) } else { image };
        let (spread_stride, sum_stride) = (self.strides(channels).1, self.strides(self.columns).1);
        let spread = memory
            .write(&operands[operands.len() - 1], 0)
            .skip(self.frame.scratch().next_multiple_of(64));
        let sums = spread.skip(self.batch * spread_stride);
        let first_row = chunk.first / height.output * self.size[0];
        let mut places =
            (0..chunk.len).flat_map(|y| (0..width.output).map(move |x| (y * tile, x * tile)));
        for done in (0..chunk.len * width.output).step_by(self.batch) {
            let count = self.batch.min(chunk.len * width.output - done);
            with_simd!(self.isa, |s| {
                for (index, (y, x)) in places.clone().take(count).enumerate() {
                    let corner = image.skip(y * self.frame.row + x * self.frame.pixel);
                    self.spread::<_, SIDE>(s, corner, spread.skip(index * spread_stride));
                }
            });
            let (left, right) = (
                Strided { data: *spread, stride: spread_stride },
                Strided { data: sums, stride: sum_stride },
            );
            self.product.multiply(&Matrices::new(count, left, right));
            with_simd!(self.isa, |s| {
                for (index, (y, x)) in places.by_ref().take(count).enumerate() {
                    let y = chunk.y * tile + y;
                    let (first, inside) =
                        ((first_row + y) * self.size[1] + x, [self.size[0] - y, self.size[1] - x]);
                    self.gather::<_, SIDE>(
                        s,
                        *sums.skip(index * sum_stride),
                        out,
                        residual,
                        first,
                        inside,
                    );
                }
            });
        }
    }
}

/// Transforms the input along one axis.
#[inline(always)]
fn forward<S: Simd, const SIDE: usize>(s: S, d: [S::V; SIDE]) -> [S::V; SIDE] {
    let mut out = d;
    if SIDE == 4 {
        out[..4].copy_from_slice(&[
            s.sub(d[0], d[2]),
            s.add(d[1], d[2]),
            s.sub(d[2], d[1]),
            s.sub(d[3], d[1]),
        ]);
        return out;
    }
    let both = s.splat(-(NEAR * NEAR + FAR * FAR));
    out[0] = s.mul_add(d[2], both, s.add(d[0], d[4]));
    out[5] = s.mul_add(d[3], both, s.add(d[1], d[5]));
    for (at, point, other) in [(1, NEAR, FAR), (3, FAR, NEAR)] {
        let even = s.mul_add(d[2], s.splat(-other * other), d[4]);
        let odd = s.mul_add(d[1], s.splat(-other * other), d[3]);
        (out[at], out[at + 1]) =
            (s.mul_add(odd, s.splat(point), even), s.mul_add(odd, s.splat(-point), even));
    }
    out
}

/// Transforms the sums back along one axis. The small form gives two results.
#[inline(always)]
fn backward<S: Simd, const SIDE: usize>(s: S, m: [S::V; SIDE]) -> [S::V; 4] {
    let (near_even, near_odd) = (s.add(m[1], m[2]), s.sub(m[1], m[2]));
    if SIDE == 4 {
        return [s.add(m[0], near_even), s.add(near_odd, m[3]), s.zero(), s.zero()];
    }
    let (far_even, far_odd) = (s.add(m[3], m[4]), s.sub(m[3], m[4]));
    [
        s.add(s.add(m[0], near_even), far_even),
        s.mul_add(far_odd, s.splat(FAR), s.mul(near_odd, s.splat(NEAR))),
        s.mul_add(far_even, s.splat(FAR * FAR), s.mul(near_even, s.splat(NEAR * NEAR))),
        s.mul_add(
            far_odd,
            s.splat(FAR * FAR * FAR),
            s.mul_add(near_odd, s.splat(NEAR * NEAR * NEAR), m[5]),
        ),
    ]
}

impl Kernel for Winograd {
    fn run(&self, memory: &Memory, operands: &[Operand], rows: Range<usize>) {
        let height = &self.frame.geometry.height;
        for chunk in height.chunks(rows, self.frame.chunk) {
            match height.kernel {
                4 => self.chunk::<4>(memory, operands, chunk),
                _ => self.chunk::<6>(memory, operands, chunk),
            }
        }
    }

    fn scratch(&self) -> usize {
        let tile = self.strides(self.frame.geometry.channels).1 + self.strides(self.columns).1;
        self.frame.scratch().next_multiple_of(64) + self.batch * tile + SLACK
    }

    fn weights(&self) -> &[u8] {
        self.product.weights()
    }
}
