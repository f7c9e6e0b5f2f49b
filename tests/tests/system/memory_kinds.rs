//! Mapped files and named segments as arguments.

use std::fs::{self, File};

use burst_client::{Access, Memory, Request, Status};

use crate::support::*;

#[test]
fn a_range_of_a_file_is_used_in_place_at_any_offset() {
    let server = server();
    let path = server.directory.path().join("tensors");
    fs::write(&path, [1; 9000]).unwrap();
    let x = Memory::map(File::open(&path).unwrap(), 4099, 16, Access::ReadOnly).unwrap();
    let writable = File::options().read(true).write(true).open(&path).unwrap();
    let y = Memory::map(writable, 8190, 16, Access::ReadWrite).unwrap();

    let burst = server.burst("add_one");
    burst.execute(Request::new().input(&x).output(&y)).unwrap();
    y.flush().unwrap();
    let mut expected = [1; 9000];
    expected[8190..8206].iter_mut().step_by(4).for_each(|byte| *byte = 2);
    assert!(fs::read(&path).unwrap() == expected);

    assert_invalid(burst.execute(Request::new().input(&y).output(&x)), "read-only");
    assert_invalid(x.write(0, &[0u8]), "read-only");
}

#[test]
fn a_named_segment_is_used_in_place() {
    let server = server();
    let segment = shared_memory::ShmemConf::new().size(32).create().unwrap();
    let [memory, onlooker] = [Access::ReadWrite, Access::ReadOnly]
        .map(|a| Memory::open_named(segment.get_os_id(), a).unwrap());
    memory.write(0, &[7u32; 4]).unwrap();
    let (x, y) = (memory.region(0..16), memory.region(16..32));
    server.burst("add_one").execute(Request::new().input(&x).output(&y)).unwrap();
    assert_eq!(words_in(&onlooker), [7, 7, 7, 7, 8, 8, 8, 8]);

    let name = segment.get_os_id().to_owned();
    drop(segment);
    assert_invalid(Memory::open_named(&name, Access::ReadOnly), &name);
}

#[test]
fn a_file_cut_short_during_a_call_fails_only_that_call() {
    use burst_tests::gate::{Gate, Order};
    let server = server();
    let (burst, gate, file) = (server.burst("gated"), Gate::new(Order::Wait), unsealed_file(16));
    let memory = Memory::map(file.try_clone().unwrap(), 0, 16, Access::ReadWrite).unwrap();
    let request = gate.partial_request().input(&memory).output(burst_client::Output::RETURNED);
    let mut call = burst.submit(request).unwrap();
    gate.await_entries(1);
    rustix::fs::ftruncate(&file, 0).unwrap();
    gate.set(Order::Pass);
    assert_fails(call.wait(), Status::GeneralFailure, "cut short");
    assert_invalid(memory.read(0, &mut [0u8]), "cut short");
    burst.execute(gate.request(&[0; 4])).unwrap();
}

#[test]
fn impossible_memories_are_refused_in_the_client() {
    let refusal = |memory: burst_client::Result<Memory>| memory.unwrap_err().to_string();
    let (pipe, _writer) = rustix::pipe::pipe().unwrap();
    assert!(refusal(Memory::new(0)).contains("zero bytes"));
    assert!(refusal(Memory::map(pipe, 0, 16, Access::ReadOnly)).contains("not a regular file"));
    assert!(refusal(Memory::map(unsealed_file(8), 1, 8, Access::ReadOnly)).contains("8-byte"));
    assert!(Memory::new(usize::MAX).is_err());
    assert!(Memory::new(8).unwrap().write(usize::MAX, &[0u8; 2]).is_err());
}
