//! Calls a served model from the thread that serves HTTP, without blocking it.
//!
//! A *quick* model answers sooner than a sleeping thread wakes. Its calls all go down one burst, so
//! the server takes a whole round of connections' requests in one turn, and the answers are polled
//! for. Under a crowd of callers that burst's thread sleeps between rounds: one wake-up serves them
//! all, and polling would take a core from the HTTP work. Other calls are spread over the bursts
//! and awaited.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use burst_client::{
    Burst, Deadline, Device, Error, Outputs, Pending, Preference, PrepareOptions, PreparedModel,
    Request, ServedModel, Tensor,
};
use tokio::sync::Semaphore;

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
            prepared,
        })
    }

    /// Runs a stateless model, in order of arrival.
    pub async fn run(&self, inputs: &[Tensor], deadline: Deadline) -> Result<Outputs, Error> {
        let quick = self.was_quick.load(Relaxed);
        let places = if quick { self.lanes.len() as u32 } else { QUICK_DEPTH / SLOW_DEPTH };
        let _place = within(deadline, self.places.acquire_many(places)).await?;
        if let Some(burst) = self.crowd_lane.as_ref().filter(|_| quick) {
            // Other connections' requests are parsed meanwhile, and then all are sent together.
            tokio::task::yield_now().await;
            if self.queue.used() >= CROWD {
                return self.run_on(burst, inputs, deadline).await;
            }
        }
        let lanes = self.lanes.iter().take(if quick { 1 } else { usize::MAX });
        let lane = lanes.min_by_key(|lane| lane.calls.used()).ok_or(Error::StateLost)?;
        let _call = lane.calls.take(1);
        self.run_on(&lane.burst, inputs, deadline).await
    }

    pub async fn run_on(
        &self,
        burst: &Burst,
        inputs: &[Tensor],
        deadline: Deadline,
    ) -> Result<Outputs, Error> {
        let request = inputs.iter().fold(Request::new(), Request::input);
        let pending = burst.submit(request.deadline(deadline).measure(true))?;
        let outputs =
            if self.was_quick.load(Relaxed) { poll(pending).await } else { pending.await }?;
        self.was_quick.store(outputs.timing().is_some_and(|time| time.on_device < QUICK), Relaxed);
        Ok(outputs)
    }
}

async fn poll(mut pending: Pending<'_>) -> Result<Outputs, Error> {
    let mut since = None;
    loop {
        // Other connections send theirs meanwhile.
        tokio::task::yield_now().await;
        if let Some(outputs) = pending.try_finish()? {
            return Ok(outputs);
        }
        // The server may be waiting for this very core.
        std::thread::yield_now();
        if let Some(outputs) = pending.try_finish()? {
            return Ok(outputs);
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return pending.await;
        }
    }
}

/// Waits for a turn, which the deadline may end first.
pub async fn within<T>(deadline: Deadline, turn: impl Future<Output = T>) -> Result<T, Error> {
    let turn = tokio::time::timeout(deadline.remaining(), turn).await;
    turn.map_err(|_| Error::DeadlineMissed { persistent: true })
}
