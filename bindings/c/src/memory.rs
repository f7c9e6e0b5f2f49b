//! Shared memory that outlives any one execution.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use burst_client::{self as client, Access, Error};

use crate::error::{ErrorReport, Fault, Status, create, free};

/// Bytes that the server uses in place. Leave them alone while a call on them may be running.
pub struct Memory(pub(crate) client::Memory);

/// Makes zeroed memory. It has no name and needs no cleaning up.
#[unsafe(no_mangle)]
pub extern "C" fn burst_memory_create(
    size: usize,
    memory: Option<&mut MaybeUninit<Option<Box<Memory>>>>,
    error: Option<&mut MaybeUninit<ErrorReport>>,
) -> Status {
    create(memory, error, || Ok(Memory(client::Memory::new(size)?)))
}

/// Maps a range of a file, memfd or POSIX segment. `fd` is duplicated, and stays yours.
///
/// Unless its size is sealed, only a server of the same user accepts it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn burst_memory_map(
    fd: c_int,
    offset: u64,
    size: u64,
    writable: bool,
    memory: Option<&mut MaybeUninit<Option<Box<Memory>>>>,
    error: Option<&mut MaybeUninit<ErrorReport>>,
) -> Status {
    create(memory, error, || {
        if fd < 0 {
            return Err(Fault::Invalid(format!("{fd} is not a descriptor")));
        }
        // SAFETY: it is not -1, and the caller keeps it open during this call.
        let file = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
        let access = if writable { Access::ReadWrite } else { Access::ReadOnly };
        Ok(Memory(client::Memory::map(file.map_err(Error::from)?, offset, size, access)?))
    })
}

/// The first byte, valid until the handle is freed; NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn burst_memory_data(memory: Option<&Memory>) -> *mut c_void {
    memory.map_or(std::ptr::null_mut(), |memory| memory.0.as_ptr().cast())
}

/// The size in bytes; 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn burst_memory_size(memory: Option<&Memory>) -> usize {
    memory.map_or(0, |memory| memory.0.size())
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn burst_memory_free(memory: Option<Box<Memory>>) {
    free(memory);
}
