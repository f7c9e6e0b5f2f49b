//! Survives `SIGBUS` in a mapping whose file was cut short, by mapping zeros over it.
//!
//! The handler may interrupt anything, so it takes no lock and allocates nothing: it searches a
//! fixed table of atomics. A signal that is not ours goes to the handler that was there before.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::SetupError;

const MAX_GUARDS: usize = 16_384;

/// Free while `start` is zero. `end` is set last and cleared first, so a half-made entry is empty.
#[derive(Debug)]
struct Entry {
    start: AtomicUsize,
    end: AtomicUsize,
    fired: AtomicBool,
}

static TABLE: [Entry; MAX_GUARDS] = [const {
    Entry { start: AtomicUsize::new(0), end: AtomicUsize::new(0), fired: AtomicBool::new(false) }
}; MAX_GUARDS];
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Protects a range of addresses while it lives.
#[derive(Debug)]
pub(crate) struct Guard(&'static Entry);

impl Guard {
    /// # Safety
    /// The pages of `range` must be one mapping that outlives the guard and may turn to zeros.
    pub(crate) unsafe fn new(range: Range<usize>) -> Result<Self, SetupError> {
        PREVIOUS.get_or_init(install);
        let start = range.start & !(rustix::param::page_size() - 1);
        let entry = TABLE
            .iter()
            .filter(|entry| entry.start.load(SeqCst) == 0)
            .find(|entry| entry.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok())
            .ok_or(SetupError::TooManyUnsealed(MAX_GUARDS))?;
        entry.fired.store(false, SeqCst);
        entry.end.store(range.end, SeqCst);
        Ok(Self(entry))
    }

    #[inline]
    pub(crate) fn has_fired(&self) -> bool {
        // Keeps the compiler from moving the accesses that may fault past this load.
        std::sync::atomic::compiler_fence(SeqCst);
        self.0.fired.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

fn install() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and `on_bus_error` has the SA_SIGINFO signature.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, with an address when it raised the signal itself.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr() as usize) };
    if !address.is_some_and(replace_with_zeros) {
        pass_on(signal, info, context);
    }
}

fn replace_with_zeros(address: usize) -> bool {
    TABLE.iter().any(|entry| {
        let (start, end) = (entry.start.load(SeqCst), entry.end.load(SeqCst));
        // Loading `start` again rules out halves of two different guards.
        if start == 0 || !(start..end).contains(&address) || entry.start.load(SeqCst) != start {
            return false;
        }
        entry.fired.store(true, SeqCst);
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the faulting thread is using this mapping, so it is alive, and its guard allows zeros.
        unsafe { mmap_anonymous(start as *mut c_void, end - start, protection, flags) }.is_ok()
    })
}

fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Simple = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: `previous` came from the kernel, and its flags say which signature the handler has.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, Simple>(handler)(signal),
        }
    }
}
