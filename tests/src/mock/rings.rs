//! A mock peer's ends of a burst's two rings.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU32;

use burst_fmq::wait::{Budget, Waiter};
use burst_fmq::{Access, Consumer, Deadline, Descriptor, Error, Mapping, Producer, WaitPolicy};
use burst_protocol::Datum;
use burst_protocol::control::{BurstSetup, Id};

use crate::PATIENCE;

/// A client's outgoing ring is that of the requests, and a server's that of the results.
pub struct Rings {
    /// The burst.
    pub id: Id,
    /// The ring that this peer writes.
    pub outgoing: Producer<Datum>,
    /// The ring that this peer reads.
    pub incoming: Consumer<Datum>,
    /// Every byte of the request ring and of the result ring.
    pub raw: [Mapping; 2],
    pub(super) doorbell: Option<OwnedFd>,
}

impl Rings {
    /// A client's ends, and the memories to send.
    pub fn create([requests, results]: [u64; 2]) -> (Self, [OwnedFd; 2]) {
        let (outgoing, requests) = Producer::create(requests as usize).unwrap();
        let (incoming, results) = Consumer::create(results as usize).unwrap();
        let memories = [requests.memory, results.memory];
        let raw = memories.each_ref().map(map_whole);
        (Self { id: 0, outgoing, incoming, raw, doorbell: None }, memories)
    }

    /// A server's ends, and the doorbell to send.
    pub(super) fn attach(id: Id, setup: BurstSetup, memories: Vec<OwnedFd>) -> (Self, UnixStream) {
        let [requests, results]: [OwnedFd; 2] = memories.try_into().unwrap();
        let raw = [&requests, &results].map(map_whole);
        let element_size = size_of::<Datum>() as u64;
        let ring = |memory, capacity| Descriptor { memory, capacity, element_size };
        let mut incoming = Consumer::attach(ring(requests, setup.request_capacity)).unwrap();
        let mut outgoing = Producer::attach(ring(results, setup.result_capacity)).unwrap();
        *incoming.waiter() = Waiter::new(WaitPolicy::Sleep, Budget::of_process());
        let (ours, theirs) = UnixStream::pair().unwrap();
        outgoing.set_doorbell(ours.into());
        (Self { id, outgoing, incoming, raw, doorbell: None }, theirs)
    }

    /// Waits for the next packet; `None` if the other end has closed the ring.
    pub fn receive(&mut self) -> Option<Vec<Datum>> {
        let waited = self.incoming.wait(1, Deadline::after(PATIENCE), || ());
        assert_ne!(waited, Err(Error::TimedOut));
        self.try_receive()
    }

    /// The futex word on which the reader of the request ring sleeps.
    pub fn request_futex(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned and mapped while `self` lives, and others use it atomically.
        unsafe { self.raw[0].locate(128, 4).unwrap().cast().as_ref() }
    }

    /// Overwrites a few random words of either ring, mostly with values that could be true.
    pub fn scribble(&self, random: &mut fastrand::Rng) {
        for _ in 0..random.u8(1..4) {
            let word = if random.bool() { random.u64(0..40) } else { random.u64(..) };
            let offset = random.usize(0..16) * 64 + random.usize(0..3) * 4;
            let _ = self.raw[random.usize(0..2)].write(offset, &word.to_ne_bytes());
        }
    }

    pub(super) fn try_receive(&mut self) -> Option<Vec<Datum>> {
        let mut packet = Vec::new();
        self.incoming.read_through(&mut packet, |datum| datum.more == 0).ok().map(|()| packet)
    }
}

fn map_whole(memory: &OwnedFd) -> Mapping {
    let len = rustix::fs::fstat(memory).unwrap().st_size as u64;
    Mapping::sealed(memory, 0, len, Access::ReadWrite).unwrap()
}
