//! Lets one user's more urgent calls go first when there are not enough cores.
//!
//! A call gives way before it starts and at each checkpoint. Thread priorities would not do:
//! they would also rank this user against every other.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use burst_model::RunError;
use burst_protocol::Priority;
use parking_lot::Mutex;

const RECHECK: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(crate) struct Gates(Mutex<HashMap<u32, Weak<Gate>>>);

/// One user's bursts and calls, by priority.
struct Gate {
    cores: usize,
    bursts: [AtomicUsize; 3],
    calls: [AtomicUsize; 3],
}

/// A burst's place among its user's.
pub(crate) struct Rank {
    gate: Arc<Gate>,
    level: usize,
}

/// A call that is running or giving way.
pub(crate) struct Turn<'a>(&'a Rank);

impl Gates {
    pub fn join(&self, user: u32, priority: Priority) -> Rank {
        let mut gates = self.0.lock();
        let gate = gates.get(&user).and_then(Weak::upgrade).unwrap_or_else(|| {
            let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
            let gate =
                Arc::new(Gate { cores, bursts: Default::default(), calls: Default::default() });
            gates.insert(user, Arc::downgrade(&gate));
            gate
        });
        let level = priority as usize;
        gate.bursts[level].fetch_add(1, Relaxed);
        Rank { gate, level }
    }
}

impl Rank {
    /// `None` while all the user's bursts have one priority, which then costs no shared write.
    #[inline]
    pub fn take_turn(&self) -> Option<Turn<'_>> {
        let levels_in_use =
            self.gate.bursts.iter().filter(|bursts| bursts.load(Relaxed) > 0).count();
        (levels_in_use > 1).then(|| {
            self.gate.calls[self.level].fetch_add(1, Relaxed);
            Turn(self)
        })
    }
}

impl Turn<'_> {
    /// Waits while more urgent calls need the cores, or until `may_go_on` fails.
    pub fn give_way(&self, may_go_on: impl Fn() -> Result<(), RunError>) -> Result<(), RunError> {
        let Rank { gate, level } = self.0;
        loop {
            let more_urgent: usize =
                gate.calls[level + 1..].iter().map(|calls| calls.load(Relaxed)).sum();
            if more_urgent == 0 || more_urgent + gate.calls[*level].load(Relaxed) <= gate.cores {
                return Ok(());
            }
            std::thread::sleep(RECHECK);
            may_go_on()?;
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.gate.calls[self.0.level].fetch_sub(1, Relaxed);
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.gate.bursts[self.level].fetch_sub(1, Relaxed);
    }
}
