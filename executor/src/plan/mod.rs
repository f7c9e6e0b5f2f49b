//! The planner: from a graph and known shapes to a list of kernel calls on one arena.
//!
//! [`trace`] walks the graph and has each node lowered to tasks on strided [`layout`]s. [`link`] drops
//! the tasks that nobody reads and builds the kernels, [`schedule`] cuts them into bands and lanes,
//! and [`arena`] places the buffers.
//!
//! A plan ends early where the way on depends on data. Its [`Exit`] says what to look at, and holds
//! what the planner needs to go on from there.

mod arena;
mod cache;
mod draft;
mod fallback;
mod layout;
mod link;
mod program;
mod prune;
mod schedule;
mod scope;
mod step;
mod trace;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use burst_kernels::{Block, Operand};
use burst_model::Source;

pub(crate) use cache::PlanCache;
pub(crate) use draft::{Draft, Home, Task, Work, flip_signed};
pub(crate) use fallback::Deferred;
pub(crate) use layout::{Axis, Layout, nest, row_axes};
pub(crate) use program::{Entry, Program};
pub(crate) use scope::{Scope, Slot};
pub(crate) use step::{Action, Reach, Recipe, Routine, Split};
pub(crate) use trace::{Resume, Tracer};

/// Memory outside the arena that a plan copies from or to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Foreign {
    Input(usize),
    Output(usize),
    /// An output of the node at which the plan before this one ended.
    Result(usize),
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// Unique within a model.
    pub id: u64,
    pub steps: Vec<Step>,
    pub stages: Vec<Stage>,
    pub constants: Vec<Arc<Block>>,
    pub arena_bytes: usize,
    /// The arena, and the constants that were computed for this plan alone.
    pub bytes: usize,
    pub exit: Exit,
}

/// One kernel, as a profile reports it.
#[derive(Debug)]
pub(crate) struct Step {
    pub action: Action,
    pub description: String,
    pub sources: Vec<Source>,
    pub multiply_adds: u64,
}

/// Work that ends before the next stage begins.
#[derive(Debug, Default)]
pub(crate) struct Stage {
    /// What it reads outside the arena, and the size of that.
    pub input: Option<(Foreign, usize)>,
    /// The output that it writes, and the dimensions of that.
    pub output: Option<(usize, Vec<usize>)>,
    /// Lists that may run side by side.
    pub lanes: Vec<Vec<Invocation>>,
}

#[derive(Debug)]
pub(crate) struct Invocation {
    pub step: usize,
    pub action: Action,
    pub operands: Arc<[Operand]>,
    pub rows: Range<usize>,
    pub share: (usize, usize),
    /// Whether about a millisecond's work has gone by since the last checkpoint.
    pub checkpoint: bool,
    /// Whether to run it while warming up: it writes only temporaries, and is short.
    pub rehearsed: bool,
}

/// What follows a plan's last stage.
#[derive(Debug)]
pub(crate) enum Exit {
    Finish,
    /// The contents of these parts of the arena choose the next plan.
    Decide(Vec<Range<usize>>, Resume),
    /// This node runs on these operands, and the shapes of its results choose the next plan.
    Evaluate(Deferred, Vec<Operand>, Resume),
}
