//! Reusable executions: set up once, then one short record each way for every call.

mod builder;
mod layout;

use std::future::poll_fn;

pub use builder::{Binding, ExecutionBuilder};
use burst_fmq::{Access, Deadline};
use burst_model::{Element, Signature};
use burst_protocol::request as wire;
use burst_protocol::result::Timing;
use layout::{Layout, Port, Sides, own_ports};

use crate::channel::{Channel, Definition, TO_THE_END, Ticket};
use crate::key::{find, find_typed};
use crate::memory::Exclusive;
use crate::operands::Pools;
use crate::{Burst, Error, Hold, Key, Result};

/// A request that the server has checked once, with buffers that both sides use in place.
///
/// Write the inputs, [`run`](Self::run), read the outputs, and repeat. Inputs keep their values.
/// Each execution has at most one call in flight, during which its buffers cannot be reached; make
/// several to queue calls on one burst. After a missed deadline it can be used again at once.
///
/// [`submit`](Self::submit) and [`poll`](Self::poll) suit a real-time thread: they never allocate,
/// wait for a lock, block or fault a page, and their only system call is to wake the server. The
/// exceptions are an output that does not fit its buffer, and a result too large for the ring.
pub struct Execution {
    burst: Burst,
    settings: wire::Request,
    layout: Layout,
    memory: Exclusive,
    defined: Defined,
    sides: Sides,
    /// The sides that the last call used, if it succeeded.
    result: Option<Sides>,
    feeds_back: bool,
    ticket: Ticket,
}

#[derive(Default)]
struct Defined {
    epoch: u64,
    definitions: Vec<Definition>,
    _holds: Vec<Hold>,
}

impl Execution {
    fn new(burst: Burst, mut layout: Layout, settings: wire::Request) -> Result<Self> {
        let memory = Exclusive::new(layout.arrange(burst.signature())?)?;
        let mut ticket = Ticket::new(burst.signature());
        let defined = define(
            &burst,
            &mut burst.lock_live(None)?.channel,
            &layout,
            &settings,
            &memory,
            &mut ticket,
            None,
        )?;
        let (sides, feeds_back) = (Sides::default(), layout.feeds_back());
        Ok(Self {
            burst,
            settings,
            layout,
            memory,
            defined,
            sides,
            result: None,
            feeds_back,
            ticket,
        })
    }

    /// The model's inputs and outputs.
    #[inline]
    pub fn signature(&self) -> &Signature {
        self.burst.signature()
    }

    /// An input's elements, which must be stored as `T`.
    #[inline]
    pub fn input_mut<T: Element>(&mut self, key: impl Key) -> Result<&mut [T]> {
        self.input_bytes_mut(find_typed::<T>(key, &self.signature().inputs)?)
            .map(bytemuck::cast_slice_mut)
    }

    /// An input's elements as bytes.
    #[inline]
    pub fn input_bytes_mut(&mut self, key: impl Key) -> Result<&mut [u8]> {
        let port = own(&self.layout.inputs[find(key, &self.burst.signature().inputs)?])?;
        self.check_not_in_flight()?;
        self.memory.bytes_mut(port.offset(self.sides), port.len)
    }

    /// Copies an input in from ordinary memory.
    #[inline]
    pub fn set_input<T: Element>(&mut self, key: impl Key, values: &[T]) -> Result<()> {
        let input = self.input_mut(key)?;
        if input.len() != values.len() {
            return Err(Error::invalid(format!(
                "input {key:?} has {} elements, not {}",
                input.len(),
                values.len()
            )));
        }
        input.copy_from_slice(values);
        Ok(())
    }

    /// An output of the last call, which must be stored as `T`.
    #[inline]
    pub fn output<T: Element>(&self, key: impl Key) -> Result<&[T]> {
        self.output_bytes(find_typed::<T>(key, &self.signature().outputs)?)
            .map(bytemuck::cast_slice)
    }

    /// An output of the last call, as bytes.
    #[inline]
    pub fn output_bytes(&self, key: impl Key) -> Result<&[u8]> {
        let index = find(key, &self.signature().outputs)?;
        let (port, sides) = (own(&self.layout.outputs[index])?, self.last_result()?);
        if port.is_open {
            self.open_output(index, port, sides)
        } else {
            self.memory.bytes(port.offset(sides), port.len)
        }
    }

    #[inline(never)]
    fn open_output(&self, index: usize, port: &Port, sides: Sides) -> Result<&[u8]> {
        let (_, len) = self.ticket.shape(self.signature(), index)?;
        match self.ticket.spill(index) {
            Some(spill) => spill.bytes(0, len),
            None if len <= port.len => self.memory.bytes(port.offset(sides), len),
            None => Err(Error::protocol(format!("output {index} is larger than its memory"))),
        }
    }

    /// The dimensions of an output of the last call.
    pub fn output_dims(
        &self,
        key: impl Key,
    ) -> Result<impl std::ops::Deref<Target = [usize]> + std::fmt::Debug> {
        self.last_result()?;
        Ok(self.ticket.shape(self.signature(), find(key, &self.signature().outputs)?)?.0)
    }

    /// How long the last call took in the server, if that was asked for and the call succeeded.
    pub fn timing(&self) -> Option<Timing> {
        self.result.and(self.ticket.delivery.reply.timing)
    }

    /// Makes a call and waits for it, within the burst's timeout.
    #[inline]
    pub fn run(&mut self) -> Result<()> {
        self.call(None)
    }

    /// Makes a call and waits for it until the deadline.
    #[inline]
    pub fn run_until(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.call(Some(deadline.into()))
    }

    /// Makes a call as a future, for any runtime. If that is dropped, the call stays in flight.
    pub async fn run_async(&mut self) -> Result<()> {
        self.refresh()?;
        self.submit()?;
        self.finished().await
    }

    /// Sends a call, which has the burst's timeout.
    #[inline]
    pub fn submit(&mut self) -> Result<()> {
        self.start(None)
    }

    /// Sends a call that the server skips, and we give up, at the deadline.
    #[inline]
    pub fn submit_until(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.start(Some(deadline.into()))
    }

    /// Whether the call has succeeded yet. Any error but [`Error::Busy`] ends it.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        self.collect(None)
    }

    /// Waits for the call, until its deadline. Any error but [`Error::Busy`] ends it.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        self.collect(TO_THE_END).map(drop)
    }

    /// As [`Self::wait`], but returns false at `moment` and leaves the call in flight.
    pub fn wait_until(&mut self, moment: impl Into<Deadline>) -> Result<bool> {
        self.collect(Some(moment.into()))
    }

    /// Gives up the call in flight, if there is one. The server may still run it, and if more
    /// than one is given up, on inputs that have been written since.
    pub fn abandon(&mut self) -> Result<()> {
        if !self.ticket.abandon() {
            return Ok(());
        }
        self.burst.note_abandoned_call();
        self.move_to_spare_inputs()
    }

    /// As [`Self::wait`], as a future.
    pub async fn finished(&mut self) -> Result<()> {
        if self.result.is_some() {
            return Ok(());
        }
        let claimed = poll_fn(|context| self.burst.poll_claim(&mut self.ticket, context)).await;
        self.conclude(claimed)
    }

    /// Does what [`Self::submit`] must not: reconnects if the server has gone and that is allowed,
    /// and grows buffers that the last outputs did not fit. [`Self::run`] does this by itself.
    pub fn refresh(&mut self) -> Result<()> {
        self.refresh_by(None)
    }

    fn refresh_by(&mut self, deadline: Option<Deadline>) -> Result<()> {
        self.check_not_in_flight()?;
        let channel = &mut self.burst.lock_live(deadline)?.channel;
        if channel.epoch == self.defined.epoch && self.ticket.delivery.spills.is_empty() {
            return Ok(());
        }
        let mut layout = self.layout.clone();
        for (index, port) in layout.outputs.iter_mut().enumerate() {
            port.len =
                self.ticket.spill(index).map_or(port.len, |spill| spill.size().next_power_of_two());
        }
        // New memory even at the old size: a server that we have left may still be writing.
        let mut memory = Exclusive::new(layout.arrange(self.burst.signature())?)?;
        for port in own_ports(&layout.inputs) {
            let offset = port.offset(self.sides);
            memory
                .bytes_mut(offset, port.len)?
                .copy_from_slice(self.memory.bytes(offset, port.len)?);
        }
        self.result = None;
        self.defined = define(
            &self.burst,
            channel,
            &layout,
            &self.settings,
            &memory,
            &mut self.ticket,
            deadline,
        )?;
        (self.layout, self.memory) = (layout, memory);
        Ok(())
    }

    fn call(&mut self, deadline: Option<Deadline>) -> Result<()> {
        self.check_not_in_flight()?;
        self.result = None;
        let mut line = self.burst.lock_live(deadline)?;
        if line.channel.epoch != self.defined.epoch || !self.ticket.delivery.spills.is_empty() {
            drop(line);
            return self.refresh_and_call(deadline);
        }
        let (id, deadline) = (self.defined.id(self.sides), self.burst.admit(deadline)?);
        if line.channel.send_run_and_glance(id, deadline, &mut self.ticket)? {
            self.prefetch();
            drop(line);
            self.succeed();
            return Ok(());
        }
        let claimed = self.burst.claim(&mut line.channel, &mut self.ticket, TO_THE_END);
        drop(line);
        self.conclude(claimed.map(drop))
    }

    #[cold]
    fn refresh_and_call(&mut self, deadline: Option<Deadline>) -> Result<()> {
        self.refresh_by(deadline)?;
        self.call(deadline)
    }

    /// As [`Self::submit_until`], but returns true if the call has succeeded within a moment.
    ///
    /// This is the first step of [`Self::run_until`], for a caller that waits in its own way. It
    /// polls for a few microseconds at most, and only if the last answer came that soon.
    #[inline]
    pub fn submit_and_glance(&mut self, deadline: impl Into<Deadline>) -> Result<bool> {
        self.start_with(Some(deadline.into()), Channel::send_run_and_glance).inspect(|&done| {
            if done {
                self.prefetch();
                self.succeed();
            }
        })
    }

    fn start(&mut self, deadline: Option<Deadline>) -> Result<()> {
        self.start_with(deadline, Channel::send_run)
    }

    #[inline(always)]
    fn start_with<T>(
        &mut self,
        deadline: Option<Deadline>,
        send: impl FnOnce(&mut Channel, wire::ExecutionId, Deadline, &mut Ticket) -> Result<T>,
    ) -> Result<T> {
        self.check_not_in_flight()?;
        self.result = None;
        let channel = &mut self.burst.lock()?.channel;
        if channel.epoch != self.defined.epoch {
            return Err(Error::ServerDied);
        }
        send(channel, self.defined.id(self.sides), self.burst.admit(deadline)?, &mut self.ticket)
    }

    #[inline]
    fn collect(&mut self, patience: Option<Deadline>) -> Result<bool> {
        if self.result.is_some() {
            return Ok(true);
        }
        let claimed = self.burst.claim(&mut self.burst.lock()?.channel, &mut self.ticket, patience);
        if matches!(claimed, Ok(false)) {
            return Ok(false);
        }
        self.conclude(claimed.map(drop)).map(|()| true)
    }

    /// The caller is about to read the outputs and then write the inputs; both can be on their way.
    #[inline(always)]
    fn prefetch(&self) {
        for (ports, access) in
            [(&self.layout.outputs, Access::ReadOnly), (&self.layout.inputs, Access::ReadWrite)]
        {
            for port in ports.iter().filter(|port| !port.takes_turns) {
                match &port.binding {
                    None => self.memory.prefetch(port.offset(self.sides), port.len, access),
                    Some(Binding::Region(it)) => {
                        it.memory.mapping().prefetch(it.offset, it.len, access)
                    }
                    Some(_) => {}
                }
            }
        }
    }

    #[inline(never)]
    fn conclude(&mut self, claimed: Result<()>) -> Result<()> {
        self.prefetch();
        if std::mem::take(&mut self.ticket.may_be_running) {
            self.move_to_spare_inputs()?;
        }
        claimed?;
        self.ticket.outcome()?;
        self.succeed();
        Ok(())
    }

    #[inline(always)]
    fn succeed(&mut self) {
        self.result = Some(self.sides);
        self.sides.turned ^= self.feeds_back;
    }

    /// After a missed deadline the spares are free: any earlier call on them has been answered, since this one was next.
    #[cold]
    fn move_to_spare_inputs(&mut self) -> Result<()> {
        let (old, new) = (self.sides, Sides { spare: !self.sides.spare, ..self.sides });
        for port in own_ports(&self.layout.inputs).filter(|port| !port.takes_turns) {
            self.memory.copy_within(port.offset(old), port.offset(new), port.len)?;
        }
        self.sides = new;
        Ok(())
    }

    #[inline]
    fn check_not_in_flight(&self) -> Result<()> {
        if self.ticket.deadline().is_some() { Err(Error::InFlight) } else { Ok(()) }
    }

    #[inline]
    fn last_result(&self) -> Result<Sides> {
        self.check_not_in_flight()?;
        let Some(sides) = self.result else { return Err(Error::NoResult) };
        Ok(sides)
    }
}

impl Defined {
    #[inline]
    fn id(&self, sides: Sides) -> wire::ExecutionId {
        self.definitions[sides.index()].id
    }
}

fn define(
    burst: &Burst,
    channel: &mut Channel,
    layout: &Layout,
    settings: &wire::Request,
    memory: &Exclusive,
    ticket: &mut Ticket,
    deadline: Option<Deadline>,
) -> Result<Defined> {
    let own = memory.hold_in(burst.cache());
    let (mut holds, mut definitions) = (vec![own.clone()], Vec::new());
    for sides in layout.all_sides() {
        let mut request = settings.clone();
        let mut pools = Pools::new(burst, channel, &mut request.pools, &mut holds);
        let mut operands = |ports: &[Port]| {
            ports
                .iter()
                .map(|port| port.operand(sides, own.slot(), &mut pools))
                .collect::<Result<_>>()
        };
        (request.inputs, request.outputs) = (operands(&layout.inputs)?, operands(&layout.outputs)?);
        definitions.push(channel.define(
            burst.next_execution_id()?,
            &request,
            deadline.unwrap_or_else(|| burst.setup_deadline()),
            ticket,
        )?);
    }
    Ok(Defined { epoch: channel.epoch, definitions, _holds: holds })
}

#[inline]
fn own(port: &Port) -> Result<&Port> {
    match port.binding {
        None => Ok(port),
        Some(_) => Err(Error::invalid("that argument is bound to a place outside the execution")),
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        if self.ticket.deadline().is_some() {
            self.burst.note_abandoned_call();
        }
    }
}

impl std::fmt::Debug for Execution {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Execution").field(self.signature()).finish()
    }
}
