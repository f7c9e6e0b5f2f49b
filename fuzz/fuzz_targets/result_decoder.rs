//! Any datums are refused, or are the one encoding of the reply that they decode to.
#![no_main]

use burst_protocol::Status;
use burst_protocol::result::Reply;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let packet = burst_fuzz::packet(bytes);
    let (mut reply, mut encoded) = (Reply::default(), Vec::new());
    if let Ok(sequence) = reply.decode(&packet) {
        reply.encode(sequence, &mut encoded);
        assert_eq!(encoded, packet);
        if let Some(timing) = reply.timing {
            assert!(reply.status == Status::Success && timing.on_device <= timing.in_driver);
        }
    }
    let reserved = reply.shapes.capacity() + reply.message.capacity() / 16;
    assert!(reserved <= 8 + 2 * packet.len(), "storage must follow the packet, not its counts");
});
