//! The figures of a benchmark, as JSON and for the terminal.

use anyhow::Result;
use burst_fmq::clock::Nanos;
use bytesize::ByteSize;
use serde::Serialize;

use super::sample::{Latencies, Sample};
use crate::terminal::{bar, count, say, time};
use crate::values::Percent;

const HISTOGRAM_ROWS: u32 = 12;
const HISTOGRAM_WIDTH: usize = 40;

/// What it took to get from a model's name to its first answer.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Load {
    pub load_ns: Nanos,
    /// The growth of the process that holds the model, if we can see it.
    pub load_resident_bytes: Option<u64>,
    /// The part of that which is neither shared memory nor a file, such as the program's own code.
    pub load_anonymous_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct Report {
    pub p50_ns: Nanos,
    pub p90_ns: Nanos,
    pub p99_ns: Nanos,
    pub p999_ns: Nanos,
    pub max_ns: Nanos,
    pub calls: u64,
    pub calls_per_second: f64,
    pub calls_by_client: Vec<u64>,
    pub skipped_beats: u64,
    /// Of all clients together; 1.0 is one core.
    pub client_cpu: f64,
    pub server_cpu: f64,
    #[serde(flatten)]
    pub load: Load,
    #[serde(skip)]
    latencies: Latencies,
}

impl Report {
    pub fn new(clients: &[Sample], server_cpu: f64, load: Load) -> Self {
        let mut all = Sample::default();
        clients.iter().for_each(|sample| all.merge(sample));
        let (latencies, elapsed) = (all.latencies, all.elapsed.max(1) as f64);
        Self {
            p50_ns: latencies.value_at_quantile(0.5),
            p90_ns: latencies.value_at_quantile(0.9),
            p99_ns: latencies.value_at_quantile(0.99),
            p999_ns: latencies.value_at_quantile(0.999),
            max_ns: latencies.max(),
            calls: latencies.len(),
            calls_per_second: latencies.len() as f64 * 1e9 / elapsed,
            calls_by_client: clients.iter().map(|sample| sample.latencies.len()).collect(),
            skipped_beats: all.skipped_beats,
            client_cpu: all.cpu as f64 / elapsed,
            server_cpu,
            load,
            latencies,
        }
    }

    pub fn print(&self) -> Result<()> {
        let ranges = self.latencies.ranges(HISTOGRAM_ROWS);
        let tallest = ranges.iter().map(|(_, calls)| *calls).max().unwrap_or(1);
        for (range, calls) in ranges {
            let (from, to) = (time(*range.start()), time(*range.end()));
            let bar = bar(calls as f64 / tallest as f64, HISTOGRAM_WIDTH);
            say!("  {from:>7} - {to:>7}  {bar} {:>10}", count(calls))?;
        }
        let [p50, p90, p99, p999, max] =
            [self.p50_ns, self.p90_ns, self.p99_ns, self.p999_ns, self.max_ns].map(time);
        say!("\n  latency  p50 {p50}, p90 {p90}, p99 {p99}, p99.9 {p999}, max {max}")?;

        let rate = count(self.calls_per_second.round() as u64);
        let mut calls = format!("{}, at {rate} a second", count(self.calls));
        if let clients @ [_, _, ..] = &self.calls_by_client[..] {
            let fewest = count(clients.iter().copied().min().unwrap_or_default());
            calls += &format!("; the slowest client made {fewest}");
        }
        if self.skipped_beats > 0 {
            calls += &format!("; {} beat(s) skipped", count(self.skipped_beats));
        }
        say!("  calls    {calls}")?;
        let (client, server) = (Percent(self.client_cpu), Percent(self.server_cpu));
        say!("  CPU      client {client}, server {server} of a core")?;
        let growth = self.load.load_resident_bytes.map(ByteSize);
        let growth = growth.map(|bytes| format!(", and {bytes} more resident")).unwrap_or_default();
        say!("  load     {} to the first answer{growth}", time(self.load.load_ns))
    }
}
