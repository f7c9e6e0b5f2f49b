//! Blocking calls on a burst: the common cases, their mistakes, and packets too large for a ring.

use std::thread;

use burst_client::{
    Buffer, ConnectOptions, DataType, Error, Hint, Input, Output, Request, Status, Tensor,
};
use burst_tests::gate::{Gate, Order};
use burst_tests::ms;
use burst_tests::process::Usage;

use crate::support::*;

#[test]
fn a_private_server_starts_in_one_call_and_ends_with_its_client() {
    let mut command = helper();
    command.arg("serve-private");
    let device = ConnectOptions::default().spawn_command(command).unwrap();
    let process = format!("/proc/{}", device.server_process().unwrap());
    let burst = device.open("add_one").unwrap().burst().unwrap();
    drop(device);
    assert_adds_one(&burst);
    drop(burst);
    assert!(!std::path::Path::new(&process).exists());
}

#[test]
fn a_private_server_that_cannot_start_is_named() {
    let missing = std::process::Command::new("/no/such/burst");
    for (command, name) in [(missing, "/no/such/burst"), (helper(), "burst-test-helper")] {
        let mut command = command;
        command.stderr(std::process::Stdio::null());
        let outcome = ConnectOptions::default().spawn_command(command);
        assert_fails(outcome, Status::DeviceUnavailable, name);
    }
}

#[test]
fn tensors_are_typed_and_named() {
    let server = server();
    let burst = server.burst("fill");
    let (lengths, byte) = (list(&[1u16, 2]), Tensor::new(&[], &[5u8]).unwrap());
    let outputs = burst.run_named(&[("byte", &byte), ("lengths", &lengths)]).unwrap();
    assert_eq!(outputs.values::<u8>("second").unwrap(), [5, 5]);

    assert_invalid(outputs.values::<f32>("first"), "does not hold f32");
    assert_invalid(outputs.values::<u8>("third"), r#"["first", "second"]"#);
    assert_invalid(burst.run_named(&[("byte", &byte), ("byte", &byte)]), "twice");
    assert_invalid(burst.run(std::slice::from_ref(&lengths)), "takes 2 input(s), but 1");
    assert_invalid(burst.run(&[list(&[1u16]), byte.clone()]), "u16[2], not u16[1]");
    assert_invalid(burst.run(&[list(&[1f32, 2.0]), byte]), "u16[2], not f32[2]");
}

#[test]
fn bytes_of_any_length_go_both_ways_and_errors_come_as_text() {
    let server = server();
    let burst = server.burst("shout");
    for len in [5, 0, 4096, 4097, 1 << 20, 3] {
        assert!(burst.run_bytes(&vec![b'a'; len]).unwrap() == vec![b'A'; len], "{len} bytes");
    }
    assert_fails(burst.run_bytes(&[0xff]), Status::GeneralFailure, "invalid utf-8");
    assert_eq!(server.report().counters.calls, 7, "a large output must not run twice");
}

#[test]
fn a_slice_gives_the_one_open_dimension() {
    let server = server();
    let burst = server.burst("add_one_to_rows");
    let outputs = burst.execute(Request::new().input(&[0u32; 6][..])).unwrap();
    assert_eq!(outputs.dims("y").unwrap(), [3, 2]);
    assert_invalid(burst.execute(Request::new().input(&[0u32; 5][..])), "u32[?,2], not u32[5]");
}

#[test]
fn buffers_and_executions_grow_for_their_outputs() {
    let server = server();
    let burst = server.burst("fill");
    let mut execution = burst.execution().unwrap();
    let mut buffer = Buffer::new(DataType::U8, &[0]).unwrap();
    execution.set_input("byte", &[3u8]).unwrap();
    for len in [10u16, 5000, 0, 5000, 60_000, 60_000, 7] {
        execution.set_input("lengths", &[len, 1]).unwrap();
        execution.run().unwrap();
        assert!(execution.output::<u8>("first").unwrap() == vec![3; len.into()]);
        assert_eq!(execution.output_dims("first").unwrap()[..], [len.into()]);
        assert_eq!(execution.output::<u8>("second").unwrap(), [3]);

        let lengths = [len, 1];
        let request = Request::new().input(&lengths[..]).input(Input::OMITTED);
        burst.execute(request.output(&mut buffer).output(Output::OMITTED)).unwrap();
        assert!(buffer.to_tensor().unwrap() == list(&vec![9u8; len.into()]));
    }
    assert_eq!(server.report().counters.calls, 14);
}

#[test]
fn a_second_threads_call_on_a_busy_burst_is_refused() {
    let server = server();
    let (burst, gate) = (server.burst("gated"), Gate::new(Order::Wait));
    let mut execution = gate.execution(&burst);
    thread::scope(|scope| {
        let first = scope.spawn(|| burst.execute(gate.request(&[1; 4])));
        gate.await_entries(1);
        assert_error!(burst.execute(gate.request(&[2; 4])), Error::Busy);
        assert_error!(execution.run(), Error::Busy);
        assert_error!(execution.submit(), Error::Busy);
        gate.set(Order::Pass);
        assert_eq!(first.join().unwrap().unwrap().values::<u32>("y").unwrap(), [2; 4]);
    });
    execution.run().unwrap();
    assert_eq!(gate.entries(), 2);
}

#[test]
fn packets_too_large_for_either_ring_take_the_socket_and_run_once() {
    for (rings, detours) in [(rings_of(4, 1024), 1), (rings_of(1024, 4), 1), (rings_of(1, 1), 2)] {
        let server = server();
        let burst = server.model("add_one_to_any").burst_with(&rings).unwrap();
        let x = Tensor::new(&[1, 1, 1, 2], &[5u32, 6]).unwrap();
        let outputs = burst.execute(Request::new().input(&x).measure(true)).unwrap();
        assert_eq!(outputs.tensor(0).unwrap(), &Tensor::new(x.dims(), &[6u32, 7]).unwrap());
        assert!(outputs.timing().is_some());
        let counters = server.report().counters;
        assert_eq!((counters.calls, counters.detours), (1, detours));

        let mut execution = burst.execution_builder().input_dims(0, x.dims()).build().unwrap();
        execution.run().unwrap();
        assert_eq!(execution.output::<u32>(0).unwrap(), [1, 1]);
    }
}

#[test]
fn a_packet_on_the_socket_keeps_its_place_among_the_others() {
    let server = server();
    let (burst, gate) = (server.burst("gated_sum"), Gate::new(Order::Wait));
    let large = Hint { value: vec![0; 100_000], ..Hint::default() };
    let requests =
        [gate.request(&[1; 4]), gate.request(&[10; 4]).hint(large), gate.request(&[100; 4])];
    let calls = requests.map(|request| burst.submit(request).unwrap());
    gate.set(Order::Pass);
    assert_eq!(
        calls.map(|mut call| call.wait().unwrap().values::<u32>("y").unwrap()[0]),
        [1, 11, 111]
    );
    assert_eq!(server.report().counters.detours, 1);
}

#[test]
fn a_request_beyond_any_packet_is_refused_unsent() {
    let server = server();
    let burst = server.burst("hints");
    let hint = Hint { value: vec![0; 5 << 20], ..Hint::default() };
    assert_invalid(burst.execute(Request::new().hint(hint)), "limited to");
    burst.execute(Request::new()).unwrap();
}

#[test]
fn impossible_ring_sizes_are_refused() {
    let server = server();
    let model = server.model("add_one");
    for size in [0, 1 << 19, usize::MAX] {
        assert!(model.burst_with(&rings_of(size, 8)).is_err());
        assert!(model.burst_with(&rings_of(8, size)).is_err());
    }
    assert_adds_one(&model.burst_with(&rings_of(7, 3)).unwrap());
}

#[test]
fn dropping_a_burst_leaves_nothing_in_the_server() {
    let server = server();
    let idle = server.baseline();
    let model = server.model("add_one");
    for _ in 0..20 {
        model.burst().unwrap().execution().unwrap().run().unwrap();
    }
    let connected = Usage { descriptors: idle.descriptors + 1, threads: idle.threads + 1, ..idle };
    burst_tests::eventually(connected, || server.process.usage());
}

#[test]
fn a_request_like_the_last_is_one_datum_and_any_difference_is_seen() {
    let server = server();
    let burst = server.model("hints").burst_with(&rings_of(2, 64)).unwrap();
    let mut execution = burst.execution().unwrap();
    let call = |token, seconds, measure| {
        let request = Request::new().hint(Hint { token, ..Hint::default() }).measure(measure);
        let outputs = burst.execute(request.loop_timeout(ms(1000) * seconds)).unwrap();
        let text = String::from_utf8_lossy(outputs.values(0).unwrap());
        assert!(
            text.contains(&format!("token: {token}")) && text.ends_with(&format!("{seconds}s"))
        );
        assert_eq!(outputs.timing().is_some(), measure);
        server.report().counters.detours
    };
    let first = call(1, 1, false);
    execution.run().unwrap();
    assert_eq!(call(1, 1, false), first);
    assert_eq!(
        [call(2, 1, false), call(2, 3, false), call(2, 3, true)],
        [1, 2, 3].map(|n| first + n)
    );
    burst.execution().unwrap();
    call(2, 3, true);
    burst.reset().unwrap();
    call(2, 3, true);
}
