//! Any datums are refused, or are the one encoding of the reply that they decode to.

use burst_protocol::Status;
use burst_protocol::result::Reply;

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    let packet = super::packet(bytes);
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
}
