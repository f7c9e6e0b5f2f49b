//! Turns a draft into stages of kernel calls with their final addresses.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use burst_kernels::{Block, Operand, SLACK, Space};
use burst_model::{RunError, Shape};

use super::arena::Allocator;
use super::layout::BufferId;
use super::schedule::{Access, CHECKPOINT_NANOS, Group, Traffic, Unit, schedule};
use super::trace::within_limit;
use super::{
    Action, Draft, Foreign, Home, Invocation, Layout, Program, Reach, Stage, Step, Task, Work,
};
use crate::lower::{copy_recipe, map_recipe};

/// The most work that a warm-up does.
const REHEARSAL_NANOS: f64 = 30_000.0;

pub(super) struct Linked {
    pub steps: Vec<Step>,
    pub stages: Vec<Stage>,
    pub constants: Vec<Arc<Block>>,
    pub arena_bytes: usize,
    /// Where each layout that outlasts the plan is.
    pub kept: Vec<Operand>,
}

pub(super) fn link(
    program: &Program,
    draft: &mut Draft,
    kept: &[Layout],
    outputs: &[Vec<usize>],
) -> Result<Linked, RunError> {
    let tasks = live_tasks(draft, kept);
    let draft = &*draft;
    let (units, steps): (Vec<Unit>, Vec<Step>) =
        tasks.into_iter().map(|task| build(draft, task)).unzip();

    let transient = |home: &Home| matches!(home, Home::Temporary);
    let traffic = draft.buffers.iter().map(|buffer| Traffic {
        bytes: buffer.bytes,
        transient: transient(&buffer.home),
        ..Traffic::default()
    });
    let mut traffic: Vec<Traffic> = traffic.collect();
    let mut last_unit = vec![0; traffic.len()];
    for (index, unit) in units.iter().enumerate() {
        for (position, access) in unit.accesses.iter().enumerate() {
            let traffic = &mut traffic[access.buffer.0];
            *if position < unit.outputs { &mut traffic.writers } else { &mut traffic.readers } += 1;
            last_unit[access.buffer.0] = index;
        }
    }
    for root in kept.iter().map(|layout| draft.root(layout).0) {
        (traffic[root.0].transient, last_unit[root.0]) = (false, usize::MAX);
    }

    let pinned = draft.buffers.iter().filter_map(|buffer| {
        if let Home::Pinned(start) = buffer.home { Some(start + buffer.bytes) } else { None }
    });
    let base = pinned.chain(program.state_offsets.last().copied()).max().unwrap_or(SLACK);
    let mut linker = Linker {
        draft,
        allocator: Allocator::new(base, program.threads > 1 && program.memory_limit >= 128 << 20),
        places: HashMap::new(),
        constants: Vec::new(),
        unchecked: 0.0,
        rehearsal: 0.0,
    };
    // An empty output has no copy, but its shape must still be reported.
    let empty = outputs.iter().enumerate().filter(|(_, dims)| dims.contains(&0));
    let mut stages: Vec<Stage> = empty
        .map(|(index, dims)| Stage { output: Some((index, dims.clone())), ..Stage::default() })
        .collect();
    for group in schedule(&units, &traffic, program.threads) {
        let mut stage = linker.stage(&units, &group, &last_unit);
        within_limit(program, linker.allocator.peak)?;
        if let Home::Foreign(Foreign::Output(index)) =
            draft.buffers[units[group.units.start].accesses[0].buffer.0].home
        {
            stage.output = Some((index, outputs[index].clone()));
        }
        match stages.last_mut() {
            Some(last) if can_merge(last, &stage) => {
                last.input = last.input.or(stage.input);
                last.lanes[0].append(&mut stage.lanes[0]);
            }
            _ => stages.push(stage),
        }
    }
    let kept = kept
        .iter()
        .map(|layout| linker.operand(access(draft, layout, Reach::Whole), None))
        .collect();
    Ok(Linked {
        steps,
        stages,
        constants: linker.constants,
        arena_bytes: linker.allocator.peak + SLACK,
        kept,
    })
}

fn can_merge(a: &Stage, b: &Stage) -> bool {
    let serial = |stage: &Stage| stage.lanes.len() == 1 && stage.output.is_none();
    serial(a) && serial(b) && (a.input.is_none() || b.input.is_none() || a.input == b.input)
}

/// Takes the tasks on which the outputs, the states or the kept layouts depend.
fn live_tasks(draft: &mut Draft, kept: &[Layout]) -> Vec<Task> {
    let mut needed: Vec<bool> =
        draft.buffers.iter().map(|buffer| !matches!(buffer.home, Home::Temporary)).collect();
    kept.iter().for_each(|layout| needed[draft.root(layout).0.0] = true);
    let mut tasks = std::mem::take(&mut draft.tasks);
    let mut live = vec![false; tasks.len()];
    for (task, live) in tasks.iter().zip(&mut live).rev() {
        *live = task.outputs.iter().any(|layout| needed[draft.root(layout).0.0]);
        if *live {
            task.inputs.iter().for_each(|layout| needed[draft.root(layout).0.0] = true);
        }
    }
    let mut live = live.into_iter();
    tasks.retain(|_| live.next() == Some(true));
    tasks
}

fn access(draft: &Draft, layout: &Layout, reach: Reach) -> Access {
    let (buffer, offset) = draft.root(layout);
    Access { buffer, offset, reach }
}

fn build(draft: &Draft, task: Task) -> (Unit, Step) {
    let recipe = match &task.work {
        Work::Copy => copy_recipe(draft, &task),
        Work::Map(function) => map_recipe(draft, function, &task),
        Work::Linear(linear) => linear.recipe(draft, &task),
        Work::Normalize(normalization) => normalization.recipe(draft, &task),
        Work::Settled(recipe) => recipe.clone(),
    };
    let layouts = || task.outputs.iter().chain(&task.inputs);
    let accesses: Vec<Access> = layouts()
        .zip(&recipe.reaches)
        .map(|(layout, &reach)| access(draft, layout, reach))
        .collect();
    let input =
        task.inputs.iter().map(|layout| &draft.buffers[layout.buffer.0]).find_map(|buffer| {
            match buffer.home {
                Home::Foreign(foreign) => Some((foreign, buffer.bytes)),
                _ => None,
            }
        });
    let is_final = !matches!(draft.buffers[accesses[0].buffer.0].home, Home::Temporary);
    let weights = match &recipe.action {
        Action::Kernel(kernel) => kernel.weights().len(),
        Action::Routine(_) => 0,
    };
    let (output, bytes) = (&task.outputs[0], weights + layouts().map(Layout::bytes).sum::<usize>());
    // One core does about 80 float or 320 byte multiply-adds, and moves about 50 bytes, a nanosecond.
    let nanos = recipe.multiply_adds as f64 * output.dtype.size() as f64 / 320.0
        + bytes as f64 / 50.0
        + recipe.extra_nanos;
    let description =
        format!("{} -> {}{}", recipe.description, output.dtype, Shape::fixed(&output.dims));
    let step = Step {
        action: recipe.action.clone(),
        description,
        sources: task.sources,
        multiply_adds: recipe.multiply_adds,
    };
    (Unit { recipe, accesses, outputs: task.outputs.len(), input, is_final, nanos }, step)
}

struct Linker<'a> {
    draft: &'a Draft<'a>,
    allocator: Allocator,
    /// The temporaries in use.
    places: HashMap<BufferId, Range<usize>>,
    constants: Vec<Arc<Block>>,
    /// The estimated time since the last checkpoint.
    unchecked: f64,
    /// The estimated time of what is rehearsed so far.
    rehearsal: f64,
}

impl Linker<'_> {
    /// `ring` gives the start and the rows of a ring that stands in for the buffer.
    fn operand(&mut self, access: Access, ring: Option<(usize, usize)>) -> Operand {
        let buffer = &self.draft.buffers[access.buffer.0];
        let (space, start) = match (&buffer.home, ring) {
            (_, Some((start, _))) | (&Home::Pinned(start), _) => (Space::Arena, start),
            (Home::Foreign(_), _) => (Space::Caller, 0),
            (Home::Constant(block), _) => {
                self.constants.push(block.clone());
                (Space::Constant(self.constants.len() as u32 - 1), 0)
            }
            _ => (
                Space::Arena,
                self.places
                    .entry(access.buffer)
                    .or_insert_with(|| self.allocator.take(buffer.bytes, None))
                    .start,
            ),
        };
        let ring = ring.map_or(u32::MAX, |(_, rows)| rows as u32);
        Operand { space, start: start + access.offset, stride: access.reach.stride(), ring }
    }

    fn stage(&mut self, units: &[Unit], group: &Group, last_unit: &[usize]) -> Stage {
        let members = &units[group.units.clone()];
        let (mut borrowed, mut lanes) = (Vec::new(), Vec::new());
        for (lane, bands) in group.lanes.iter().enumerate() {
            let mut borrow = |bytes: usize| {
                borrowed.push((self.allocator.take(bytes, Some(lane)), Some(lane)));
                borrowed[borrowed.len() - 1].0.start
            };
            let scratch =
                borrow(members.iter().map(|unit| unit.recipe.scratch()).max().unwrap_or(0));
            let rings = members.iter().zip(&group.rings).filter_map(|(unit, &rows)| {
                let Access { buffer, reach, .. } = unit.accesses[0];
                Some((buffer, (borrow(rows? * reach.stride()), rows?)))
            });
            let rings: HashMap<BufferId, (usize, usize)> = rings.collect();
            let operands = members.iter().map(|unit| {
                let scratch = (unit.recipe.scratch() > 0).then_some(Operand {
                    space: Space::Arena,
                    start: scratch,
                    stride: 0,
                    ring: u32::MAX,
                });
                unit.accesses
                    .iter()
                    .map(|&access| self.operand(access, rings.get(&access.buffer).copied()))
                    .chain(scratch)
                    .collect()
            });
            let operands: Vec<Arc<[Operand]>> = operands.collect();
            let invocations = bands.iter().map(|band| {
                let unit = &members[band.member];
                let checkpoint = lane == 0 && !unit.is_final && self.unchecked >= CHECKPOINT_NANOS;
                let nanos =
                    unit.nanos * band.rows.len() as f64 / (unit.recipe.rows * band.share.1) as f64;
                let rehearsed =
                    lane == 0 && !unit.is_final && self.rehearsal + nanos <= REHEARSAL_NANOS;
                self.rehearsal += if rehearsed { nanos } else { 0.0 };
                if lane == 0 {
                    self.unchecked = nanos + if checkpoint { 0.0 } else { self.unchecked };
                }
                let (action, operands) =
                    (unit.recipe.action.clone(), operands[band.member].clone());
                Invocation {
                    step: group.units.start + band.member,
                    action,
                    operands,
                    rows: band.rows.clone(),
                    share: band.share,
                    checkpoint,
                    rehearsed,
                }
            });
            lanes.push(invocations.collect());
        }
        let touched = members.iter().flat_map(|unit| &unit.accesses).map(|access| access.buffer);
        borrowed.extend(
            touched
                .filter(|buffer| last_unit[buffer.0] < group.units.end)
                .filter_map(|buffer| Some((self.places.remove(&buffer)?, None))),
        );
        borrowed.into_iter().for_each(|(block, owner)| self.allocator.give_back(block, owner));
        Stage { input: members.iter().find_map(|unit| unit.input), output: None, lanes }
    }
}
