//! When calls are made, and the loop that times them.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use burst_fmq::Deadline;
use burst_fmq::clock::{self, Nanos};
use serde::{Deserialize, Serialize};

use super::sample::Sample;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Schedule {
    pub warm_up: Duration,
    pub measure: Duration,
    /// `None` calls back to back.
    pub period: Option<Duration>,
    /// The share of the period by which a call may come early or late.
    pub jitter: f64,
}

/// Keeps one client's beat, unbroken from the warm-up into the measurement.
pub struct Pacer {
    period: Option<Nanos>,
    jitter: f64,
    beat: Nanos,
    random: fastrand::Rng,
}

impl Pacer {
    pub fn new(schedule: &Schedule, first_beat: Nanos) -> Self {
        let period = schedule.period.map(clock::nanos);
        Self { period, jitter: schedule.jitter, beat: first_beat, random: fastrand::Rng::new() }
    }

    /// Calls for `span`, and at least once.
    pub fn time(&mut self, span: Duration, call: impl FnMut() -> Result<()>) -> Result<Sample> {
        let mut sample = Sample::default();
        let (cpu_before, span) = (clock::process_cpu_time(), clock::nanos(span));
        sample.elapsed = match self.period {
            None => back_to_back(span, &mut sample, call),
            Some(period) => self.paced(period, span, &mut sample, call),
        }?;
        sample.cpu = clock::nanos(clock::process_cpu_time() - cpu_before);
        Ok(sample)
    }

    fn paced(
        &mut self,
        period: Nanos,
        span: Nanos,
        sample: &mut Sample,
        mut call: impl FnMut() -> Result<()>,
    ) -> Result<Nanos> {
        let first_beat = self.beat;
        loop {
            let shift = (2.0 * self.random.f64() - 1.0) * self.jitter * period as f64;
            thread::sleep(Deadline(self.beat.saturating_add_signed(shift as i64)).remaining());
            let start = clock::now();
            call()?;
            let end = clock::now();
            sample.record(end - start);
            // As a camera drops frames: catching up would be a back-to-back run in disguise.
            let skipped = (end.saturating_sub(self.beat) / period).saturating_sub(1);
            sample.skipped_beats += skipped;
            self.beat += (1 + skipped) * period;
            if self.beat - first_beat >= span {
                return Ok(self.beat - first_beat);
            }
        }
    }
}

/// One reading of the clock ends a call and starts the next, so no time goes uncounted.
fn back_to_back(
    span: Nanos,
    sample: &mut Sample,
    mut call: impl FnMut() -> Result<()>,
) -> Result<Nanos> {
    let first = clock::now();
    let mut start = first;
    loop {
        call()?;
        let end = clock::now();
        sample.record(end - start);
        if end - first >= span {
            return Ok(end - first);
        }
        start = end;
    }
}
