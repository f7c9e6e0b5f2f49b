//! The sleep and wake handshake.
//!
//! The sleeper announces itself, then looks once more; the ringer publishes, then looks for a
//! sleeper. With a full fence between the two steps on each side, at least one sees the other.

use crate::clock::{self, Deadline, Nanos};
use crate::sync::Futex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicU32, AtomicU64, fence};

const SLEEPER: u32 = 1;
const WATCHER: u32 = 2;

/// Where one thread sleeps and others wake it. It may lie in memory that a peer can write.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Bell {
    state: Futex,
    /// The ringer's CPU plus one, or zero before the first ring. Only a hint.
    ringer_cpu: AtomicU32,
    /// When a sleeper was last woken, which it could not otherwise tell from how slowly it woke.
    rung_at: AtomicU64,
}

/// Whom a ring found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rung {
    /// A thread slept and was woken, so its answer will be a wake-up later than usual.
    pub sleeper: bool,
    /// The other side asked to be told through a descriptor.
    pub watcher: bool,
}

impl Bell {
    /// Call after publishing. Makes a system call only if the other side sleeps.
    #[inline]
    pub fn ring(&self) -> Rung {
        let cpu = current_cpu();
        if self.ringer_cpu.load(Relaxed) != cpu {
            self.ringer_cpu.store(cpu, Relaxed);
        }
        self.ring_quietly()
    }

    /// Rings without updating the hint about our CPU, unless somebody sleeps.
    #[inline]
    pub(crate) fn ring_quietly(&self) -> Rung {
        fence(SeqCst);
        if self.state.word.load(Relaxed) == 0 { Rung::default() } else { self.wake() }
    }

    #[cold]
    fn wake(&self) -> Rung {
        self.ringer_cpu.store(current_cpu(), Relaxed);
        self.rung_at.store(clock::now(), Relaxed);
        let state = self.state.word.swap(0, SeqCst);
        let rung = Rung { sleeper: state & SLEEPER != 0, watcher: state & WATCHER != 0 };
        if rung.sleeper {
            self.state.wake();
        }
        rung
    }

    /// Wakes a sleeper whatever the shared word says.
    pub(crate) fn force_wake(&self) {
        self.state.word.fetch_and(!SLEEPER, SeqCst);
        self.state.wake();
    }

    /// Asks the next ring to report a watcher. Look once more afterwards.
    pub(crate) fn watch(&self) {
        self.state.word.fetch_or(WATCHER, Relaxed);
        fence(SeqCst);
    }

    /// Sleeps once, unless `ready`. It may return early for no reason.
    pub(crate) fn sleep(&self, until: Deadline, ready: impl FnOnce() -> bool) {
        let announced = self.state.word.fetch_or(SLEEPER, Relaxed) | SLEEPER;
        fence(SeqCst);
        if !ready() {
            self.state.wait(announced, until);
        }
        self.state.word.fetch_and(!SLEEPER, Relaxed);
    }

    pub(crate) fn rung_at(&self) -> Nanos {
        self.rung_at.load(Relaxed)
    }

    /// Whether polling here would only keep the ringer from running.
    #[inline]
    pub(crate) fn ringer_shares_our_cpu(&self) -> bool {
        self.ringer_cpu.load(Relaxed) == current_cpu()
    }
}

#[inline]
fn current_cpu() -> u32 {
    // loom needs every run of a model to take the same steps.
    if cfg!(loom) { 1 } else { rustix::thread::sched_getcpu() as u32 + 1 }
}
