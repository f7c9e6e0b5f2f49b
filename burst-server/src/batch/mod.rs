//! Runs the calls of several clients as one, along their leading dimension.
//!
//! A caller that finds itself alone runs at once, on its own thread and memory. Otherwise it hands
//! its inputs to the batch thread, and copies its rows out of the result. If a batch fails, each of
//! its calls runs alone, so that only a bad one fails.

mod census;
mod collector;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use burst_fmq::clock;
use burst_model::{Call, RunError, Signature, TensorSpec};
use burst_protocol::Failure;
use census::Visitor;
use collector::{Collector, Job, Rows};

use crate::{Invocation, Model, Runner};

/// How often a waiting caller checks that its client is still there.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// How calls are gathered.
#[derive(Clone, Copy, Debug)]
pub struct BatchOptions {
    /// The most rows in a batch. A call with more runs alone.
    pub max_size: usize,
    /// The longest that a call waits for others to join it.
    pub max_delay: Duration,
}

impl Default for BatchOptions {
    fn default() -> Self {
        Self { max_size: 32, max_delay: Duration::from_millis(1) }
    }
}

/// A model whose calls are batched across clients.
///
/// Each row of its outputs must depend on that row of its inputs alone, which cannot be checked.
/// Calls are batched if their other dimensions agree, and they have no hints and omit no input.
pub struct Batched {
    model: Arc<dyn Model>,
    collector: Arc<Collector>,
}

impl Batched {
    /// Fails unless the model has no state, and every input and output has a free leading dimension.
    pub fn new(model: impl Into<Arc<dyn Model>>, options: BatchOptions) -> Result<Self, Failure> {
        let model = model.into();
        let Signature { inputs, outputs, stateful, .. } = model.signature();
        if *stateful || inputs.is_empty() {
            return Err(Failure::invalid(
                "a model with state, or without inputs, cannot be batched",
            ));
        }
        let is_fixed =
            |spec: &&TensorSpec| spec.shape.dims().is_some_and(|dims| dims.first() != Some(&None));
        if let Some(spec) = inputs.iter().chain(outputs).find(is_fixed) {
            return Err(Failure::invalid(format!(
                "the model cannot be batched: {spec} has no free leading dimension"
            )));
        }
        Ok(Self { collector: Arc::new(Collector::new(Arc::clone(&model), options)), model })
    }
}

impl Model for Batched {
    fn signature(&self) -> &Signature {
        self.model.signature()
    }

    fn runner(&self) -> Result<Box<dyn Runner>, Failure> {
        let (collector, visitor) = (Arc::clone(&self.collector), Visitor::default());
        Ok(Box::new(Caller { alone: self.model.runner()?, collector, visitor }))
    }
}

impl From<Batched> for Arc<dyn Model> {
    fn from(model: Batched) -> Self {
        Arc::new(model)
    }
}

struct Caller {
    alone: Box<dyn Runner>,
    collector: Arc<Collector>,
    visitor: Visitor,
}

impl Caller {
    /// This call's rows of a batch, or `None` if it is to run alone.
    fn join(&mut self, call: &Invocation<'_>) -> Result<Option<Rows>, RunError> {
        let arrived = clock::now();
        let company = self.collector.census.visit(&mut self.visitor, arrived);
        if company < 2 || !call.hints().is_empty() {
            return Ok(None);
        }
        let (sender, outcome) = mpsc::sync_channel(1);
        let Some(job) = Job::new(call, self.collector.signature(), arrived, sender) else {
            return Ok(None);
        };
        self.collector.post(job, company);
        loop {
            match outcome.recv_timeout(call.time_left().min(CHECK_EVERY)) {
                Err(RecvTimeoutError::Timeout) => call.checkpoint()?,
                Err(RecvTimeoutError::Disconnected) => return call.checkpoint().map(|()| None),
                Ok(rows) => return Ok(Some(rows)),
            }
        }
    }
}

impl Runner for Caller {
    fn run(&mut self, call: &Invocation<'_>) -> Result<(), RunError> {
        let Some(Rows { batch, range }) = self.join(call)? else { return self.alone.run(call) };
        let mut outcome = Ok(());
        for (index, (dims, bytes)) in (0..).map_while(|index| batch.output(index)).enumerate() {
            let row_len = bytes.len() / dims[0];
            match call.output(index, &[&[range.len()], &dims[1..]].concat()) {
                Ok(Some(output)) => {
                    output.copy_from(bytes.slice(range.start * row_len..range.end * row_len))
                }
                Ok(None) => {}
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    fn plan(&mut self, call: &Invocation<'_>) -> Result<(), RunError> {
        self.alone.plan(call)
    }

    fn warm(&mut self) {
        self.alone.warm();
    }
}
