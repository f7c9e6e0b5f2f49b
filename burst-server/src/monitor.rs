//! Counters that each burst's thread keeps for itself, and that a report adds up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use burst_fmq::clock;
use burst_fmq::wait::WaitCounters;
use burst_protocol::Counters;
use parking_lot::{Condvar, Mutex};

/// Written by one thread only, so it needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add_one(&self) {
        self.0.store(self.get() + 1, Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Monitor {
    pub calls: Counter,
    pub failures: Counter,
    pub expired: Counter,
    pub memories_mapped: Counter,
    pub detours: Counter,
    /// When the backend was entered, or zero outside it.
    running_since: AtomicU64,
    waits: Arc<WaitCounters>,
}

impl Monitor {
    /// Runs `work`, during which a report can tell how long it has taken.
    #[inline]
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> T {
        self.running_since.store(clock::coarse_now(), Relaxed);
        let outcome = work();
        self.running_since.store(0, Relaxed);
        outcome
    }

    fn counters(&self) -> Counters {
        let waits = self.waits.read();
        Counters {
            calls: self.calls.get(),
            failures: self.failures.get(),
            expired: self.expired.get(),
            memories_mapped: self.memories_mapped.get(),
            detours: self.detours.get(),
            polls_paid: waits.polls_paid,
            polls_wasted: waits.polls_wasted,
            sleeps: waits.sleeps,
            wake_ups: waits.wake_ups,
        }
    }
}

#[derive(Default)]
pub(crate) struct Monitors {
    register: Mutex<Register>,
    emptied: Condvar,
}

#[derive(Default)]
struct Register {
    live: HashMap<usize, Arc<Monitor>>,
    of_ended_bursts: Counters,
}

pub(crate) struct Survey {
    pub bursts: u64,
    pub counters: Counters,
    pub problems: Vec<String>,
}

/// Keeps a burst in the register.
pub(crate) struct Registration<'a> {
    monitors: &'a Monitors,
    pub monitor: Arc<Monitor>,
}

impl Monitors {
    pub fn register(&self, waits: Arc<WaitCounters>) -> Registration<'_> {
        let monitor = Arc::new(Monitor { waits, ..Monitor::default() });
        self.register.lock().live.insert(Arc::as_ptr(&monitor).addr(), Arc::clone(&monitor));
        Registration { monitors: self, monitor }
    }

    pub fn survey(&self, call_time: Duration) -> Survey {
        let register = self.register.lock();
        let (mut counters, mut problems) = (register.of_ended_bursts, Vec::new());
        for monitor in register.live.values() {
            counters += monitor.counters();
            let since = monitor.running_since.load(Relaxed);
            let running = Duration::from_nanos(clock::coarse_now().saturating_sub(since));
            if since != 0 && running > call_time {
                problems.push(format!(
                    "a call has run for {running:.1?}; the limit on call_time is {call_time:?}"
                ));
            }
        }
        Survey { bursts: register.live.len() as u64, counters, problems }
    }

    pub fn wait_for_none(&self, timeout: Duration) {
        self.emptied.wait_while_for(
            &mut self.register.lock(),
            |register| !register.live.is_empty(),
            timeout,
        );
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut register = self.monitors.register.lock();
        register.live.remove(&Arc::as_ptr(&self.monitor).addr());
        register.of_ended_bursts += self.monitor.counters();
        self.monitors.emptied.notify_all();
    }
}
