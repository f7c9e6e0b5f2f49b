//! Running plans.

mod loops;
mod machine;
mod profile;
mod workers;

use std::sync::Arc;

use burst_model::{Call, RunError, Signature};

use machine::{Context, Machine};
pub use profile::StepProfile;
use workers::Workers;

use crate::model::Prepared;

/// Runs one model, one call at a time. It owns the arena and any state.
#[derive(Debug)]
pub struct Runner {
    model: Arc<Prepared>,
    machine: Machine,
    workers: Option<Workers>,
}

impl Runner {
    pub(crate) fn new(model: Arc<Prepared>) -> Result<Self, RunError> {
        let helpers = model.program.threads - 1;
        let workers =
            (helpers > 0).then(|| Workers::spawn(helpers, model.wait, &model.budget)).transpose();
        let workers = workers.map_err(|error| {
            RunError::Exhausted(format!("cannot start a worker thread: {error}"))
        })?;
        let mut runner = Self { machine: Machine::new(&model)?, model, workers };
        runner.reset();
        runner.warm();
        Ok(runner)
    }

    /// The model's inputs and outputs.
    pub fn signature(&self) -> &Signature {
        &self.model.signature
    }

    /// Computes the call's outputs. The state changes only if this succeeds.
    ///
    /// Once the plan for the call's shapes is cached, this takes no lock, and makes no system call
    /// unless to wake a worker thread. It allocates only in operations that have no kernel.
    #[inline]
    pub fn run(&mut self, call: &dyn Call) -> Result<(), RunError> {
        let context = Context { model: &self.model, workers: self.workers.as_ref(), profile: None };
        self.machine.run(&context, None, call)
    }

    /// Runs as [`Self::run`] does, but on one thread, and times each step. Those of a loop are summed.
    pub fn profile(&mut self, call: &dyn Call) -> Result<Vec<StepProfile>, RunError> {
        let profile = profile::Recorder::default();
        self.machine.run(
            &Context { model: &self.model, workers: None, profile: Some(&profile) },
            None,
            call,
        )?;
        Ok(profile.finish())
    }

    /// Plans for the shapes of a call's inputs without running it, up to any point at which their
    /// values decide the way on.
    pub fn plan(&mut self, call: &dyn Call) -> Result<(), RunError> {
        self.machine.plan(&self.model, call)
    }

    /// Returns the state to what it was before the first call.
    pub fn reset(&mut self) {
        self.machine.reset(&self.model.program);
    }

    /// Pulls into the cache the weights, arena and code that the next run is likely to start with.
    pub fn warm(&mut self) {
        self.machine.warm(&self.model);
    }
}
