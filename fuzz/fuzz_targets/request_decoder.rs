//! Any datums are refused, or are the one encoding of the request that they decode to.
#![no_main]

use burst_protocol::request::{self, Request};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let packet = burst_fuzz::packet(bytes);
    let (mut decoded, mut encoded) = (Request::default(), Vec::new());
    if let Ok(command) = request::decode(&packet, &mut decoded) {
        request::encode(request::sequence(&packet), command, &decoded, &mut encoded).unwrap();
        assert_eq!(encoded, packet);
    }
    let Request { inputs, outputs, pools, hints, .. } = decoded;
    let reserved = inputs.capacity() + outputs.capacity() + pools.capacity() + hints.capacity();
    assert!(reserved <= 16 + 2 * packet.len(), "storage must follow the packet, not its counts");
});
