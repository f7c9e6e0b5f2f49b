//! A thread of ours that a caller may wait for.

use std::thread::{self, JoinHandle};

use burst_fmq::fork::Origin;

use crate::{Error, Result};

/// Dropping it lets the thread go on. In a forked child the thread does not exist, and is left alone.
#[derive(Debug)]
pub(crate) struct Task<T> {
    thread: Option<JoinHandle<Result<T>>>,
    origin: Origin,
}

impl<T: Send + 'static> Task<T> {
    pub fn spawn(name: &str, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let thread = thread::Builder::new().name(name.into()).spawn(work)?;
        Ok(Self { thread: Some(thread), origin: Origin::here() })
    }

    pub fn is_finished(&self) -> bool {
        self.origin.is_inherited() || self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn wait(mut self) -> Result<T> {
        let thread = self.thread.take_if(|_| !self.origin.is_inherited()).ok_or(Error::Forked)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.thread.take());
        }
    }
}
