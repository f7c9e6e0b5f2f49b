//! Calls that do not block: several at once, futures, `epoll`, and their buffers.

use std::thread;

use burst_client::{Buffer, DataType, Deadline, Error, Execution, Request};
use burst_tests::gate::{Gate, Order};
use burst_tests::{PATIENCE, eventually, ms};
use futures_lite::future::{block_on, poll_once, zip};

use crate::support::*;

fn submit(execution: &mut Execution, word: u32) {
    execution.set_input("x", &[word; 4]).unwrap();
    execution.submit().unwrap();
}

#[test]
fn calls_run_in_order_and_can_be_collected_in_any() {
    let server = server();
    let (burst, gate) = (server.burst("gated_sum"), Gate::new(Order::Wait));
    let mut executions = Vec::from_iter((0..16).map(|_| gate.execution(&burst)));
    executions.iter_mut().for_each(|execution| submit(execution, 1));
    let mut last = burst.submit(gate.request(&[100; 4])).unwrap();
    assert!(!executions[0].poll().unwrap() && last.try_finish().unwrap().is_none());

    gate.set(Order::Pass);
    for index in [7, 15, 0, 8, 3] {
        executions[index].wait().unwrap();
        assert_eq!(executions[index].output::<u32>("y").unwrap(), [index as u32 + 1; 4]);
    }
    assert_eq!(last.wait().unwrap().values::<u32>("y").unwrap(), [116; 4]);
    assert_error!(last.wait(), Error::NoResult);
    assert!(executions.iter_mut().all(|execution| execution.poll().unwrap()));
}

#[test]
fn calls_submitted_together_wake_a_sleeping_server_and_fail_alone() {
    let server = server();
    let (burst, gate) = (server.burst("gated_sum"), Gate::new(Order::Pass));
    thread::sleep(ms(20));
    let requests = vec![gate.request(&[1; 4]), Request::new(), gate.request(&[2; 4])];
    let outcomes = burst.submit_all(requests).unwrap().into_iter().map(|pending| {
        pending.ok().map(|mut pending| pending.wait().unwrap().values::<u32>("y").unwrap()[0])
    });
    assert_eq!(Vec::from_iter(outcomes), [Some(1), None, Some(3)]);
}

#[test]
fn a_full_ring_is_an_error_of_its_own_that_passes() {
    let server = server();
    let burst = server.model("gated").burst_with(&rings_of(2, 1)).unwrap();
    let gate = Gate::new(Order::Wait);
    let [mut first, mut second, mut third] = [(); 3].map(|()| gate.execution(&burst));
    submit(&mut first, 1);
    submit(&mut second, 2);
    assert_error!(third.submit(), Error::QueueFull);
    gate.set(Order::Pass);
    second.wait().unwrap();
    third.run().unwrap();
    first.wait().unwrap();
    assert_eq!(first.output::<u32>("y").unwrap(), [2; 4]);
}

#[test]
fn an_executions_buffers_cannot_be_reached_in_flight() {
    let server = server();
    let gate = Gate::new(Order::Wait);
    let mut execution = gate.execution(&server.burst("gated"));
    assert_error!(execution.output::<u32>("y"), Error::NoResult);
    assert_error!(execution.poll(), Error::NoResult);
    submit(&mut execution, 1);
    assert_error!(execution.input_mut::<u32>("x"), Error::InFlight);
    assert_error!(execution.output::<u32>("y"), Error::InFlight);
    assert_error!(execution.submit(), Error::InFlight);
    assert_error!(execution.run(), Error::InFlight);
    gate.set(Order::Fail);
    assert_error!(execution.wait(), Error::Failed { .. });
    assert_error!(execution.output::<u32>("y"), Error::NoResult);
    assert_eq!(execution.input_mut::<u32>("x").unwrap(), [1; 4]);
}

#[test]
fn a_forgotten_call_never_shares_memory_with_a_slice() {
    let server = server();
    let (burst, gate) = (server.burst("gated_sum"), Gate::new(Order::Wedge));
    let [mut x, mut y] = [(); 2].map(|()| Buffer::from_tensor(&list(&[1u32; 4])).unwrap());
    std::mem::forget(burst.submit(gate.partial_request().input(&x).output(&mut y)).unwrap());
    gate.await_entries(1);
    assert_error!(y.values::<u32>(), Error::InFlight);
    assert_error!(burst.execute(gate.partial_request().input(&y).output(&mut x)), Error::InFlight);

    let (new_x, new_y) = (x.values_mut::<u32>().unwrap(), y.values_mut::<u32>().unwrap());
    new_x.fill(50);
    new_y.fill(60);
    gate.set(Order::Pass);
    let total = burst.execute(gate.request(&[0; 4])).unwrap();
    assert_eq!(total.values::<u32>("y").unwrap(), [1; 4], "it read the new input");
    assert_eq!(new_y, [60; 4], "it wrote the new output");
}

#[test]
fn futures_share_a_burst_and_are_woken_by_their_replies() {
    let server = server();
    let (burst, gate) = (server.burst("gated"), Gate::new(Order::Wait));
    let mut execution = gate.execution(&burst);
    let calls = zip(burst.submit(gate.request(&[1; 4])).unwrap(), execution.run_async());
    let (outputs, ran) = thread::scope(|scope| {
        let task = scope.spawn(|| block_on(calls));
        gate.await_entries(1);
        gate.set(Order::Pass);
        task.join().unwrap()
    });
    ran.unwrap();
    assert_eq!(outputs.unwrap().values::<u32>("y").unwrap(), [2; 4]);
    assert_eq!(execution.output::<u32>("y").unwrap(), [1; 4]);
}

#[test]
fn futures_on_several_threads_lose_no_wake_up() {
    let server = server();
    let burst = server.burst("add_one");
    let executions = [(); 3].map(|()| burst.execution().unwrap());
    thread::scope(|scope| {
        for mut execution in executions {
            scope.spawn(move || {
                for word in 0..300u32 {
                    execution.set_input(0, &[word; 4]).unwrap();
                    let deadline = Deadline::after(PATIENCE);
                    while let Err(Error::Busy) = execution.submit_until(deadline) {
                        thread::yield_now();
                    }
                    block_on(execution.finished()).unwrap();
                    assert!(!deadline.has_passed(), "only the deadline woke it");
                    assert_eq!(execution.output::<u32>(0).unwrap(), [word + 1; 4]);
                }
            });
        }
    });
}

#[test]
fn a_future_ends_at_its_deadline_and_a_dropped_one_can_be_resumed() {
    let server = server();
    let (burst, gate) = (server.burst("gated"), Gate::new(Order::Wedge));
    let mut execution = gate.execution(&burst);
    assert!(block_on(poll_once(execution.run_async())).is_none());
    let late = burst.submit(gate.request(&[0; 4]).timeout(ms(200)));
    assert_error!(late.and_then(block_on), Error::DeadlineMissed { .. });
    gate.set(Order::Pass);
    block_on(execution.finished()).unwrap();
}

#[test]
fn the_descriptor_signals_a_reply_and_then_the_servers_death() {
    let mut server = server();
    let (burst, gate) = (server.burst("gated"), Gate::new(Order::Wait));
    let (readiness, mut execution) = (burst.readiness().unwrap(), gate.execution(&burst));
    for word in 0..3 {
        gate.set(Order::Wait);
        submit(&mut execution, word);
        assert!(readiness.arm().unwrap() && !is_readable(&readiness, ms(20)));
        gate.set(Order::Pass);
        assert!(is_readable(&readiness, PATIENCE) && execution.poll().unwrap());
    }
    submit(&mut execution, 0);
    eventually(false, || readiness.arm().unwrap());
    assert!(execution.poll().unwrap(), "a reply that came before the arming is not lost");

    assert!(readiness.arm().unwrap());
    server.process.kill();
    assert!(is_readable(&readiness, PATIENCE));
    eventually(true, || matches!(readiness.arm(), Err(Error::ServerDied)));
}

#[test]
fn any_number_of_calls_run_at_once_on_one_model() {
    let server = server();
    let model = server.model("gated");
    let gates = [(); 24].map(|()| Gate::new(Order::Wait));
    let calls = gates.each_ref().map(|gate| model.submit(gate.request(&[1; 4])).unwrap());
    gates.iter().for_each(|gate| gate.await_entries(1));
    for (gate, mut call) in gates.iter().zip(calls).rev() {
        gate.set(Order::Pass);
        assert_eq!(call.wait().unwrap().values::<u32>("y").unwrap(), [2; 4]);
    }
    eventually(16, || server.report().bursts);
}

#[test]
fn one_buffer_may_feed_several_calls_at_once() {
    let server = server();
    let (model, x) = (server.model("add_one"), Buffer::new(DataType::U32, &[4]).unwrap());
    for mut call in [(); 3].map(|()| model.submit(Request::new().input(&x)).unwrap()) {
        assert_eq!(call.wait().unwrap().values::<u32>(0).unwrap(), [1; 4]);
    }
}
