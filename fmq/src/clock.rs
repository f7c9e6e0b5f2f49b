//! `CLOCK_MONOTONIC` as plain nanoseconds, which processes can compare and futexes can wait for.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// A time on the monotonic clock, or a span, in nanoseconds.
pub type Nanos = u64;

const SECOND: Nanos = 1_000_000_000;

/// The time now.
#[inline]
pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// The time at the last kernel tick: a few milliseconds behind [`now`], at a quarter of the cost.
#[inline]
pub fn coarse_now() -> Nanos {
    read(ClockId::MonotonicCoarse)
}

/// The CPU time that this process has used.
pub fn process_cpu_time() -> Duration {
    Duration::from_nanos(read(ClockId::ProcessCPUTime))
}

/// A duration in nanoseconds, saturating after 584 years.
#[inline]
pub fn nanos(duration: Duration) -> Nanos {
    duration.as_secs().saturating_mul(SECOND).saturating_add(duration.subsec_nanos().into())
}

#[inline]
fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

/// The moment at which to give up. All arithmetic saturates at [`Deadline::NEVER`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(pub Nanos);

impl Deadline {
    /// Wait for as long as it takes.
    pub const NEVER: Self = Self(Nanos::MAX);

    /// This long from now. From two seconds up it may be one kernel tick early.
    #[inline]
    pub fn after(timeout: Duration) -> Self {
        let timeout = nanos(timeout);
        let start = if timeout >= 2 * SECOND { coarse_now() } else { now() };
        Self(start.saturating_add(timeout))
    }

    /// Whether the moment has come.
    #[inline]
    pub fn has_passed(self) -> bool {
        self != Self::NEVER && self.0.saturating_sub(SECOND) <= coarse_now() && self.0 <= now()
    }

    /// The time left.
    pub fn remaining(self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(now()))
    }

    /// The time left as `poll` and its kin take it; `None` for never.
    pub fn remaining_timespec(self) -> Option<Timespec> {
        (self != Self::NEVER).then(|| timespec(self.0.saturating_sub(now())))
    }
}

impl From<Instant> for Deadline {
    fn from(instant: Instant) -> Self {
        let left = instant.saturating_duration_since(Instant::now());
        Self(now().saturating_add(nanos(left)))
    }
}

pub(crate) fn timespec(time: Nanos) -> Timespec {
    Timespec { tv_sec: (time / SECOND) as i64, tv_nsec: (time % SECOND) as i64 }
}
