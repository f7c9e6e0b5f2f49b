//! What several fuzz targets need.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Instant;

use burst_protocol::{Datum, frame};
use burst_server::{Config, Limits, Server, WaitPolicy};
use burst_tests::mock::Peer;
use burst_tests::{PATIENCE, models};

static SERVER: LazyLock<Server> = LazyLock::new(|| {
    let limits = Limits { mapped_bytes: 4 << 20, ..Limits::default() };
    let (backends, wait) = (vec![Arc::new(models::Toy::default()) as _], WaitPolicy::Sleep);
    let server = Server::new(Config { backends, wait, limits, ..Config::default() });
    models::serve_all(&server);
    server
});

/// Lets `play` be a client of a server in this process, and checks that it leaves nothing behind.
pub fn as_client(play: impl FnOnce(Peer)) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let connection = thread::spawn(|| SERVER.serve_connection(theirs));
    play(Peer::client(ours));
    let _ = connection.join().unwrap();
    let left = Instant::now();
    while SERVER.report().bursts > 0 {
        assert!(left.elapsed() < 10 * PATIENCE, "a burst has outlived its client");
        thread::yield_now();
    }
}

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
