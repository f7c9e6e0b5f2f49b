//! The latencies that one client, or all of them together, saw.

use std::ops::{Deref, RangeInclusive};

use burst_fmq::clock::Nanos;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Beyond any call's timeout.
const LONGEST: Nanos = 1 << 40;
const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Default, Serialize, Deserialize)]
pub struct Sample {
    pub latencies: Latencies,
    pub elapsed: Nanos,
    /// What the client's process used meanwhile.
    pub cpu: Nanos,
    /// Beats with no call, because an earlier one was still running or the client woke late.
    pub skipped_beats: u64,
}

impl Sample {
    #[inline]
    pub fn record(&mut self, latency: Nanos) {
        self.latencies.0.saturating_record(latency);
    }

    /// Adds the sample of a client that ran at the same time.
    pub fn merge(&mut self, other: &Self) {
        self.latencies.0 += &other.latencies.0;
        self.elapsed = self.elapsed.max(other.elapsed);
        self.cpu += other.cpu;
        self.skipped_beats += other.skipped_beats;
    }
}

/// Travels between processes as pairs of a latency and its count.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Vec<(Nanos, u64)>", into = "Vec<(Nanos, u64)>")]
pub struct Latencies(Histogram<u64>);

impl Latencies {
    /// Splits all but the slowest thousandth into at most `rows` ranges that grow by one factor,
    /// and the rest into one more. Each comes with its count.
    pub fn ranges(&self, rows: u32) -> Vec<(RangeInclusive<Nanos>, u64)> {
        let (least, tail) = (self.min(), self.value_at_quantile(0.999));
        let growth = tail as f64 / least.max(1) as f64;
        let edge = |row| (least as f64 * growth.powf(f64::from(row) / f64::from(rows))) as Nanos;
        let ends = (1..rows).map(edge).chain([tail, self.max()]);
        let (mut ranges, mut start) = (Vec::new(), least);
        for end in ends.map(|end| self.highest_equivalent(end)) {
            if start <= end {
                ranges.push((start..=end, self.count_between(start, end)));
                start = end + 1;
            }
        }
        ranges
    }
}

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(LONGEST, SIGNIFICANT_DIGITS).expect("the bounds are valid"))
    }
}

impl Deref for Latencies {
    type Target = Histogram<u64>;

    fn deref(&self) -> &Histogram<u64> {
        &self.0
    }
}

impl From<Vec<(Nanos, u64)>> for Latencies {
    fn from(counts: Vec<(Nanos, u64)>) -> Self {
        let mut all = Self::default();
        counts.into_iter().for_each(|(latency, count)| all.0.saturating_record_n(latency, count));
        all
    }
}

impl From<Latencies> for Vec<(Nanos, u64)> {
    fn from(all: Latencies) -> Self {
        all.iter_recorded().map(|step| (step.value_iterated_to(), step.count_at_value())).collect()
    }
}
