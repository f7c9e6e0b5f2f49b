//! Holds a call inside the server until the test lets it go, so that no test has to guess a delay.
//!
//! The gated models take a gate's order and four words. They count their entries in the gate, wait
//! as ordered, and only then read the words and write the answer.

use std::sync::Arc;

use burst_client::{Burst, Execution, Memory, Output, Region, Request};
use burst_server::{Call, Failure, Invocation, Model, RunError, Runner, Signature, TensorSpec};

use crate::{eventually, ms};

/// What a call does at the gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Waits, ignoring deadlines and hang-ups.
    Wedge,
    /// Waits, with checkpoints.
    Wait,
    /// Goes on.
    Pass,
    /// Returns an error.
    Fail,
    /// Panics.
    Panic,
}

/// The test's side of a gate.
pub struct Gate {
    order: Region,
    entries: Region,
}

impl Gate {
    /// A gate that no call has entered.
    pub fn new(order: Order) -> Self {
        let memory = Memory::new(8).unwrap();
        let gate = Self { order: memory.region(0..4), entries: memory.region(4..8) };
        gate.set(order);
        gate
    }

    /// The order and the count of entries, as two words.
    pub fn memory(&self) -> &Memory {
        &self.order.memory
    }

    /// Changes the order, also for calls that are waiting.
    pub fn set(&self, order: Order) {
        self.memory().write(0, &[order as u32]).unwrap();
    }

    /// How many calls have reached the backend.
    pub fn entries(&self) -> u32 {
        let mut count = [0];
        self.memory().read(4, &mut count).unwrap();
        count[0]
    }

    /// Waits until exactly this many have.
    #[track_caller]
    pub fn await_entries(&self, count: u32) {
        eventually(count, || self.entries());
    }

    /// A request that lacks only the input `x` and the output `y`.
    pub fn partial_request(&self) -> Request<'_> {
        Request::new().input(&self.order).output(&self.entries)
    }

    /// A request whose output `y` is returned.
    pub fn request<'a>(&'a self, x: &'a [u32]) -> Request<'a> {
        self.partial_request().input(x).output(Output::RETURNED)
    }

    /// An execution with its own `x` and `y`.
    pub fn execution(&self, burst: &Burst) -> Execution {
        let builder = burst.execution_builder().bind_input("order", self.order.clone());
        builder.bind_output("entries", self.entries.clone()).build().unwrap()
    }
}

/// `y = x + 1`, or with state the sum of every `x` so far.
#[derive(Clone)]
struct Gated {
    signature: Signature,
    total: [u32; 4],
}

pub(crate) fn model(stateful: bool) -> Arc<dyn Model> {
    let words = |name, len| TensorSpec::of::<u32>(name, [len]);
    let inputs = vec![words("order", 1), words("x", 4)];
    let outputs = vec![words("entries", 1), words("y", 4)];
    Arc::new(Gated {
        signature: Signature { inputs, outputs, stateful, ..Signature::default() },
        total: [0; 4],
    })
}

impl Model for Gated {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn runner(&self) -> Result<Box<dyn Runner>, Failure> {
        Ok(Box::new(self.clone()))
    }
}

impl Runner for Gated {
    fn run(&mut self, call: &Invocation<'_>) -> Result<(), RunError> {
        let entries = call.write::<u32>(0)?;
        entries.set(0, entries.get(0).wrapping_add(1));
        loop {
            match call.read::<u32>(0)?.get(0) {
                order if order == Order::Wedge as u32 => {}
                order if order == Order::Wait as u32 => call.checkpoint()?,
                order if order == Order::Pass as u32 => break,
                order if order == Order::Panic as u32 => panic!("ordered to panic"),
                _ => return Err(RunError::Failed("ordered to fail".into())),
            }
            std::thread::sleep(ms(1));
        }
        for (total, x) in self.total.iter_mut().zip(call.read::<u32>(1)?.iter()) {
            *total = x.wrapping_add(if self.signature.stateful { *total } else { 1 });
        }
        call.write::<u32>(1)?.store(0, self.total);
        Ok(())
    }

    fn reset(&mut self) {
        self.total = [0; 4];
    }
}
