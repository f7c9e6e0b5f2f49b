//! Keeps a forked child from harming its parent.
//!
//! A child that kept its parent's sockets open would hide the parent's death from the peer, and
//! one that used an inherited queue would be a second producer. So in a child, every [`Socket`]
//! is replaced by a dead descriptor and every [`Origin`] reports that it was inherited.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static FORKS: AtomicU32 = AtomicU32::new(0);
static SOCKETS: Mutex<Sockets> = Mutex::new(Sockets { open: BTreeSet::new(), stand_in: None });

struct Sockets {
    open: BTreeSet<RawFd>,
    /// Put in each socket's place, so that its number stays taken until its owner closes it.
    stand_in: Option<OwnedFd>,
}

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<MutexGuard<'static, Sockets>>> = const { RefCell::new(None) };
}

/// Remembers which process made a value.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// The calling process.
    pub fn here() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers live for ever, and the child's makes only async-signal-safe calls.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child));
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether the value has reached the calling process through `fork`.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A Unix socket that forked children do not keep open.
#[derive(Debug)]
pub struct Socket(UnixStream);

impl Socket {
    /// Takes charge of a socket.
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Origin::here();
        let mut sockets = sockets();
        if sockets.stand_in.is_none() {
            sockets.stand_in = Some(UnixStream::pair()?.0.into());
        }
        sockets.open.insert(stream.as_raw_fd());
        Ok(Self(stream))
    }
}

impl Deref for Socket {
    type Target = UnixStream;

    fn deref(&self) -> &UnixStream {
        &self.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        sockets().open.remove(&self.0.as_raw_fd());
    }
}

fn sockets() -> MutexGuard<'static, Sockets> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_ACROSS_FORK.try_with(|held| held.replace(Some(sockets())));
}

extern "C" fn after_fork() {
    let _ = HELD_ACROSS_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Ok(Some(sockets)) = HELD_ACROSS_FORK.try_with(RefCell::take) else { return };
    let Some(stand_in) = &sockets.stand_in else { return };
    for &socket in &sockets.open {
        // SAFETY: a `Socket` owns this number, and expects it to be replaced here.
        unsafe { libc::dup3(stand_in.as_raw_fd(), socket, libc::O_CLOEXEC) };
    }
}
