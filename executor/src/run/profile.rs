//! The time that each step of a run takes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use burst_model::Source;

use crate::plan::Plan;

/// One step of a profiled run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepProfile {
    /// The kernel and its result, such as `depthwise 3x3x32, stride 1x1 -> f32[1,60,80,32]`.
    pub description: String,
    /// The operations of the model that it computes. Copies to and from the caller may have none.
    pub sources: Vec<Source>,
    /// Those of its convolutions and matrix products, counted as if computed directly.
    pub multiply_adds: u64,
    /// How long it took, including about 20 ns a band for reading the clock.
    pub time: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Recorder(RefCell<Record>);

#[derive(Debug, Default)]
struct Record {
    steps: Vec<StepProfile>,
    /// Where each plan's steps start.
    starts: HashMap<u64, usize>,
}

impl Recorder {
    /// Counts one run of a plan, and returns the position of its first step.
    pub fn begin(&self, plan: &Plan) -> usize {
        let Record { steps, starts } = &mut *self.0.borrow_mut();
        let start = *starts.entry(plan.id).or_insert_with(|| {
            let fresh = plan.steps.iter().map(|step| StepProfile {
                description: step.description.clone(),
                sources: step.sources.clone(),
                multiply_adds: 0,
                time: Duration::ZERO,
            });
            steps.extend(fresh);
            steps.len() - plan.steps.len()
        });
        steps[start..]
            .iter_mut()
            .zip(&plan.steps)
            .for_each(|(sum, step)| sum.multiply_adds += step.multiply_adds);
        start
    }

    pub fn add(&self, step: usize, time: Duration) {
        self.0.borrow_mut().steps[step].time += time;
    }

    pub fn finish(self) -> Vec<StepProfile> {
        self.0.into_inner().steps
    }
}
