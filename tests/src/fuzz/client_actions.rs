//! Any sequence of a client's actions gets valid replies, and leaves nothing in the server.

use crate::mock::script;

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    super::as_client(|peer| {
        script::play(peer, bytes);
    });
}
