//! Child processes that end with their test, and what `/proc` says about them.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::eventually;

/// A running helper program. It reports in lines, and exits when its standard input closes.
pub struct Process {
    child: Child,
    lines: BufReader<ChildStdout>,
}

impl Process {
    /// Starts a command.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Its next line; empty once it has gone.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.lines.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    /// Sends it an empty line, which means "go on" to a client and "stop" to a server.
    pub fn nudge(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Its process id.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Stops it, and waits until all its threads have stopped.
    pub fn pause(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        let options = rustix::process::WaitOptions::UNTRACED;
        rustix::process::waitpid(Some(self.pid()), options).unwrap();
    }

    /// Lets it run again.
    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    /// Sends `SIGKILL` and reaps it. Whatever it forked lives on until this is dropped.
    pub fn kill(&mut self) -> ExitStatus {
        self.child.kill().unwrap();
        self.exit_status()
    }

    /// Waits for it to end.
    pub fn exit_status(&mut self) -> ExitStatus {
        eventually(true, || self.child.try_wait().unwrap().is_some());
        self.child.try_wait().unwrap().unwrap()
    }

    /// What it holds now.
    pub fn usage(&self) -> Usage {
        let count = |name| fs::read_dir(self.entry(name)).unwrap().count();
        let shared_mappings = self.read("maps").lines().filter(|line| line.contains("s 0")).count();
        Usage { descriptors: count("fd"), threads: count("task"), shared_mappings }
    }

    /// Whether it has mapped this file.
    pub fn maps(&self, file: impl AsFd) -> bool {
        let inode = rustix::fs::fstat(file).unwrap().st_ino.to_string();
        let is_it = |line: &str| line.split_whitespace().nth(4) == Some(&inode);
        self.read("maps").lines().any(|line| line.contains("s 0") && is_it(line))
    }

    /// A size in its `status`, such as `RssAnon` or `VmHWM`, in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        let status = self.read("status");
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
    }

    /// The CPU time that it has used.
    pub fn cpu_time(&self) -> Duration {
        let stat = self.read("stat");
        let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        let ticks: u32 = times.map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Duration::from_secs(1) * ticks / rustix::param::clock_ticks_per_second() as u32
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.entry(name)).unwrap()
    }

    fn entry(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.child.id())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What must go back to its baseline when a peer leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Usage {
    pub descriptors: usize,
    pub threads: usize,
    pub shared_mappings: usize,
}
