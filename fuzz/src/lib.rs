//! Turns a fuzzer's bytes into what several targets need.

use burst_protocol::{Datum, frame};

/// Reads bytes as datums. An odd first byte repairs the framing and the header's size, which lets
/// most mutations reach the checks behind those two.
pub fn packet(bytes: &[u8]) -> Vec<Datum> {
    let Some((mode, bytes)) = bytes.split_first() else { return Vec::new() };
    let mut packet = Vec::from_iter(Datum::from_bytes(bytes));
    let len = packet.len() as u64;
    if mode % 2 == 1 && len > 0 {
        packet[0].first = packet[0].first >> 32 << 32 | len;
        frame(&mut packet);
    }
    packet
}
