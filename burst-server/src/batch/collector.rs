//! The queue of calls that wait for a batch, and the thread that runs the batches.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::Duration;

use burst_fmq::Deadline;
use burst_fmq::clock::{self, Nanos};
use burst_model::{Call, Signature};
use burst_protocol::Failure;
use parking_lot::{Condvar, Mutex};

use super::BatchOptions;
use super::census::Census;
use crate::backend::{STACK_BYTES, contain};
use crate::burst::{Finished, Gathered, Interest};
use crate::{Invocation, KeptInput, Model, Runner};

/// The thread ends after this long without work, and is started again by the next job.
const IDLE_TIME: Duration = Duration::from_secs(10);
/// A batch's memory is charged to no client, so calls with larger inputs than this run alone.
const MAX_JOB_BYTES: usize = 16 << 20;
const MIN_CENSUS_PERIOD: Duration = Duration::from_millis(5);

/// One call's share of a batch's outputs.
pub(super) struct Rows {
    pub batch: Arc<Finished>,
    pub range: Range<usize>,
}

/// A waiting call. Dropping it tells the caller to run alone.
pub(super) struct Job {
    inputs: Vec<(KeptInput, Vec<usize>)>,
    rows: usize,
    arrived: Nanos,
    interest: Interest,
    loop_timeout: Duration,
    caller: SyncSender<Rows>,
}

impl Job {
    /// `None` unless all inputs are there, with the same number of rows.
    pub fn new(
        call: &Invocation<'_>,
        signature: &Signature,
        arrived: Nanos,
        caller: SyncSender<Rows>,
    ) -> Option<Self> {
        let rows = *call.dims(0).first().filter(|&&rows| rows > 0)?;
        let input = |index| {
            let dims = Some(call.dims(index)).filter(|dims| dims.first() == Some(&rows))?;
            Some((call.keep_input(index)?, dims.to_vec()))
        };
        let inputs = (0..signature.inputs.len()).map(input).collect::<Option<_>>()?;
        Some(Self {
            inputs,
            rows,
            arrived,
            interest: call.interest(),
            loop_timeout: call.loop_timeout(),
            caller,
        })
    }

    fn can_join(&self, other: &Self) -> bool {
        self.inputs
            .iter()
            .zip(&other.inputs)
            .all(|((_, ours), (_, theirs))| ours[1..] == theirs[1..])
    }
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    rows: usize,
    /// How many callers are about; there is no use in waiting for more.
    company: usize,
    has_thread: bool,
    /// When the thread will next look by itself; zero while it is not waiting.
    next_look: Nanos,
    last_run: Nanos,
}

pub(super) struct Collector {
    pub census: Census,
    model: Arc<dyn Model>,
    options: BatchOptions,
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Collector {
    pub fn new(model: Arc<dyn Model>, options: BatchOptions) -> Self {
        let census =
            Census::new(clock::nanos(options.max_delay.saturating_mul(4).max(MIN_CENSUS_PERIOD)));
        Self { census, model, options, queue: Mutex::default(), changed: Condvar::new() }
    }

    pub fn signature(&self) -> &Signature {
        self.model.signature()
    }

    pub fn post(self: &Arc<Self>, job: Job, company: usize) {
        let bytes: usize = job.inputs.iter().map(|(input, _)| input.as_ptr().len()).sum();
        if job.rows >= self.options.max_size || bytes > MAX_JOB_BYTES {
            return;
        }
        let mut queue = self.queue.lock();
        if !queue.has_thread {
            let collector = Arc::clone(self);
            let thread = thread::Builder::new().name("burst-batch".into()).stack_size(STACK_BYTES);
            if thread.spawn(move || collector.run_batches()).is_err() {
                return;
            }
        }
        let due = self.due(&job, &queue);
        (queue.has_thread, queue.company) = (true, company);
        queue.rows += job.rows;
        queue.jobs.push_back(job);
        if self.is_complete(&queue) || due < queue.next_look {
            self.changed.notify_one();
        }
    }

    fn is_complete(&self, queue: &Queue) -> bool {
        queue.rows >= self.options.max_size || queue.jobs.len() >= queue.company
    }

    /// When a job must stop waiting: after the delay, or having used half the time that it can spare.
    fn due(&self, job: &Job, queue: &Queue) -> Nanos {
        let spare = job.interest.deadline.0.saturating_sub(job.arrived + 2 * queue.last_run);
        job.arrived + clock::nanos(self.options.max_delay).min(spare / 2)
    }

    fn run_batches(&self) {
        let (mut runner, mut gathered, mut last_run) = (None, Gathered::default(), 0);
        while let Some(jobs) = self.next_batch(last_run) {
            let started = clock::now();
            if jobs.len() > 1
                && let Err(failure) = self.run(&jobs, &mut runner, &mut gathered)
            {
                tracing::debug!(reason = failure.message, "a batch failed; its calls run alone");
                runner = None;
            }
            last_run = clock::now() - started;
        }
    }

    fn next_batch(&self, last_run: Nanos) -> Option<Vec<Job>> {
        let (mut queue, idle_until) = (self.queue.lock(), Deadline::after(IDLE_TIME));
        queue.last_run = last_run;
        while queue.jobs.is_empty() || !self.is_complete(&queue) {
            let due = queue
                .jobs
                .iter()
                .map(|job| Deadline(self.due(job, &queue)))
                .min()
                .unwrap_or(idle_until);
            if due.has_passed() {
                break;
            }
            queue.next_look = due.0;
            self.changed.wait_for(&mut queue, due.remaining());
        }
        (queue.next_look, queue.has_thread) = (0, !queue.jobs.is_empty());

        let (mut batch, mut rows) = (Vec::<Job>::new(), 0);
        for job in
            std::mem::take(&mut queue.jobs).into_iter().filter(|job| !job.interest.has_ended())
        {
            if rows + job.rows <= self.options.max_size
                && batch.first().is_none_or(|first| job.can_join(first))
            {
                rows += job.rows;
                batch.push(job);
            } else {
                queue.jobs.push_back(job);
            }
        }
        queue.rows = queue.jobs.iter().map(|job| job.rows).sum();
        queue.has_thread.then_some(batch)
    }

    fn run(
        &self,
        jobs: &[Job],
        runner: &mut Option<Box<dyn Runner>>,
        gathered: &mut Gathered,
    ) -> Result<(), Failure> {
        let runner = match runner {
            Some(runner) => runner,
            None => runner.insert(contain(|| self.model.runner())??),
        };
        let rows = jobs.iter().map(|job| job.rows).sum();
        let input = |(index, (_, dims)): (usize, &(KeptInput, Vec<usize>))| {
            ([&[rows], &dims[1..]].concat(), jobs.iter().map(|job| &job.inputs[index].0).collect())
        };
        let inputs = Vec::from_iter(jobs[0].inputs.iter().enumerate().map(input));
        let deadline =
            jobs.iter().map(|job| job.interest.deadline).max().unwrap_or(Deadline::NEVER);
        let loop_timeout = jobs.iter().map(|job| job.loop_timeout).min().unwrap_or_default();
        let batch = Arc::new(gathered.run(
            &mut **runner,
            self.signature(),
            &inputs,
            deadline,
            loop_timeout,
        )?);

        let has_rows =
            |index| batch.output(index).is_some_and(|(dims, _)| dims.first() == Some(&rows));
        if !(0..self.signature().outputs.len()).all(has_rows) {
            return Err(Failure::general(
                "an output does not have a row for each row of the inputs",
            ));
        }
        let mut start = 0;
        for job in jobs {
            let _ = job
                .caller
                .try_send(Rows { batch: Arc::clone(&batch), range: start..start + job.rows });
            start += job.rows;
        }
        Ok(())
    }
}
