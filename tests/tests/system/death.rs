//! Either side ending at any moment.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use burst_client::{ConnectOptions, Error, Fences, Result, Status};
use burst_tests::gate::{Gate, Order};
use burst_tests::server::TestServer;
use burst_tests::workload::Workload;
use burst_tests::{PATIENCE, eventually, ms};
use futures_lite::future::block_on;

use crate::support::*;

/// Blocks a call on every path, applies `end`, and returns the errors.
fn errors_of_blocked_calls(
    server: &mut TestServer,
    end: impl FnOnce(&mut TestServer, &burst_client::Device),
) -> Vec<Error> {
    let device = server.device();
    let (model, gate) = (device.open("gated").unwrap(), Gate::new(Order::Wedge));
    let gates = [(); 5].map(|()| Gate::new(Order::Wedge));
    let request =
        |index: usize| gates[index].request(&[0; 4]).deadline(burst_client::Deadline::NEVER);
    let (unsignalled, _signal) = rustix::pipe::pipe().unwrap();
    let fences = Fences { wait_for: vec![unsignalled], timeout_after: None };
    let fenced = model.submit_fenced(gate.request(&[0; 4]), fences).unwrap();
    thread::scope(|scope| {
        let calls: [thread::ScopedJoinHandle<Result<()>>; 6] = [
            scope.spawn(|| model.execute(request(0)).map(drop)),
            scope.spawn(|| block_on(model.submit(request(1))?).map(drop)),
            scope.spawn(|| model.submit_fenced(request(2), Fences::default())?.wait().map(drop)),
            scope.spawn(|| model.burst()?.execute(request(3)).map(drop)),
            scope.spawn(|| gates[4].execution(&model.burst()?).run()),
            scope.spawn(|| fenced.wait().map(drop)),
        ];
        gates.iter().for_each(|gate| gate.await_entries(1));
        end(server, &device);
        calls.map(|call| call.join().unwrap().unwrap_err()).into()
    })
}

#[test]
fn a_killed_server_ends_every_wait() {
    let errors = errors_of_blocked_calls(&mut server(), |server, _| {
        server.process.kill();
    });
    assert!(errors.iter().all(|error| matches!(error, Error::ServerDied)), "{errors:?}");
}

#[test]
fn closing_a_device_ends_every_wait_and_spares_the_server() {
    let mut server = server();
    let errors = errors_of_blocked_calls(&mut server, |_, device| device.close());
    assert!(errors.iter().all(|error| error.status() == Status::DeadObject), "{errors:?}");
    assert_serves(&server);
}

#[test]
fn death_is_final_for_every_handle() {
    let mut server = server();
    let device = server.device();
    let model = device.open("shout").unwrap();
    let burst = model.burst().unwrap();
    server.restart();
    for _ in 0..2 {
        assert_error!(burst.run_bytes(b""), Error::ServerDied);
        assert_error!(burst.reset(), Error::ServerDied);
        assert_error!(model.burst(), Error::ServerDied);
        assert_error!(device.report(), Error::ServerDied);
    }
}

#[test]
fn a_reply_sent_before_the_death_still_counts() {
    let mut server = server();
    let burst = server.burst("add_one");
    let [mut first, mut second] = [(); 2].map(|()| burst.execution().unwrap());
    first.submit().unwrap();
    second.submit().unwrap();
    eventually(2, || server.report().counters.calls);
    server.process.kill();
    first.wait().unwrap();
    assert_eq!(first.output::<u32>(0).unwrap(), [1; 4]);
}

#[test]
fn a_server_killed_at_random_moments_gives_errors_and_never_wrong_answers() {
    let (mut server, mut random) = (server(), fastrand::Rng::with_seed(1));
    let mut delays = Vec::new();
    for seed in 0..count("BURST_TEST_KILLS", 25) {
        let socket = server.socket.clone();
        let worker = thread::spawn(move || {
            let work = || -> Result<()> {
                let options = ConnectOptions { timeout: Duration::ZERO, reconnect: false };
                let mut workload = Workload::new(options.connect(socket)?, seed)?;
                loop {
                    workload.step()?;
                    thread::sleep(Duration::from_micros(seed % 2 * 500));
                }
            };
            (work().unwrap_err(), Instant::now())
        });
        thread::sleep(Duration::from_micros(random.u64(0..30_000)));
        let killed = Instant::now();
        server.process.kill();
        let (error, noticed) = worker.join().unwrap();
        assert!(matches!(error, Error::ServerDied | Error::Connect { .. }), "{error:?}");
        delays.push(noticed.duration_since(killed));
        server.restart();
    }
    delays.sort();
    let (median, worst) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("from the kill to the error: median {median:?}, worst {worst:?}");
    assert!(worst < PATIENCE);
}

#[test]
fn clients_killed_at_random_moments_disturb_nobody_and_leave_nothing() {
    let (server, mut random) = (server(), fastrand::Rng::with_seed(2));
    let (baseline, done) = (server.baseline(), AtomicBool::new(false));
    let mut workload = Workload::new(server.device(), 0).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                workload.step().unwrap();
                thread::sleep(ms(5));
            }
        });
        for seed in 0..count("BURST_TEST_KILLS", 25) {
            let role = if seed % 5 == 4 { "full_rings" } else { "work" };
            let mut victim = client(&server, &[role, &seed.to_string()]);
            thread::sleep(Duration::from_micros(random.u64(0..40_000)));
            if victim.kill().code().is_some() {
                done.store(true, Relaxed);
                panic!("a client failed: {}", victim.line());
            }
        }
        done.store(true, Relaxed);
    });
    drop(workload);
    eventually(baseline, || server.process.usage());
    assert_eq!(server.report().prepared_models, 0);
}

#[test]
fn a_client_that_dies_with_both_rings_full_leaves_nothing() {
    let server = server();
    let baseline = server.baseline();
    let mut victim = client(&server, &["full_rings"]);
    assert_eq!(victim.line(), "full");
    victim.kill();
    eventually(baseline, || server.process.usage());
}

#[test]
fn a_client_may_exit_while_its_call_is_blocked() {
    let server = server();
    let baseline = server.baseline();
    let mut client = client(&server, &["exit_while_blocked"]);
    assert!(client.line().is_empty() && client.exit_status().success());
    eventually(baseline, || server.process.usage());
}

#[test]
fn work_for_a_dead_client_stops() {
    let server = server();
    let mut client = client(&server, &["endless_loop"]);
    assert_eq!(client.line(), "sent");
    eventually(1, || server.report().slots);
    let killed = Instant::now();
    client.kill();
    eventually(0, || server.report().bursts);
    assert!(killed.elapsed() < burst_model::MAX_LOOP_TIMEOUT / 2, "the loop ran to its timeout");
}

#[test]
fn a_short_soak_ends_with_no_wrong_answer_and_no_growth() {
    let output = helper().args(["soak", "2", "4"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.stdout.ends_with(b"no wrong answers, and no growth\n"));
}
