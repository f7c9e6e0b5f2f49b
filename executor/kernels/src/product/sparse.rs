//! Finds the zeros in a row of floats, as a ReLU leaves them.
//!
//! A product with one row is bound by reading its weights, and those that meet a zero can stay unread.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use burst_view::View;

use crate::math::abs;
use crate::simd::{Isa, Simd, with_simd};

/// The longest row that is searched.
pub(super) const DEEPEST: usize = 2048;

/// The offsets of the floats that are not zero, unless too few are zero to make up for jumping about.
#[inline]
pub(super) fn nonzero_words<'a>(
    isa: Isa,
    row: View<u8>,
    len: usize,
    room: &'a mut MaybeUninit<[u32; DEEPEST]>,
) -> Option<&'a [u32]> {
    let whole = len / isa.lanes();
    let zeros = with_simd!(isa, |s| {
        let mut zeros = s.zero();
        for at in 0..whole {
            let size = abs(s, s.load(row, at * isa.bytes));
            zeros = s.if_less(size, s.splat(f32::MIN_POSITIVE), s.add(zeros, s.splat(1.0)), zeros);
        }
        s.sum_lanes(zeros)
    });
    (len <= DEEPEST && 3 * zeros as usize >= len).then_some(())?;
    let (list, mut count) = (room.as_mut_ptr().cast::<u32>(), 0);
    for (at, bits) in row.cast::<u32>().slice(0..len).iter().enumerate() {
        // SAFETY: `count` is at most `at`, which is below `DEEPEST`.
        unsafe { list.add(count).write(4 * at as u32) };
        count += usize::from(bits << 1 != 0);
    }
    // SAFETY: so many have been written.
    Some(unsafe { std::slice::from_raw_parts(list, count) })
}
