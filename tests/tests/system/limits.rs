//! The server's own limits, and the system's.

use std::os::unix::net::UnixStream;

use burst_client::{
    Buffer, DataType, Device, Memory, ModelSource, PrepareOptions, Request, Result, Role, Status,
};
use burst_tests::server::TestServer;
use burst_tests::{eventually, ms};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::support::*;

/// Takes things until the named limit refuses one, and checks that giving one back makes room.
#[track_caller]
fn assert_limited<T>(name: &str, allowed: usize, mut take: impl FnMut() -> Result<T>) {
    let mut taken = Vec::from_iter((0..allowed).map(|_| take().unwrap()));
    assert_fails(take().map(drop), Status::ResourceExhaustedTransient, &format!("limit on {name}"));
    taken.pop();
    eventually(true, || take().is_ok());
}

fn restrict(server: &TestServer, resource: Resource, current: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    prlimit(Some(server.process.pid()), resource, Rlimit { current: current.or(maximum), maximum })
        .unwrap();
}

#[test]
fn each_count_is_limited_by_name() {
    let server = server_with(&["connections=3"]);
    assert_limited("connections", 3, || Device::connect(&server.socket));

    let server = server_with(&["bursts=3", "objects=3", "executions=6", "slots=5"]);
    let (device, model) = (server.device(), server.model("add_one"));
    assert_limited("objects", 3, || device.open("add_one"));
    assert_limited("bursts", 3, || model.burst());
    let burst = server.burst("add_one");
    assert_limited("executions", 3, || burst.execution());
    let burst = server.burst("add_one");
    assert_limited("slots", 4, || {
        let buffer = Buffer::new(DataType::U32, &[4])?;
        burst.execute(Request::new().input(&buffer)).map(|_| buffer)
    });
    assert_serves(&server);
}

#[test]
fn bytes_are_limited_by_name() {
    let server = server_with(&["mapped_bytes=1000000", "model_bytes=1000"]);
    let device = server.device();
    let model = device.open("add_one_to_any").unwrap();
    assert_limited("mapped_bytes", 2, || device.allocate([100_000], &[Role::input(&model, 0)?]));

    let (burst, large) = (server.burst("add_one"), Memory::new(1_000_001).unwrap());
    let outcome = burst.execute(Request::new().input(&large.region(0..16)));
    assert_fails(outcome, Status::ResourceExhaustedPersistent, "limit on mapped_bytes is 1000000");
    let outcome =
        device.prepare(&ModelSource::bytes(&[0; 1001]).unwrap(), &PrepareOptions::default());
    assert_fails(outcome, Status::ResourceExhaustedPersistent, "limit on model_bytes is 1000");
    assert_adds_one(&burst);
}

#[test]
fn out_of_descriptors_new_work_is_refused_and_old_work_goes_on() {
    let server = server();
    let model = server.model("add_one");
    let burst = model.burst().unwrap();
    assert_adds_one(&burst);
    restrict(&server, Resource::Nofile, Some(server.process.usage().descriptors as u64 + 4));
    let mut admitted = Vec::new();
    let refusal = loop {
        match Device::connect(&server.socket) {
            Ok(device) => admitted.push(device),
            refusal => break refusal,
        }
    };
    let status = Status::ResourceExhaustedTransient;
    assert_fails(refusal, status, "Too many open files");
    assert_fails(model.burst(), status, "too many open");
    assert_fails(
        burst.execute(Request::new().input(&Memory::new(16).unwrap())),
        status,
        "too many open",
    );
    assert_adds_one(&burst);

    let _waiting = [(); 8].map(|()| UnixStream::connect(&server.socket).unwrap());
    eventually(true, || {
        let before = server.process.cpu_time();
        std::thread::sleep(ms(200));
        server.process.cpu_time() == before
    });
    restrict(&server, Resource::Nofile, None);
    assert_serves(&server);
}

#[test]
fn out_of_memory_new_work_is_refused_and_old_work_goes_on() {
    const LARGE: u64 = 1 << 30;
    let server = server();
    let device = server.device();
    let model = device.open("add_one_to_any").unwrap();
    let burst = model.burst().unwrap();
    assert_adds_one(&burst);
    restrict(&server, Resource::As, Some(server.process.memory("VmSize") + LARGE / 4));

    let path = server.directory.path().join("sparse");
    std::fs::File::create(&path).unwrap().set_len(LARGE).unwrap();
    let file = std::fs::File::open(&path).unwrap();
    let memory = Memory::map(file, 0, LARGE, burst_client::Access::ReadOnly).unwrap();
    let status = Status::ResourceExhaustedTransient;
    assert_fails(burst.execute(Request::new().input(&memory.region(0..16))), status, "cannot map");
    assert_fails(device.prepare_file(&path), status, "out of memory");
    assert_adds_one(&burst);
}
