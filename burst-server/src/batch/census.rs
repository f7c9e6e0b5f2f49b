//! Counts the callers that have been about lately, so that a batch waits only for those.

use burst_fmq::clock::Nanos;
use parking_lot::Mutex;

pub(crate) struct Census {
    period: Nanos,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    period: u64,
    current: usize,
    previous: usize,
}

/// The period in which one caller was last counted.
#[derive(Default)]
pub(crate) struct Visitor(Option<u64>);

impl Census {
    pub fn new(period: Nanos) -> Self {
        Self { period, counts: Mutex::default() }
    }

    /// Counts this caller, and says how many there have been in this period or the one before.
    pub fn visit(&self, visitor: &mut Visitor, now: Nanos) -> usize {
        let mut counts = self.counts.lock();
        let period = counts.period.max(now / self.period);
        if period > counts.period {
            let previous = if period == counts.period + 1 { counts.current } else { 0 };
            *counts = Counts { period, current: 0, previous };
        }
        counts.current += usize::from(visitor.0.replace(period) != Some(period));
        counts.current.max(counts.previous)
    }
}
