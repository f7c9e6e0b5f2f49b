//! The few largest or smallest elements along an axis.

use std::hint::select_unpredictable;
use std::ops::Range;

use burst_kernels::{Kernel, Memory, Operand};
use burst_model::op::Axis;
use burst_model::{DataType, Element, View};

use super::Site;
use crate::plan::{Draft, Layout, Reach, Recipe, Work};

/// Each newcomer moves the leaders behind it, so for more than this sorting is better.
const MOST: usize = 128;
/// Elements that are tested together for one that beats the last leader.
const BLOCK: usize = 16;

/// The values and the positions of the `count` extremes.
pub(super) fn rank(
    draft: &mut Draft,
    site: &Site,
    axis: Axis,
    count: usize,
    largest: bool,
    last: bool,
) -> Option<[Layout; 2]> {
    let (x, axis) = (site.layout(draft, 0)?, site.axis(axis)?);
    (count <= MOST && matches!(x.dtype, DataType::F32 | DataType::I8 | DataType::U8))
        .then_some(())?;
    let order: Vec<usize> =
        (0..x.dims.len()).filter(|&other| other != axis).chain([axis]).collect();
    let x = draft.dense(&x.permuted(&order));
    let (len, dims) = (x.channels(), [&x.dims[..order.len() - 1], &[count]].concat());
    let outputs = [x.dtype, DataType::I64].map(|dtype| draft.temporary(dtype, &dims));
    let kernel = Ranking {
        len,
        count,
        floats: x.dtype == DataType::F32,
        flip: if largest { 0 } else { -1 },
        last,
    };
    let recipe = Recipe::new(format!("top {count}"), kernel, x.len() / len, [Reach::Whole; 3]);
    draft.push(
        Work::Settled(Recipe { extra_nanos: x.len() as f64 / 2.0, ..recipe }),
        outputs.to_vec(),
        vec![x],
    );
    Some(outputs.map(|output| output.unpermuted(&order)))
}

/// Each row of work is one line of `len` elements.
#[derive(Debug)]
struct Ranking {
    len: usize,
    count: usize,
    floats: bool,
    /// Turns keys upside down, to find the smallest.
    flip: i32,
    last: bool,
}

/// An integer that sorts as the float does, with both zeros equal and NaN above all.
#[inline(always)]
fn float_key(x: f32) -> i32 {
    let (bits, magnitude) = (x.to_bits().cast_signed(), x.abs().to_bits().cast_signed());
    if x.is_nan() {
        i32::MAX
    } else if bits < 0 {
        -magnitude
    } else {
        magnitude
    }
}

impl Ranking {
    /// The place of the one extreme, found without a branch on the data.
    #[inline(always)]
    fn best<T: Element>(&self, x: View<T>, key: impl Fn(T) -> i32) -> usize {
        let (mut keys, mut blocks) = ([i32::MIN; BLOCK], [0; BLOCK]);
        let whole = self.len / BLOCK;
        for block in 0..whole {
            let values = x.load::<BLOCK>(block * BLOCK);
            for lane in 0..BLOCK {
                let key = key(values[lane]);
                let wins = (key > keys[lane]) | (self.last & (key == keys[lane]));
                blocks[lane] = select_unpredictable(wins, block as u32, blocks[lane]);
                keys[lane] = select_unpredictable(wins, key, keys[lane]);
            }
        }
        let lanes = (0..BLOCK.min(whole * BLOCK))
            .map(|lane| (keys[lane], blocks[lane] as usize * BLOCK + lane));
        let rest = (whole * BLOCK..self.len).map(|place| (key(x.get(place)), place));
        // Places are below 2^31, so one number orders by key and then by place.
        let turn = if self.last { 0 } else { u32::MAX };
        let rank =
            |(key, place): (i32, usize)| i64::from(key) << 32 | i64::from(place as u32 ^ turn);
        (lanes.chain(rest).map(rank).fold(i64::MIN, i64::max) as u32 ^ turn) as usize
    }

    fn lines<T: Element>(
        &self,
        memory: &Memory,
        operands: &[Operand],
        rows: Range<usize>,
        key: impl Fn(T) -> i32,
    ) {
        let (values, places) = (
            memory.write(&operands[0], 0).cast::<T>(),
            memory.write(&operands[1], 0).cast::<i64>(),
        );
        let (key, mut leaders) = (|x| key(x) ^ self.flip, [(0, 0); MOST]);
        let leaders = &mut leaders[..self.count];
        for row in rows {
            let (x, mut found) = (memory.read(&operands[2], 0).cast::<T>().skip(row * self.len), 0);
            if self.count == 1 {
                let place = self.best(x, key);
                values.set(row, x.get(place));
                places.set(row, place as i64);
                continue;
            }
            for first in (0..self.len).step_by(BLOCK) {
                // The last block reads on into slack, which at worst sends it the slow way.
                let (keys, bar) = (x.load::<BLOCK>(first).map(key), leaders[self.count - 1].0);
                if found == self.count && !keys.iter().fold(false, |any, &key| any | (key >= bar)) {
                    continue;
                }
                for (key, position) in keys.into_iter().zip(first..self.len) {
                    let mut place = found;
                    while place > 0
                        && (key > leaders[place - 1].0
                            || (self.last && key == leaders[place - 1].0))
                    {
                        if place < self.count {
                            leaders[place] = leaders[place - 1];
                        }
                        place -= 1;
                    }
                    if place < self.count {
                        (leaders[place], found) = ((key, position), self.count.min(found + 1));
                    }
                }
            }
            for (&(_, position), at) in leaders.iter().zip(row * self.count..) {
                values.set(at, x.get(position));
                places.set(at, position as i64);
            }
        }
    }
}

impl Kernel for Ranking {
    fn run(&self, memory: &Memory, operands: &[Operand], rows: Range<usize>) {
        match self.floats {
            true => self.lines(memory, operands, rows, float_key),
            false => self.lines::<u8>(memory, operands, rows, i32::from),
        }
    }
}
