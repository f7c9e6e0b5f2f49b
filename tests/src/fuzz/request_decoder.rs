//! Any datums are refused, or are the one encoding of the request that they decode to.

use burst_protocol::request::{self, Request};

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    let packet = super::packet(bytes);
    let (mut decoded, mut encoded) = (Request::default(), Vec::new());
    if let Ok(command) = request::decode(&packet, &mut decoded) {
        request::encode(request::sequence(&packet), command, &decoded, &mut encoded).unwrap();
        assert_eq!(encoded, packet);
    }
    let Request { inputs, outputs, pools, hints, .. } = decoded;
    let reserved = inputs.capacity() + outputs.capacity() + pools.capacity() + hints.capacity();
    assert!(reserved <= 16 + 2 * packet.len(), "storage must follow the packet, not its counts");
}
