//! Kinds of value that options take.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// About 30 years; any sum of a few such spans still fits a `u64` of nanoseconds.
const MAX_SECONDS: f64 = 1e9;

/// A span of time, written in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Seconds(pub Duration);

impl FromStr for Seconds {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let seconds = text.parse()?;
        ensure!((0.0..=MAX_SECONDS).contains(&seconds), "it must be from 0 to {MAX_SECONDS}");
        Ok(Self(Duration::from_secs_f64(seconds)))
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_secs_f64().fmt(f)
    }
}

/// A fraction, written as a percentage with or without the sign.
#[derive(Clone, Copy, Debug)]
pub struct Percent(pub f64);

impl FromStr for Percent {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let percent: f64 = text.strip_suffix('%').unwrap_or(text).parse()?;
        ensure!((0.0..=100.0).contains(&percent), "it must be from 0 to 100");
        Ok(Self(percent / 100.0))
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1}%", self.0 * 100.0)
    }
}

/// CPUs, written as `taskset --cpu-list` takes them: `0,2-3`.
#[derive(Clone, Debug)]
pub struct Cpus(Vec<usize>);

impl FromStr for Cpus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut cpus = Vec::new();
        for range in text.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (usize, usize) = (first.parse()?, last.parse()?);
            ensure!(first <= last, "the range {first}-{last} is empty");
            ensure!(last < CpuSet::MAX_CPU, "CPUs are numbered below {}", CpuSet::MAX_CPU);
            cpus.extend(first..=last);
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(usize::to_string)).join(","))
    }
}

impl Cpus {
    /// Moves this thread, and those that it starts later, to these CPUs.
    pub fn pin(&self) -> Result<()> {
        let mut wanted = CpuSet::new();
        self.0.iter().for_each(|&cpu| wanted.set(cpu));
        sched_setaffinity(None, &wanted)
            .with_context(|| format!("cannot run on CPUs {:?}", self.0))?;
        // The kernel drops absent and forbidden CPUs without a word, as long as one is left.
        let granted = sched_getaffinity(None)?;
        let missing = Vec::from_iter(self.0.iter().filter(|&&cpu| !granted.is_set(cpu)));
        ensure!(missing.is_empty(), "cannot run on CPUs {missing:?}");
        Ok(())
    }
}
