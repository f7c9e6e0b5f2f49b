//! The bursts that the batch thread holds, and when their calls make a batch.

use std::collections::VecDeque;

use burst_fmq::clock::{self, Nanos};

use super::{BatchOptions, Collector, Part};
use crate::burst::{Loan, Next};

/// A waiting call. Dropping it has its burst run it alone.
pub(super) type Job = (Part, Loan);

pub(super) struct Queue {
    options: BatchOptions,
    jobs: VecDeque<Job>,
    rows: usize,
    company: usize,
    /// Bursts that have been answered, and are expected to call again at once.
    pub watched: Vec<Loan>,
    last_look: Nanos,
    /// When the thread will next look by itself; zero while it is not waiting.
    pub next_look: Nanos,
    last_run: Nanos,
    pub has_thread: bool,
}

impl Queue {
    pub fn new(options: BatchOptions) -> Self {
        Self {
            options,
            jobs: VecDeque::new(),
            rows: 0,
            company: 0,
            watched: Vec::new(),
            last_look: 0,
            next_look: 0,
            last_run: 0,
            has_thread: false,
        }
    }

    pub fn push(&mut self, job: Job) {
        (self.rows, self.company) = (self.rows + job.0.rows, job.0.company);
        self.jobs.push_back(job);
    }

    /// Notes how long a batch took, and says how many callers are about.
    pub fn note_run(&mut self, time: Nanos) -> usize {
        self.last_run = time;
        self.company
    }

    /// Takes the watched bursts' new calls, and gives back those that need their own threads.
    pub fn look(&mut self, collector: &Collector, now: Nanos) {
        let last_look = std::mem::replace(&mut self.last_look, now);
        for mut burst in std::mem::take(&mut self.watched) {
            match burst.next(collector, last_look, now) {
                Next::Call(part) => self.push((part, burst)),
                Next::NotYet => self.watched.push(burst),
                Next::Leave => {}
            }
        }
    }

    /// When a batch must run: once a call has waited the delay, or half the time it can spare.
    pub fn due(&self) -> Option<Nanos> {
        if self.is_complete() {
            return Some(0);
        }
        self.jobs.iter().map(|(part, _)| self.patience(part)).min()
    }

    pub fn patience(&self, part: &Part) -> Nanos {
        let spare = part.interest.deadline.0.saturating_sub(part.arrived + 2 * self.last_run);
        part.arrived + clock::nanos(self.options.max_delay).min(spare / 2)
    }

    pub fn is_complete(&self) -> bool {
        self.rows >= self.options.max_size || self.jobs.len() >= self.company.max(1)
    }

    /// The oldest call that is still wanted, and as many as can join it.
    pub fn take_batch(&mut self) -> Vec<Job> {
        let (mut batch, mut rows) = (Vec::<Job>::new(), 0);
        for _ in 0..self.jobs.len() {
            let Some(job) = self.jobs.pop_front().filter(|(part, _)| !part.interest.has_ended())
            else {
                continue;
            };
            if rows + job.0.rows <= self.options.max_size
                && batch.first().is_none_or(|(first, _)| job.0.can_join(first))
            {
                rows += job.0.rows;
                batch.push(job);
            } else {
                self.jobs.push_back(job);
            }
        }
        self.rows = self.jobs.iter().map(|(part, _)| part.rows).sum();
        batch
    }
}
