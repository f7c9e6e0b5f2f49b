//! Resampling along one axis of a dense float tensor. Input: the tensor.

use std::ops::Range;

use crate::map::each_vector;
use crate::memory::{Kernel, Memory, Operand};
use crate::simd::{Isa, Simd, with_simd};

/// Each output position is a weighted sum of input positions. Each row of work is one output position
/// of one block. Nothing is fused, so every level gives the same bits.
#[derive(Debug)]
pub struct Blend {
    isa: Isa,
    /// For each output position, the offset and the weight of each tap.
    taps: Vec<Vec<(usize, f32)>>,
    /// Bytes at a position, and in a block of the input.
    run: usize,
    block: usize,
}

impl Blend {
    /// `taps` lists input positions, of which there are `input`, each with `inner` floats.
    pub fn new(isa: Isa, mut taps: Vec<Vec<(usize, f32)>>, input: usize, inner: usize) -> Self {
        taps.iter_mut().flatten().for_each(|(position, _)| *position *= inner * 4);
        Self { isa, taps, run: inner * 4, block: input * inner * 4 }
    }

    #[inline(always)]
    fn rows<S: Simd>(&self, s: S, memory: &Memory, operands: &[Operand], rows: Range<usize>) {
        let (mut out, run) = (memory.write(&operands[0], 0).skip(rows.start * self.run), self.run);
        let mut input =
            memory.read(&operands[1], 0).skip(rows.start / self.taps.len() * self.block);
        let mut position = rows.start % self.taps.len();
        for _ in rows {
            match self.taps[position][..] {
                [(first, a), (second, b)] => each_vector!(s, out, run, |at| {
                    s.add(
                        s.mul(s.load(input, first + at), s.splat(a)),
                        s.mul(s.load(input, second + at), s.splat(b)),
                    )
                }),
                ref taps => each_vector!(s, out, run, |at| {
                    let mut sum = s.zero();
                    for &(offset, weight) in taps {
                        sum = s.add(sum, s.mul(s.load(input, offset + at), s.splat(weight)));
                    }
                    sum
                }),
            }
            (out, position) = (out.skip(run), position + 1);
            if position == self.taps.len() {
                (input, position) = (input.skip(self.block), 0);
            }
        }
    }
}

impl Kernel for Blend {
    fn run(&self, memory: &Memory, operands: &[Operand], rows: Range<usize>) {
        with_simd!(self.isa, |s| self.rows(s, memory, operands, rows));
    }
}
