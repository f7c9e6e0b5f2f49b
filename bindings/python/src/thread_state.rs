//! Keeps Python's record of a server thread between calls.
//!
//! Otherwise each call would build and destroy one, and `threading.local` would forget.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use pyo3::ffi::{PyGILState_Ensure, PyGILState_Release, PyGILState_STATE};
use pyo3::prelude::*;

/// One count on the calling thread's state, which lives until its count is zero.
pub struct ThreadState {
    held: PyGILState_STATE,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl ThreadState {
    /// `None` once the interpreter is shutting down.
    pub fn keep() -> Option<Self> {
        // SAFETY: we are attached, so this only counts.
        let held = Python::try_attach(|_| unsafe { PyGILState_Ensure() })?;
        Some(Self { held, _stays_on_its_thread: PhantomData })
    }
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: this undoes our count on the same thread, attached as we were then.
        Python::try_attach(|_| unsafe { PyGILState_Release(self.held) });
    }
}
