//! The least that the hardware needs: one stamp each way, polled for ever.
#![allow(unsafe_code)]

use std::hint::spin_loop;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Context, Result};
use burst_fmq::{Access, Mapping, socket};

use super::{Address, Caller};
use crate::work::{add_one, check, fill};

const SPACING: usize = 128;

/// The request's stamp, the reply's stamp, the input and the output, each on lines of its own.
struct Exchange {
    mapping: Mapping,
    words: usize,
}

impl Exchange {
    fn payload_bytes(words: usize) -> usize {
        (words * 4).next_multiple_of(SPACING)
    }

    fn size(words: usize) -> usize {
        2 * (SPACING + Self::payload_bytes(words))
    }

    /// The side that has the turn, by the stamps, is the only one that touches the payloads.
    fn parts(&mut self) -> ([&AtomicU64; 2], [&mut [u32]; 2]) {
        let payload = |index| 2 * SPACING + index * Self::payload_bytes(self.words);
        let start = self.mapping.start();
        // SAFETY: the four parts are aligned, disjoint, and within the `size` that was mapped.
        unsafe {
            let stamps = [0, SPACING].map(|offset| start.add(offset).cast().as_ref());
            let slice = |index| {
                std::slice::from_raw_parts_mut(
                    start.add(payload(index)).cast().as_ptr(),
                    self.words,
                )
            };
            (stamps, [0, 1].map(slice))
        }
    }

    fn wait(&mut self, stamp: usize, calls: u64) {
        let stamp = self.parts().0[stamp];
        while stamp.load(Acquire) != calls {
            spin_loop();
        }
    }
}

pub struct Client {
    exchange: Exchange,
    calls: u64,
}

impl Client {
    pub fn connect(address: &Address) -> Result<Self> {
        let (mapping, memory) = Mapping::create(Exchange::size(address.words))?;
        socket::send(&UnixStream::connect(&address.path)?, &[], &[memory.as_fd()])?;
        Ok(Self { exchange: Exchange { mapping, words: address.words }, calls: 0 })
    }
}

impl Caller for Client {
    fn call(&mut self, value: u32) -> Result<()> {
        self.calls += 1;
        let ([request, _], [input, _]) = self.exchange.parts();
        fill(input, value);
        request.store(self.calls, Release);
        self.exchange.wait(1, self.calls);
        check(self.exchange.parts().1[1], value)
    }
}

pub fn serve(address: &Address, ready: impl FnOnce() -> Result<()>) -> Result<()> {
    let listener = UnixListener::bind(&address.path)?;
    ready()?;
    let memory =
        socket::receive(&listener.accept()?.0, 0)?.descriptors.pop().context("no memory")?;
    let mapping =
        Mapping::sealed(memory, 0, Exchange::size(address.words) as u64, Access::ReadWrite)?;
    let mut exchange = Exchange { mapping, words: address.words };
    for calls in 1.. {
        exchange.wait(0, calls);
        let ([_, reply], [input, output]) = exchange.parts();
        add_one((&*input).into(), output.into());
        reply.store(calls, Release);
    }
    Ok(())
}
