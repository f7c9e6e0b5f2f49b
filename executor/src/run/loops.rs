//! While loops. The condition and the body are planned like any other graph.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use burst_model::{
    Call, Dim, Input, Op, RunError, Shape, Subgraph, SubgraphId, TensorSpec, View, ViewMut,
};

use super::machine::{Context, Machine};
use crate::plan::{Deferred, flip_signed};
use crate::reference::blame;

/// A tensor outside the arena, whose storage is reused.
#[derive(Debug, Default)]
pub(super) struct Value {
    pub dims: Vec<usize>,
    bytes: Vec<u8>,
}

impl Value {
    pub fn view(&self) -> View<'_, u8> {
        self.bytes[..].into()
    }

    pub fn set(&mut self, dims: &[usize], bytes: View<u8>) {
        dims.clone_into(&mut self.dims);
        self.bytes.clear();
        self.append(bytes);
    }

    fn append(&mut self, bytes: View<u8>) {
        let start = self.bytes.len();
        self.bytes.resize(start + bytes.len(), 0);
        bytes.copy_to(&mut self.bytes[start..]);
    }
}

/// Where a subgraph writes one output.
#[derive(Debug, Default)]
struct Sink {
    dims: RefCell<Vec<usize>>,
    len: Cell<usize>,
    storage: Vec<Cell<u8>>,
}

impl Sink {
    fn view(&self) -> Option<ViewMut<'_, u8>> {
        self.storage.get(..self.len.get()).map(ViewMut::from)
    }
}

/// One run of the condition or the body.
struct Iteration<'a> {
    outer: &'a dyn Call,
    graph: &'a Subgraph,
    inputs: [&'a [Value]; 2],
    sinks: &'a [Sink],
}

impl Call for Iteration<'_> {
    fn input(&self, index: usize) -> Option<Input<'_>> {
        let [carried, others] = self.inputs;
        let value = carried.get(index).or_else(|| others.get(index - carried.len()))?;
        Some(Input { data: value.view(), dims: &value.dims })
    }

    fn output(&self, index: usize, dims: &[usize]) -> Result<Option<ViewMut<'_, u8>>, RunError> {
        let (sink, dtype) = (&self.sinks[index], self.graph.spec(self.graph.outputs[index]).dtype);
        dims.clone_into(&mut sink.dims.borrow_mut());
        sink.len.set(dims.iter().product::<usize>() * dtype.size());
        sink.view().map(Some).ok_or(RunError::OutputTooSmall)
    }

    fn checkpoint(&self) -> Result<(), RunError> {
        self.outer.checkpoint()
    }

    fn loop_timeout(&self) -> Duration {
        self.outer.loop_timeout()
    }
}

#[derive(Debug)]
pub(super) struct Loop {
    machine: Machine,
    /// The node's inputs. The first ones are replaced by each iteration.
    values: Vec<Value>,
    sinks: Vec<Sink>,
}

impl Loop {
    pub fn new(machine: Machine) -> Self {
        Self { machine, values: Vec::new(), sinks: Vec::new() }
    }

    /// Runs a subgraph on the carried values and those from `others` on. If an output does not fit, its
    /// sink grows and the subgraph, which has no state, runs again.
    fn call(
        &mut self,
        context: &Context,
        id: SubgraphId,
        [carried, others]: [usize; 2],
        outer: &dyn Call,
    ) -> Result<(), RunError> {
        let graph = context.model.program.subgraph(Some(id));
        self.sinks.resize_with(self.sinks.len().max(graph.outputs.len()), Sink::default);
        loop {
            let iteration = Iteration {
                outer,
                graph,
                inputs: [&self.values[..carried], &self.values[others..]],
                sinks: &self.sinks,
            };
            match self.machine.run(context, Some(id), &iteration) {
                Err(RunError::OutputTooSmall) => {}
                outcome => return outcome,
            }
            for sink in self.sinks.iter_mut().filter(|sink| sink.len.get() > sink.storage.len()) {
                sink.storage.resize(sink.len.get().next_power_of_two(), Cell::new(0));
            }
        }
    }

    pub fn run<'a>(
        &mut self,
        context: &Context,
        node: &Deferred,
        arguments: impl Iterator<Item = Option<(&'a TensorSpec, &'a [usize], View<'a, u8>, bool)>>,
        call: &dyn Call,
        results: &mut [Value],
    ) -> Result<(), RunError> {
        for (index, (spec, dims, bytes, flipped)) in arguments.flatten().enumerate() {
            self.values.resize_with(self.values.len().max(index + 1), Value::default);
            self.values[index].set(dims, bytes);
            if flipped {
                flip_signed(spec.dtype, &mut self.values[index].bytes);
            }
        }
        self.iterate(context, node, call, &mut results[..node.outputs.len()])
            .map_err(|error| blame(error, &node.source))
    }

    fn iterate(
        &mut self,
        context: &Context,
        node: &Deferred,
        call: &dyn Call,
        results: &mut [Value],
    ) -> Result<(), RunError> {
        let Op::While { condition, body, carried } = node.op else {
            unreachable!("branches are inlined")
        };
        let program = &context.model.program;
        let (finals, stacks) = results.split_at_mut(carried);
        for (stack, spec) in stacks.iter_mut().zip(&node.outputs[carried..]) {
            stack.set(&[], View::from(&[][..]));
            stack.dims.extend(
                spec.shape.dims().unwrap_or(&[None]).iter().map(|dim: &Dim| dim.unwrap_or(0)),
            );
        }
        let started = Instant::now();
        let mut checked = Duration::ZERO;
        loop {
            self.call(context, condition, [carried, carried], call)?;
            match self.sinks[0].view().filter(|flag| flag.len() == 1).map(|flag| flag.get(0)) {
                Some(0) => break,
                Some(_) => {}
                None => {
                    return Err(RunError::InvalidArgument(
                        "a condition must be one boolean".into(),
                    ));
                }
            }
            let elapsed = started.elapsed();
            if elapsed > call.loop_timeout() {
                return Err(RunError::LoopTimeout);
            }
            if elapsed - checked > Duration::from_millis(1) {
                checked = elapsed;
                call.checkpoint()?;
            }
            self.call(
                context,
                body,
                [carried, program.subgraph(Some(condition)).inputs.len()],
                call,
            )?;
            let mut outputs =
                self.sinks.iter().filter_map(|sink| Some((sink.dims.borrow(), *sink.view()?)));
            self.values[..carried]
                .iter_mut()
                .zip(&mut outputs)
                .for_each(|(value, (dims, bytes))| value.set(&dims, bytes));
            for (stack, (dims, bytes)) in stacks.iter_mut().zip(outputs) {
                push(stack, &dims, bytes, program.memory_limit)?;
            }
        }
        finals
            .iter_mut()
            .zip(&self.values)
            .for_each(|(result, value)| result.set(&value.dims, value.view()));
        Ok(())
    }
}

/// Adds one iteration's output to the stack of those before it.
fn push(stack: &mut Value, dims: &[usize], bytes: View<u8>, limit: usize) -> Result<(), RunError> {
    if stack.dims[0] == 0 {
        stack.dims.truncate(1);
        stack.dims.extend(dims);
    }
    if stack.dims[1..] != *dims {
        let (layer, below) = (Shape::fixed(dims), Shape::fixed(&stack.dims));
        return Err(RunError::InvalidArgument(format!("{layer} cannot be stacked on {below}")));
    }
    if stack.bytes.len() + bytes.len() > limit {
        return Err(RunError::Exhausted(format!(
            "a loop's output is above the plan memory limit of {limit} bytes"
        )));
    }
    stack.dims[0] += 1;
    stack.append(bytes);
    Ok(())
}
