//! The thread of one burst: receive, decode, resolve, validate, execute, send.

mod binding;
mod cache;
mod engine;
mod invocation;
mod mailbox;

use std::num::NonZero;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use burst_fmq::wait::Waiter;
use burst_fmq::{Consumer, Deadline, Descriptor, Error, Producer, WaitPolicy, clock};
use burst_protocol::control::{Answer, BurstSetup, Id, Parcel, ServerMessage};
use burst_protocol::request::{self, Command, ExecutionId};
use burst_protocol::result::Reply;
use burst_protocol::{Datum, Failure, MAX_PACKET_DATUMS, Preference, Sequence};
use cache::Cache;
use engine::{Engine, Execution};
pub use invocation::Invocation;
use mailbox::Ended;
pub(crate) use mailbox::Mailbox;

use crate::client::{Client, Object, unmappable};
use crate::monitor::Monitor;
use crate::quota::system_refused;

/// What every part of a burst can reach.
#[derive(Clone, Copy)]
struct Context<'a> {
    id: Id,
    client: &'a Client,
    mailbox: &'a Mailbox,
    monitor: &'a Monitor,
}

struct Burst<'a> {
    context: Context<'a>,
    model: Id,
    requests: Consumer<Datum>,
    results: Producer<Datum>,
    cache: Cache<'a>,
    engine: Engine<'a>,
    /// Reused from call to call, as are the packet and the reply.
    incoming: Execution,
    packet: Vec<Datum>,
    reply: Reply,
}

/// Opens a burst and serves it on this thread until it ends. An error means that it never opened.
pub(crate) fn serve(
    client: &Client,
    id: Id,
    setup: BurstSetup,
    rings: [OwnedFd; 2],
) -> Result<(), Failure> {
    let model = client.model(setup.model)?;
    let server = &client.server;
    let capacities = [setup.request_capacity, setup.result_capacity];
    if capacities.iter().any(|&capacity| capacity > MAX_PACKET_DATUMS as u64) {
        return Err(Failure::invalid(format!("a ring is limited to {MAX_PACKET_DATUMS} datums")));
    }
    // Two datums share a cache line.
    let _ring_bytes = client.quotas.mapped_bytes.charge(capacities.iter().sum::<u64>() * 32)?;
    let [request_ring, result_ring] = rings;
    let ring =
        |memory, capacity| Descriptor { memory, capacity, element_size: size_of::<Datum>() as u64 };
    let mut requests =
        Consumer::attach(ring(request_ring, setup.request_capacity)).map_err(unmappable)?;
    let mut results =
        Producer::attach(ring(result_ring, setup.result_capacity)).map_err(unmappable)?;
    let (doorbell, their_doorbell) =
        UnixStream::pair().map_err(|error| system_refused("open a socket", error))?;
    // Nothing is ever read here, so the client must not be able to park descriptors in it.
    let _ = doorbell.shutdown(std::net::Shutdown::Read);
    results.set_doorbell(doorbell.into());

    let policy = if setup.preference == Preference::LowPower {
        WaitPolicy::Sleep
    } else {
        server.config.wait
    };
    *requests.waiter() = Waiter::new(policy, Arc::clone(&server.config.budget));
    *results.waiter() = Waiter::new(WaitPolicy::Sleep, Arc::clone(&server.config.budget));
    // The default slack of 50 us would have to be polled through after every nap.
    let _ = rustix::thread::set_current_timer_slack(NonZero::new(1));

    let registration = server.monitors.register(requests.waiter().counters());
    let mailbox = Arc::new(Mailbox::new(requests.interrupter(), results.interrupter()));
    let context = Context { id, client, mailbox: &mailbox, monitor: &registration.monitor };
    let rank = server.gates.join(client.user, setup.priority);
    let engine = Engine::new(context, &*model, rank, setup.keeps_state)?;
    client.keep(id, Object::Burst(Arc::clone(&mailbox)))?;
    client.send(&ServerMessage::Answer(id, Ok(Answer::Burst)), &[their_doorbell.as_fd()]);
    drop(their_doorbell);

    let (incoming, reply) = Default::default();
    let (cache, packet) = (Cache::new(context), Vec::with_capacity(64));
    let mut burst = Burst {
        context,
        model: setup.model,
        requests,
        results,
        cache,
        engine,
        incoming,
        packet,
        reply,
    };
    while burst.step().is_ok() {}
    client.release(id);
    Ok(())
}

impl From<Error> for Ended {
    fn from(error: Error) -> Self {
        if error != Error::Closed {
            tracing::warn!(%error, "ended a burst");
        }
        Self
    }
}

impl Burst<'_> {
    #[inline]
    fn step(&mut self) -> Result<(), Ended> {
        match self.requests.wait(1, Deadline::NEVER, || self.engine.warm()) {
            Err(Error::Interrupted) => return self.cache.read_mail(),
            outcome => outcome?,
        }
        self.receive()?;
        let sequence = request::sequence(&self.packet);
        self.reply.clear();
        if let Err(failure) = self.obey(sequence) {
            self.reply.fail(&failure);
        }
        self.send(sequence)?;
        // Unpinned only now, when the client is no longer waiting.
        self.incoming.binding.sources.clear();
        Ok(())
    }

    /// Copies one packet out of the ring. A packet is written at once, so it never waits for more.
    #[inline]
    fn receive(&mut self) -> Result<(), Ended> {
        self.packet.clear();
        self.requests.read_through(&mut self.packet, |datum| datum.more == 0)?;
        if let [marker] = self.packet[..]
            && marker.is_detour()
        {
            self.context.monitor.detours.add_one();
            self.packet.clear();
            self.packet.extend(Datum::from_bytes(&self.cache.take_detoured()?));
        }
        Ok(())
    }

    #[inline]
    fn obey(&mut self, sequence: Sequence) -> Result<(), Failure> {
        let command = request::decode(&self.packet, &mut self.incoming.request)
            .map_err(|error| Failure::general(format!("the request is malformed: {error}")))?;
        let outcome = match command {
            Command::Run { execution, deadline } => {
                self.run_defined(execution, sequence, Deadline(deadline))
            }
            Command::Execute { deadline } => self.run_incoming(sequence, Deadline(deadline)),
            Command::Define { execution, deadline } => {
                return self.define(execution, Deadline(deadline));
            }
            Command::Reset => return self.engine.reset(),
        };
        self.context.monitor.calls.add_one();
        outcome.inspect_err(|_| self.context.monitor.failures.add_one())
    }

    #[inline]
    fn run_defined(
        &mut self,
        id: ExecutionId,
        sequence: Sequence,
        deadline: Deadline,
    ) -> Result<(), Failure> {
        let unknown = || Failure::invalid(format!("this burst has no reusable execution {id}"));
        let (execution, _) = self.cache.executions.get_mut(&id).ok_or_else(unknown)?;
        execution.binding.prefetch(&execution.request);
        let dequeued = execution.request.measure.then(clock::now);
        if execution.binding.uses_driver_buffers {
            execution.binding.bind(
                &execution.request,
                self.model,
                self.engine.signature(),
                true,
            )?;
        }
        self.engine.execute(execution, sequence, deadline, dequeued, &mut self.reply)
    }

    fn run_incoming(&mut self, sequence: Sequence, deadline: Deadline) -> Result<(), Failure> {
        let dequeued = self.incoming.request.measure.then(clock::now);
        self.bind_incoming(true)?;
        self.engine.execute(&self.incoming, sequence, deadline, dequeued, &mut self.reply)
    }

    fn define(&mut self, id: ExecutionId, deadline: Deadline) -> Result<(), Failure> {
        let quotas = &self.context.client.quotas;
        let bytes = self.packet.len() * size_of::<request::Operand>();
        let charge = [quotas.executions.charge(1)?, quotas.request_bytes.charge(bytes as u64)?];
        self.bind_incoming(false)?;
        if !self.incoming.binding.uses_driver_buffers {
            self.engine.plan(&self.incoming, deadline)?;
        }
        self.cache.executions.insert(id, (std::mem::take(&mut self.incoming), charge));
        Ok(())
    }

    fn bind_incoming(&mut self, about_to_run: bool) -> Result<(), Failure> {
        self.cache.resolve(&mut self.incoming)?;
        let _span = tracing::trace_span!("validate").entered();
        let Execution { request, binding } = &mut self.incoming;
        binding.prefetch(request);
        binding.bind(request, self.model, self.engine.signature(), about_to_run)
    }

    #[inline]
    fn send(&mut self, sequence: Sequence) -> Result<(), Ended> {
        self.reply.encode(sequence, &mut self.packet);
        if self.packet.len() > self.results.capacity() {
            self.context.monitor.detours.add_one();
            let parcel = Parcel::Packet(Datum::to_bytes(&self.packet).into());
            self.context.client.send(&ServerMessage::Parcel(self.context.id, parcel), &[]);
            self.packet.clear();
            self.packet.push(Datum::detour(sequence));
        }
        let rung = self.results.write_blocking(&self.packet, Deadline::NEVER)?;
        self.requests.waiter().expect_slow_peer(rung.sleeper);
        Ok(())
    }
}
