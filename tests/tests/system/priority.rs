//! One user's models against each other, on a server with one core.

use burst_client::{Burst, Error, PrepareOptions, Priority};
use burst_tests::gate::{Gate, Order};
use burst_tests::server::TestServer;
use burst_tests::{eventually, ms};

use crate::support::*;

fn burst_at(server: &TestServer, priority: Priority) -> Burst {
    let options = PrepareOptions { priority, ..PrepareOptions::default() };
    server.device().open_with("gated", &options).unwrap().burst().unwrap()
}

#[test]
fn a_call_starts_only_when_no_more_urgent_one_needs_the_core() {
    let server = server_with(&["cores=1"]);
    let ranked = [Priority::High, Priority::Medium, Priority::Low];
    for (urgent, other) in [(0, 1), (0, 2), (1, 2)] {
        let [urgent, other] = [urgent, other].map(|rank| burst_at(&server, ranked[rank]));
        let (busy, open) = (Gate::new(Order::Wait), Gate::new(Order::Pass));
        let mut first = urgent.submit(busy.request(&[0; 4])).unwrap();
        busy.await_entries(1);
        assert_error!(
            other.execute(open.request(&[0; 4]).timeout(ms(50))),
            Error::DeadlineMissed { .. }
        );
        let mut second = other.submit(open.request(&[0; 4])).unwrap();
        assert_eq!(open.entries(), 0);
        busy.set(Order::Pass);
        first.wait().and(second.wait()).unwrap();
        assert_eq!(open.entries(), 1);
    }
}

#[test]
fn an_urgent_call_never_waits_for_another() {
    let server = server_with(&["cores=1"]);
    let bursts =
        [Priority::Low, Priority::High, Priority::High].map(|level| burst_at(&server, level));
    let gates = [(); 3].map(|()| Gate::new(Order::Wedge));
    let mut calls = Vec::new();
    for (burst, gate) in bursts.iter().zip(&gates) {
        calls.push(burst.submit(gate.request(&[0; 4])).unwrap());
        eventually(1, || gate.entries());
    }
}
