//! FarmHash's `Fingerprint64`, which LSH projection is defined by.
//!
//! The `farmhash` crate gives other values when the length is a multiple of 64.

use std::num::Wrapping;

type Word = Wrapping<u64>;

const K0: Word = Wrapping(0xc3a5_c85c_97cb_3127);
const K1: Word = Wrapping(0xb492_b66f_be98_f273);
const K2: Word = Wrapping(0x9ae1_6a3b_2f90_404f);

fn little_endian(bytes: &[u8]) -> Word {
    Wrapping(bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
}

fn rotate(x: Word, bits: u32) -> Word {
    Wrapping(x.0.rotate_right(bits))
}

fn fold(x: Word) -> Word {
    x ^ (x >> 47)
}

fn mix(u: Word, v: Word, factor: Word) -> Word {
    fold((v ^ fold((u ^ v) * factor)) * factor) * factor
}

/// The fingerprint of at least four bytes.
pub fn fingerprint64(bytes: &[u8]) -> u64 {
    let (len, size) = (bytes.len(), Wrapping(bytes.len() as u64));
    let word = |at: usize| little_endian(&bytes[at..at + 8]);
    let factor = K2 + size + size;
    let hash = match len {
        ..8 => {
            let (head, tail) = (little_endian(&bytes[..4]), little_endian(&bytes[len - 4..]));
            mix(size + (head << 3), tail, factor)
        }
        8..=16 => {
            let (a, b) = (word(0) + K2, word(len - 8));
            mix(rotate(b, 37) * factor + a, (rotate(a, 25) + b) * factor, factor)
        }
        17..=64 => {
            let (a, b) = (word(0) * if len <= 32 { K1 } else { K2 }, word(8));
            let c = word(len - 8) * factor;
            let y = rotate(a + b, 43) + rotate(c, 30) + word(len - 16) * K2;
            let z = mix(y, a + rotate(b + K2, 18) + c, factor);
            if len <= 32 {
                return z.0;
            }
            let (e, f) = (word(16) * factor, word(24));
            let (g, h) = ((y + word(len - 32)) * factor, (z + word(len - 24)) * factor);
            mix(rotate(e + f, 43) + rotate(g, 30) + h, e + rotate(f + a, 18) + g, factor)
        }
        _ => long(bytes),
    };
    hash.0
}

#[derive(Default)]
struct State {
    x: Word,
    y: Word,
    z: Word,
    v: [Word; 2],
    w: [Word; 2],
}

impl State {
    fn absorb(&mut self, block: &[u8], factor: Word, weight: Word) {
        let words: [Word; 8] = std::array::from_fn(|at| little_endian(&block[8 * at..][..8]));
        let half = |words: &[Word], a: Word, b: Word| {
            let (first, sum) = (a + words[0], a + words[0] + words[1] + words[2]);
            [sum + words[3], rotate(b + first + words[3], 21) + rotate(sum, 44) + first]
        };
        let Self { x, y, z, v, w } = *self;
        let x = (rotate(x + y + v[0] + words[1], 37) * factor) ^ (w[1] * weight);
        let y = rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5];
        let z = rotate(z + w[0], 33) * factor;
        let (v, w) =
            (half(&words[..4], v[1] * factor, x + w[0]), half(&words[4..], z + w[1], y + words[2]));
        *self = Self { x: z, y, z: x, v, w };
    }
}

fn long(bytes: &[u8]) -> Word {
    let (seed, offset) = (Wrapping(81), Wrapping(113));
    let (x, y) = (seed * K2 + little_endian(&bytes[..8]), seed * K1 + offset);
    let mut state = State { x, y, z: fold(y * K2 + offset) * K2, ..State::default() };
    let blocks = bytes[..bytes.len() - 1].chunks_exact(64);
    let rest = Wrapping(blocks.remainder().len() as u64);
    blocks.for_each(|block| state.absorb(block, K1, Wrapping(1)));
    let factor = K1 + ((state.z & Wrapping(0xff)) << 1);
    state.v[0] += state.w[0] + rest;
    state.w[0] += rest + state.v[0];
    state.absorb(&bytes[bytes.len() - 64..], factor, Wrapping(9));
    let State { x, y, z, v, w } = state;
    mix(mix(v[0], w[0], factor) + fold(y) * K0 + z, mix(v[1], w[1], factor) + x, factor)
}

#[cfg(test)]
mod tests {
    /// The expected values come from Google's C++ FarmHash, through PyPI's `cityhash` 0.4.
    #[test]
    fn each_length_class_matches_farmhash() {
        let expected = [
            (4, 0xefc8_3e8c_71df_5af5),
            (7, 0x1faf_a9ed_d289_ae25),
            (8, 0xd442_a22f_eec8_439a),
            (16, 0x0db0_c6c6_cfc9_cc97),
            (17, 0x33fc_e0be_f0c3_17a9),
            (32, 0x3ff7_80b3_3fa8_801a),
            (33, 0x9a5b_1c0f_f4a3_8467),
            (64, 0x111f_a872_3e25_adca),
            (65, 0x0366_ab60_67b5_70b1),
            (128, 0xce22_f72c_75b9_2bbf),
            (200, 0x723d_3955_8222_6c57),
        ];
        for (len, fingerprint) in expected {
            let bytes: Vec<u8> = (0..len).map(|at| (at * 7 + 1) as u8).collect();
            assert_eq!(super::fingerprint64(&bytes), fingerprint, "{len} bytes");
        }
    }
}
