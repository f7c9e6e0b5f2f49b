//! Counts the use of something limited, and gives it back on drop.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use burst_protocol::{Failure, Status};

#[derive(Debug)]
pub(crate) struct Quota {
    name: &'static str,
    limit: u64,
    used: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Charge {
    quota: Arc<Quota>,
    amount: u64,
}

impl Quota {
    pub fn new(name: &'static str, limit: u64) -> Arc<Self> {
        Arc::new(Self { name, limit, used: AtomicU64::new(0) })
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn charge(self: &Arc<Self>, amount: u64) -> Result<Charge, Failure> {
        let Self { name, limit, used } = &**self;
        let add = |used: u64| used.checked_add(amount).filter(|total| total <= limit);
        match used.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Charge { quota: Arc::clone(self), amount }),
            Err(used) => Err(Failure::new(
                if amount > *limit {
                    Status::ResourceExhaustedPersistent
                } else {
                    Status::ResourceExhaustedTransient
                },
                format!(
                    "the server's limit on {name} is {limit}: {used} in use, and {amount} more asked for"
                ),
            )),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.quota.used.fetch_sub(self.amount, Relaxed);
    }
}

/// The failure for a resource that the system, not one of our limits, has refused.
pub(crate) fn system_refused(what: &str, error: impl std::fmt::Display) -> Failure {
    Failure::new(Status::ResourceExhaustedTransient, format!("the server cannot {what}: {error}"))
}
