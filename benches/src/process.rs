//! Other copies of the running program, playing a role.
#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A child that is killed on drop, and that exits if its parent dies.
pub struct Actor {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Actor {
    /// Runs this program again with `script` in the variable `role`.
    pub fn start(role: &str, script: &impl Serialize) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .env(role, serde_json::to_string(script)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self { child, output })
    }

    /// The next value that it passed to [`tell`].
    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        serde_json::from_str(&line).context("the child process ended early")
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The CPU time of all its threads.
    pub fn cpu_time(&self) -> Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: both calls only write to the locals that they are given.
        let read = unsafe {
            libc::clock_getcpuclockid(self.child.id() as libc::pid_t, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        anyhow::ensure!(read, "cannot read the child's CPU clock");
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Plays `role` and exits, if this process was started for it. Call this first in `main`.
pub fn play_if_asked<T: DeserializeOwned>(role: &str, play: impl FnOnce(T) -> Result<()>) {
    let Ok(script) = std::env::var(role) else { return };
    std::thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        std::process::exit(0);
    });
    let outcome = serde_json::from_str(&script).map_err(Into::into).and_then(play);
    std::process::exit(outcome.inspect_err(|error| eprintln!("{role}: {error:#}")).is_err().into());
}

/// Sends a value to the parent.
pub fn tell(value: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(value)?);
    Ok(())
}

/// Confines this thread, and those that it starts, to these CPUs.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}
