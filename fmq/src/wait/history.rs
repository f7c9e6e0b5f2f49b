//! Recent measurements, and the stretch of time in which polling for the next would pay.

use crate::clock::Nanos;

/// The last `N` samples, oldest first.
#[derive(Clone, Debug)]
pub(super) struct History<const N: usize> {
    samples: [Nanos; N],
    len: usize,
}

/// What polling costs and may cost, for one event.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prices {
    /// Polling that a window adds before its first sample, because timers are not exact.
    pub entry: Nanos,
    /// The most polling that one caught event may cost.
    pub allowance: Nanos,
}

/// A range of delays that is worth polling through.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cluster {
    pub first: Nanos,
    pub last: Nanos,
    /// The value of the events that it would have caught, less the polling.
    pub gain: i64,
}

/// Fewer samples than this are a coincidence.
const MIN_CLUSTER: usize = 3;

/// A window grows to take in one more sample if that costs less than this many allowances.
const VALUE_IN_ALLOWANCES: Nanos = 6;

impl<const N: usize> History<N> {
    pub const fn new() -> Self {
        Self { samples: [0; N], len: 0 }
    }

    pub fn push(&mut self, sample: Nanos) {
        self.keep_last(N - 1);
        self.samples[self.len] = sample;
        self.len += 1;
    }

    fn keep_last(&mut self, count: usize) {
        let dropped = self.len.saturating_sub(count);
        self.samples.copy_within(dropped..self.len, 0);
        self.len -= dropped;
    }

    fn sorted(&self) -> [Nanos; N] {
        let mut sorted = self.samples;
        sorted[..self.len].sort_unstable();
        sorted
    }

    /// The sample that `percent` of them do not exceed; `None` without samples.
    pub fn percentile(&self, percent: usize) -> Option<Nanos> {
        Some(self.sorted()[self.len.checked_sub(1)? * percent / 100])
    }

    pub fn mean(&self) -> Nanos {
        self.samples[..self.len].iter().sum::<Nanos>() / self.len.max(1) as Nanos
    }

    /// Forgets the older samples if the newest agree on a value that none of them is near.
    pub fn follow_change(&mut self) {
        let Some((older, newest)) = self.samples[..self.len].split_last_chunk::<4>() else {
            return;
        };
        let near = |sample: &Nanos| sample.abs_diff(newest[3]) <= newest[3] / 16;
        if newest.iter().all(near) && !older.iter().any(near) {
            self.keep_last(4);
        }
    }

    /// The earliest cluster worth polling, given that the delay is already above `elapsed`.
    pub fn next_cluster(&self, elapsed: Nanos, prices: Prices) -> Option<Cluster> {
        let sorted = self.sorted();
        let ahead =
            &sorted[sorted[..self.len].partition_point(|&delay| delay <= elapsed)..self.len];
        let (mut start, mut cluster) = best_cluster(ahead, ahead.len(), prices)?;
        while let Some((earlier_start, earlier)) = best_cluster(ahead, start, prices) {
            (start, cluster) =
                (earlier_start, Cluster { gain: cluster.gain + earlier.gain, ..earlier });
        }
        Some(cluster)
    }
}

/// Replays every window over `sorted[..end]` and returns the best one, with where it starts.
fn best_cluster(sorted: &[Nanos], end: usize, prices: Prices) -> Option<(usize, Cluster)> {
    let mut best: Option<(usize, Cluster)> = None;
    for (start, &first) in sorted[..end].iter().enumerate() {
        let mut spent_on_caught = 0;
        for (index, &last) in sorted[start..end].iter().enumerate() {
            let (caught, width) = (index + 1, prices.entry + last - first);
            spent_on_caught += width;
            let spent = spent_on_caught + width * (sorted.len() - start - caught) as Nanos;
            let allowed = prices.allowance * caught as Nanos;
            let gain = (allowed * VALUE_IN_ALLOWANCES) as i64 - spent as i64;
            if caught >= MIN_CLUSTER
                && spent <= allowed
                && best.is_none_or(|best| gain > best.1.gain)
            {
                best = Some((start, Cluster { first, last, gain }));
            }
        }
    }
    best
}
