//! What a peer needs to attach the other end of a queue.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use zerocopy::{FromBytes, IntoBytes};

use crate::{SetupError, socket};

/// The last byte is the version of the memory layout.
const MAGIC: u64 = u64::from_le_bytes(*b"fmqueue1");

/// The unattached end of a queue. Attaching checks every field.
#[derive(Debug)]
pub struct Descriptor {
    /// The sealed memfd that holds the queue.
    pub memory: OwnedFd,
    /// How many elements it holds.
    pub capacity: u64,
    /// The size of one element in bytes.
    pub element_size: u64,
}

impl Descriptor {
    /// Sends this descriptor as one [`socket`] message.
    pub fn send(self, socket: &UnixStream) -> std::io::Result<()> {
        let fields = [MAGIC, self.capacity, self.element_size];
        socket::send(socket, fields.as_bytes(), &[self.memory.as_fd()])
    }

    /// Receives what [`Self::send`] sent.
    pub fn receive(socket: &UnixStream) -> Result<Self, SetupError> {
        let message = socket::receive(socket, size_of::<[u64; 3]>())?;
        match (<[u64; 3]>::read_from_bytes(&message.bytes), message.descriptors.into_iter().next())
        {
            (Ok([MAGIC, capacity, element_size]), Some(memory)) => {
                Ok(Self { memory, capacity, element_size })
            }
            _ => Err(SetupError::NotADescriptor),
        }
    }
}
