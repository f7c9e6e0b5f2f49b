//! Many clients with random sizes and rates, killed at random, against one server.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use burst_client::Request;
use burst_tests::process::Process;
use burst_tests::server::TestServer;
use burst_tests::{eventually, ms};

const ROUNDS: u32 = 5;
/// How far the bytes in use may rise after the first round, as tables reach their largest size.
const HEAP_SLACK: u64 = 16 << 10;
/// How far resident memory may, with the allocator's own reserves.
const RESIDENT_SLACK: u64 = 4 << 20;

/// Panics on a wrong answer, a failed call, or anything left in the server after a round.
pub fn run(seconds: f64, clients: usize) {
    let helper = || Command::new(std::env::current_exe().unwrap());
    let server = TestServer::start(helper(), &[]);
    let baseline = server.baseline();
    let (mut random, mut kills, mut first) = (fastrand::Rng::with_seed(0), 0, None);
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
        let (report, resident) = (server.report(), server.process.memory("RssAnon"));
        let outputs = server.model("heap_in_use").execute(Request::new()).unwrap();
        let (calls, heap) = (report.counters.calls, outputs.values::<u64>(0).unwrap()[0]);
        println!(
            "round {round}: {calls} calls, {kills} kills, {heap} bytes in use, {} KiB resident, {baseline:?}",
            resident >> 10
        );
        assert!(report.ready && report.mapped_bytes == 0 && report.prepared_models == 0);
        let (first_heap, first_resident) = *first.get_or_insert((heap, resident));
        assert!(heap <= first_heap + HEAP_SLACK, "memory has leaked");
        assert!(resident <= first_resident + RESIDENT_SLACK, "the heap has grown");
    }
    println!("no wrong answers, and no growth");
}
