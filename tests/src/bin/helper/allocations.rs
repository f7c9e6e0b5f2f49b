//! Counts every use of the heap in this process.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static BY_PROCESS: AtomicU64 = AtomicU64::new(0);
static IN_USE: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static BY_THREAD: Cell<u64> = const { Cell::new(0) };
}

/// Allocations and frees by all threads so far.
pub fn by_process() -> u64 {
    BY_PROCESS.load(Relaxed)
}

/// Allocations and frees by this thread so far.
pub fn by_thread() -> u64 {
    BY_THREAD.get()
}

/// Bytes that have been allocated and not freed.
pub fn in_use() -> u64 {
    IN_USE.load(Relaxed)
}

fn count(bytes: isize) {
    IN_USE.fetch_add(bytes as u64, Relaxed);
    BY_PROCESS.fetch_add(1, Relaxed);
    BY_THREAD.set(BY_THREAD.get() + 1);
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
