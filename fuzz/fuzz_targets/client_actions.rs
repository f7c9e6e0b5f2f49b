//! Any sequence of a client's actions gets valid replies, and leaves nothing in the server.
#![no_main]

use burst_tests::mock::script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    burst_fuzz::as_client(|peer| {
        script::play(peer, bytes);
    });
});
