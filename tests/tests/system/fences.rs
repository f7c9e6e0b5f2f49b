//! Calls that wait for descriptors and signal one.

use std::os::fd::{AsFd, OwnedFd};

use burst_client::{Error, Fences, Memory, Request, Status};
use burst_tests::gate::{Gate, Order};
use burst_tests::{PATIENCE, eventually, ms};
use rustix::event::{EventfdFlags, eventfd};
use rustix::pipe::pipe;

use crate::support::*;

fn after(fences: &[&dyn AsFd]) -> Fences {
    let wait_for = fences.iter().map(|fence| fence.as_fd().try_clone_to_owned().unwrap()).collect();
    Fences { wait_for, timeout_after: None }
}

fn signal(fence: &OwnedFd) {
    rustix::io::write(fence, &1u64.to_ne_bytes()).unwrap();
}

#[test]
fn a_call_waits_for_every_fence_and_reports_both_timings() {
    let server = server();
    let (model, gate) = (server.model("gated"), Gate::new(Order::Pass));
    let (event, (reader, writer)) = (eventfd(0, EventfdFlags::CLOEXEC).unwrap(), pipe().unwrap());
    let x = Memory::new(16).unwrap();
    let request = gate.partial_request().input(&x).output(burst_client::Output::RETURNED);
    let call = model.submit_fenced(request.measure(true), after(&[&event, &reader])).unwrap();
    signal(&event);
    assert!(!is_readable(&call, ms(50)) && gate.entries() == 0);

    x.write(0, &[5u32; 4]).unwrap();
    signal(&writer);
    assert!(is_readable(&call, PATIENCE));
    let done = call.wait().unwrap();
    assert_eq!(done.outputs.values::<u32>("y").unwrap(), [6; 4]);
    let (fenced, launched) = (done.outputs.timing().unwrap(), done.timing_since_launch.unwrap());
    assert!(fenced.on_device <= launched.on_device);
    assert!(fenced.in_driver + ms(50) <= launched.in_driver);
}

#[test]
fn one_calls_fence_starts_the_next_even_if_its_handle_is_dropped() {
    let server = server();
    let (model, memory) = (server.model("add_one"), Memory::new(48).unwrap());
    let [a, b, c] = [0, 16, 32].map(|start| memory.region(start..start + 16));
    let (start, starter) = pipe().unwrap();
    let first = model.submit_fenced(Request::new().input(&a).output(&b), after(&[&start])).unwrap();
    let second =
        model.submit_fenced(Request::new().input(&b).output(&c), after(&[&first])).unwrap();
    drop(first);
    signal(&starter);
    second.wait().unwrap();
    assert_eq!(words_in(&memory), [[0; 4], [1; 4], [2; 4]].concat());
}

#[test]
fn a_failure_passes_down_the_chain() {
    let server = server();
    let (model, failing, open) =
        (server.model("gated"), Gate::new(Order::Fail), Gate::new(Order::Pass));
    let first = model.submit_fenced(failing.request(&[0; 4]), Fences::default()).unwrap();
    let second = model.submit_fenced(open.request(&[0; 4]), after(&[&first])).unwrap();
    assert!(!is_readable(&second, PATIENCE));
    assert_fails(first.wait(), Status::GeneralFailure, "ordered to fail");
    assert_fails(second.wait(), Status::GeneralFailure, "fence");
    assert_eq!(open.entries(), 0);
}

#[test]
fn an_invalid_request_is_refused_at_once_without_a_fence() {
    let server = server();
    let ((reader, _writer), short) = (pipe().unwrap(), Memory::new(3).unwrap());
    let model = server.model("add_one");
    assert_invalid(model.submit_fenced(Request::new().input(&short), after(&[&reader])), "3 bytes");
}

#[test]
fn the_timeout_counts_from_the_last_fence_and_the_deadline_from_the_start() {
    let server = server();
    let (model, gate) = (server.model("gated"), Gate::new(Order::Wait));
    let (reader, writer) = pipe().unwrap();
    let never = model.submit_fenced(gate.request(&[0; 4]).timeout(ms(100)), after(&[&reader]));
    assert_error!(never.and_then(|call| call.wait()), Error::DeadlineMissed { .. });

    let fences = Fences { timeout_after: Some(ms(500)), ..after(&[&reader]) };
    let call =
        model.submit_fenced(gate.request(&[0; 4]).deadline(burst_client::Deadline::NEVER), fences);
    std::thread::sleep(ms(500));
    signal(&writer);
    eventually(1, || gate.entries());
    assert_error!(call.unwrap().wait(), Error::DeadlineMissed { persistent: false });
}
