use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use burst_fmq::{Consumer, Deadline, Descriptor, Error, Producer};

const CHILD: &str = "FMQ_TEST_CHILD";

/// Runs the named test again in a child, where this doubles numbers and never returns.
fn doubler(test: &str) -> (Child, UnixStream, Producer<u64>, Consumer<u64>) {
    if std::env::var_os(CHILD).is_some() {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        let mut numbers = Consumer::<u64>::attach(Descriptor::receive(&socket).unwrap()).unwrap();
        let mut doubles = Producer::<u64>::attach(Descriptor::receive(&socket).unwrap()).unwrap();
        let mut batch = [0; 3];
        while numbers.read_blocking(&mut batch, Deadline::after(Duration::from_secs(30))).is_ok() {
            doubles.write_blocking(&batch.map(|number| number * 2), Deadline::NEVER).unwrap();
        }
        std::process::exit(0);
    }
    let (socket, theirs) = UnixStream::pair().unwrap();
    // Under an emulator, the child needs it too.
    let architecture = std::env::consts::ARCH.to_uppercase();
    let runner = std::env::var(format!("CARGO_TARGET_{architecture}_UNKNOWN_LINUX_GNU_RUNNER"));
    let mut command = Command::new("env");
    command
        .args(runner.unwrap_or_default().split_whitespace())
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", test])
        .env(CHILD, "1")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null());
    let ((numbers, there), (doubles, back)) =
        (Producer::create(7).unwrap(), Consumer::create(5).unwrap());
    there.send(&socket).unwrap();
    back.send(&socket).unwrap();
    (command.spawn().unwrap(), socket, numbers, doubles)
}

#[test]
fn two_processes_exchange_batches() {
    let (mut child, _socket, mut numbers, mut doubles) =
        doubler("processes::two_processes_exchange_batches");
    for first in 0..20_000 {
        let mut batch = [first, first + 1, first + 2];
        numbers.write_blocking(&batch, Deadline::NEVER).unwrap();
        doubles.read_blocking(&mut batch, Deadline::after(Duration::from_secs(30))).unwrap();
        assert_eq!(batch, [2 * first, 2 * first + 2, 2 * first + 4]);
    }
    drop(numbers);
    assert!(child.wait().unwrap().success());
}

#[test]
fn watching_the_socket_ends_a_wait_for_a_killed_peer() {
    let (mut child, socket, _numbers, mut doubles) =
        doubler("processes::watching_the_socket_ends_a_wait_for_a_killed_peer");
    let interrupter = doubles.interrupter();
    std::thread::spawn(move || {
        let _ = burst_fmq::socket::receive(&socket, 0);
        interrupter.close();
    });
    child.kill().unwrap();
    assert_eq!(
        doubles.read_blocking(&mut [0], Deadline::after(Duration::from_secs(30))),
        Err(Error::Closed)
    );
    child.wait().unwrap();
}
