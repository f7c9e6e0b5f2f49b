//! Calls a served model from the thread that serves HTTP, without blocking it.
//!
//! A *quick* model answers sooner than a sleeping thread wakes. One task gathers a *round* of its
//! calls, sends them down one burst and polls for the answers. Under a crowd of callers that burst's
//! thread sleeps between rounds: one wake-up serves them all, and polling would take a core from the
//! HTTP work. Other calls are spread over the bursts and awaited.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use burst_client::{
    Burst, Deadline, Device, Error, Outputs, Pending, Preference, PrepareOptions, PreparedModel,
    Request, ServedModel, Tensor,
};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use crate::Config;
use crate::body::Meter;
use crate::protocol::Interface;

/// The longest run that is quick, and how long its answer is polled for.
const QUICK: Duration = Duration::from_micros(20);
const PATIENCE: Duration = Duration::from_micros(200);
/// Quick calls in flight; the client keeps staging memory for this many on a burst.
const QUICK_DEPTH: u32 = 32;
/// The unanswered requests that make a crowd.
const CROWD: usize = 4;
/// Other calls in flight on each burst: one running, and one ready to follow it.
const SLOW_DEPTH: u32 = 2;

type Call = (Vec<Tensor>, Deadline);
type Caller = oneshot::Sender<Result<Outputs, Error>>;

pub struct Model {
    pub interface: Interface,
    pub generation: u64,
    pub prepared: PreparedModel,
    /// Unanswered requests.
    pub queue: Meter,
    /// None if the model has state, since each sequence then opens its own.
    lanes: Vec<Lane>,
    crowd_lane: Option<Burst>,
    /// [`QUICK_DEPTH`] for each lane, so that either kind of call takes a whole number.
    places: Semaphore,
    was_quick: AtomicBool,
    /// Quick calls that are about to be sent.
    round: Mutex<Vec<(Call, Caller)>>,
}

struct Lane {
    burst: Burst,
    calls: Meter,
}

impl Model {
    pub fn open(device: &Device, served: &ServedModel, config: &Config) -> Result<Self, Error> {
        let prepared = device.open(&served.name)?;
        let count = if prepared.signature().stateful { 0 } else { config.concurrency.get().into() };
        let lanes =
            (0..count).map(|_| Ok(Lane { burst: prepared.burst()?, calls: Meter::default() }));
        let frugal = PrepareOptions { preference: Preference::LowPower, ..Default::default() };
        let frugal = device.open_with(&served.name, &frugal)?;
        // The name may have passed to another model between the two openings.
        let suits = count > 0 && frugal.signature() == prepared.signature();
        Ok(Self {
            crowd_lane: suits.then(|| frugal.burst()).transpose()?,
            interface: Interface::new(&served.name, prepared.signature()),
            generation: served.generation,
            queue: Meter::default(),
            lanes: lanes.collect::<Result<_, Error>>()?,
            places: Semaphore::new(count * QUICK_DEPTH as usize),
            was_quick: AtomicBool::new(false),
            round: Mutex::default(),
            prepared,
        })
    }

    /// Runs a stateless model, in order of arrival.
    pub async fn run(
        self: &Arc<Self>,
        inputs: Vec<Tensor>,
        deadline: Deadline,
    ) -> Result<Outputs, Error> {
        let quick = self.was_quick.load(Relaxed);
        let places = if quick { self.lanes.len() as u32 } else { QUICK_DEPTH / SLOW_DEPTH };
        let _place = within(deadline, self.places.acquire_many(places)).await?;
        if quick {
            let (caller, answer) = oneshot::channel();
            self.join_round((inputs, deadline), caller);
            return answer.await.unwrap_or(Err(Error::ServerDied));
        }
        let lane =
            self.lanes.iter().min_by_key(|lane| lane.calls.used()).ok_or(Error::StateLost)?;
        let _call = lane.calls.take(1);
        self.run_on(&lane.burst, &inputs, deadline).await
    }

    fn join_round(self: &Arc<Self>, call: Call, caller: Caller) {
        let mut round = self.round.lock();
        round.push((call, caller));
        if round.len() == 1 {
            tokio::spawn(Arc::clone(self).run_round());
        }
    }

    async fn run_round(self: Arc<Self>) {
        let mut size = 0;
        // Other connections' requests are parsed meanwhile.
        while std::mem::replace(&mut size, self.round.lock().len()) < size {
            tokio::task::yield_now().await;
        }
        let (calls, callers): (Vec<Call>, Vec<Caller>) = self.round.lock().drain(..).unzip();
        let crowd_lane = self.crowd_lane.as_ref().filter(|_| self.queue.used() >= CROWD);
        let Some(burst) = crowd_lane.or(self.lanes.first().map(|lane| &lane.burst)) else { return };
        let requests = calls.iter().map(|(inputs, deadline)| request(inputs, *deadline));
        // Without a burst to send on, the callers are dropped.
        let sent = burst.submit_all(requests.collect()).unwrap_or_default();
        for (pending, caller) in sent.into_iter().zip(callers) {
            let _ = caller.send(async { self.finish(pending?).await }.await);
        }
    }

    pub async fn run_on(
        &self,
        burst: &Burst,
        inputs: &[Tensor],
        deadline: Deadline,
    ) -> Result<Outputs, Error> {
        self.finish(burst.submit(request(inputs, deadline))?).await
    }

    async fn finish(&self, pending: Pending<'_>) -> Result<Outputs, Error> {
        let outputs =
            if self.was_quick.load(Relaxed) { poll(pending).await } else { pending.await }?;
        self.was_quick.store(outputs.timing().is_some_and(|time| time.on_device < QUICK), Relaxed);
        Ok(outputs)
    }
}

fn request(inputs: &[Tensor], deadline: Deadline) -> Request<'_> {
    inputs.iter().fold(Request::new(), Request::input).deadline(deadline).measure(true)
}

async fn poll(mut pending: Pending<'_>) -> Result<Outputs, Error> {
    let mut since = None;
    loop {
        if let Some(outputs) = pending.try_finish()? {
            return Ok(outputs);
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return pending.await;
        }
        // The server may be waiting for this very core, and other connections for this thread.
        std::thread::yield_now();
        tokio::task::yield_now().await;
    }
}

/// Waits for a turn, which the deadline may end first.
pub async fn within<T>(deadline: Deadline, turn: impl Future<Output = T>) -> Result<T, Error> {
    let mut turn = pin!(turn);
    // Most turns come at once, and need neither the clock nor a timer.
    if let Poll::Ready(turn) = poll_fn(|context| Poll::Ready(turn.as_mut().poll(context))).await {
        return Ok(turn);
    }
    let turn = Box::pin(tokio::time::timeout(deadline.remaining(), turn)).await;
    turn.map_err(|_| Error::DeadlineMissed { persistent: true })
}
