//! Shorthands for all the tests.

use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::process::Command;

use burst_client::{Burst, BurstOptions, Memory, Result, Status, Tensor};
use burst_tests::process::Process;
use burst_tests::server::TestServer;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn helper() -> Command {
    Command::new(env!("CARGO_BIN_EXE_burst-test-helper"))
}

pub fn server() -> TestServer {
    server_with(&[])
}

pub fn server_with(settings: &[&str]) -> TestServer {
    // Tests run side by side, and every memory takes a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    TestServer::start(helper(), settings)
}

/// A client process that plays a role, with any number that the role takes.
pub fn client(server: &TestServer, role: &[&str]) -> Process {
    Process::start(helper().arg("client").arg(&server.socket).args(role))
}

/// The count in an environment variable, for longer runs.
pub fn count(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |count| count.parse().unwrap())
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, status: Status, text: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.status(), status, "{error}");
    assert!(error.to_string().contains(text), "{text:?} is not in {:?}", error.to_string());
}

#[track_caller]
pub fn assert_invalid<T: Debug>(outcome: Result<T>, text: &str) {
    assert_fails(outcome, Status::InvalidArgument, text);
}

/// Checks that an outcome is an error of one pattern.
macro_rules! assert_error {
    ($outcome:expr, $pattern:pat) => {
        match $outcome {
            Err($pattern) => {}
            other => panic!("expected {}, found {other:?}", stringify!($pattern)),
        }
    };
}
pub(crate) use assert_error;

/// Checks one call on a burst of a model that adds one to words.
#[track_caller]
pub fn assert_adds_one(burst: &Burst) {
    let outputs = burst.run(&[list(&[1u32, 2, 3, 4])]).unwrap();
    assert_eq!(outputs.values::<u32>(0).unwrap(), [2, 3, 4, 5]);
}

pub fn list<T: burst_client::Element>(values: &[T]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

pub fn memory_of<T: burst_client::Element>(values: &[T]) -> Memory {
    let memory = Memory::new(size_of_val(values)).unwrap();
    memory.write(0, values).unwrap();
    memory
}

pub fn words_in(memory: &Memory) -> Vec<u32> {
    let mut words = vec![0; memory.size() / 4];
    memory.read(0, &mut words).unwrap();
    words
}

/// Memory that can still be cut short.
pub fn unsealed_file(len: u64) -> OwnedFd {
    let file = memfd_create("unsealed", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, len).unwrap();
    file
}

pub fn rings_of(request_capacity: usize, result_capacity: usize) -> BurstOptions {
    BurstOptions { request_capacity, result_capacity, ..BurstOptions::default() }
}

/// Whether a descriptor becomes readable within the time.
pub fn is_readable(descriptor: impl std::os::fd::AsFd, within: std::time::Duration) -> bool {
    use rustix::event::{PollFd, PollFlags, poll};
    let mut events = [PollFd::new(&descriptor, PollFlags::IN)];
    poll(&mut events, Some(&within.try_into().unwrap())).unwrap();
    events[0].revents().contains(PollFlags::IN)
}

/// Checks that a new client gets right answers.
#[track_caller]
pub fn assert_serves(server: &TestServer) {
    assert_adds_one(&server.burst("add_one"));
}

pub fn random_bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| random.u8(..)).collect()
}
