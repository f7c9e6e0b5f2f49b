//! Many clients with random sizes and rates, killed at random, against one server.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use burst_tests::process::Process;
use burst_tests::server::TestServer;
use burst_tests::{eventually, ms};

const ROUNDS: u32 = 5;
/// How far the allocator's own reserves may move between rounds.
const HEAP_SLACK: u64 = 32 << 20;

/// Panics on a wrong answer, a failed call, or anything left in the server after a round.
pub fn run(seconds: f64, clients: usize) {
    let helper = || Command::new(std::env::current_exe().unwrap());
    let server = TestServer::start(helper(), &[]);
    let baseline = server.baseline();
    let (mut random, mut kills, mut first_heap) = (fastrand::Rng::with_seed(0), 0, None);
    let start_client = |seed: u64| {
        Process::start(helper().arg("client").arg(&server.socket).args(["work", &seed.to_string()]))
    };
    let mut end_client = |mut client: Process| {
        let status = client.kill();
        assert_eq!(status.signal(), Some(libc::SIGKILL), "a client failed: {}", client.line());
        kills += 1;
        kills
    };
    for round in 1..=ROUNDS {
        let end = Instant::now() + Duration::from_secs_f64(seconds) / ROUNDS;
        let mut running = Vec::from_iter((0..clients).map(|_| start_client(random.u64(..))));
        while Instant::now() < end {
            std::thread::sleep(ms(random.u64(0..200)));
            end_client(running.swap_remove(random.usize(0..clients)));
            running.push(start_client(random.u64(..)));
        }
        let kills = running.into_iter().map(&mut end_client).last().unwrap_or(0);

        eventually(baseline, || server.process.usage());
        let (report, heap) = (server.report(), server.process.memory("RssAnon"));
        let calls = report.counters.calls;
        println!("round {round}: {calls} calls, {kills} kills, {} KiB, {baseline:?}", heap >> 10);
        assert!(report.ready && report.mapped_bytes == 0 && report.prepared_models == 0);
        assert!(heap <= *first_heap.get_or_insert(heap) + HEAP_SLACK, "the heap has grown");
    }
    println!("no wrong answers, and no growth");
}
