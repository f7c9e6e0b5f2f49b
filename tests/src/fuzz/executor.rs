//! Any graph that passes validation is refused, or runs or fails cleanly on any input values.

use std::time::{Duration, Instant};

use burst_executor::{Level, Model, Options};
use burst_model::{Call, Graph, Input, LocalCall, RunError, Tensor, TensorSpec, ViewMut};
use burst_protocol::control;

const MAX_ELEMENTS: usize = 1 << 16;

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    // The last two bytes, which may lie beyond the graph, choose the level and the inputs.
    let (Ok(graph), &[.., level, mask]) = (control::decode::<Graph>(bytes), bytes) else { return };
    let levels = Vec::from_iter(Level::supported());
    let level = Some(levels[usize::from(level) % levels.len()]);
    let options = Options { memory_limit: 2 << 20, level, ..Options::default() };
    let Ok(model) = Model::prepare(graph, &options) else { return };
    let Ok(mut runner) = model.runner() else { return };
    // Twice, for the state and the cached plans; the second time with other open dimensions.
    for open_size in [2, usize::from(mask % 4)] {
        let inputs =
            model.signature().inputs.iter().map(|spec| input(spec, open_size, mask, bytes));
        let Ok(call) = LocalCall::new(model.signature(), inputs) else { return };
        let call = Bounded { call, deadline: Instant::now() + Duration::from_millis(20) };
        if runner.run(&call).is_ok() {
            for (output, spec) in
                call.call.outputs().unwrap().iter().zip(&model.signature().outputs)
            {
                spec.check(output.dtype(), output.dims()).unwrap();
            }
        }
        runner.warm();
    }
}

/// A large input is omitted.
fn input(spec: &TensorSpec, open_size: usize, mask: u8, bytes: &[u8]) -> Option<Tensor> {
    let dims = Vec::from_iter(
        spec.shape.dims().unwrap_or(&[None]).iter().map(|dim| dim.unwrap_or(open_size)),
    );
    burst_model::element_count(&dims).filter(|&count| count <= MAX_ELEMENTS)?;
    let mut tensor = Tensor::zeros(spec.dtype, &dims).ok()?;
    // Only the low byte of each element, unless the mask is large: small numbers pass more checks.
    let step = if mask < 128 { spec.dtype.size() } else { 1 };
    for (target, byte) in
        tensor.bytes_mut().iter_mut().step_by(step).zip(bytes.iter().rev().cycle())
    {
        *target = byte & mask;
    }
    Some(tensor)
}

/// Limits time and outputs, as a server does.
struct Bounded {
    call: LocalCall,
    deadline: Instant,
}

impl Call for Bounded {
    fn input(&self, index: usize) -> Option<Input<'_>> {
        self.call.input(index)
    }

    fn output(&self, index: usize, dims: &[usize]) -> Result<Option<ViewMut<'_, u8>>, RunError> {
        let count = burst_model::element_count(dims).filter(|&count| count <= MAX_ELEMENTS);
        count.ok_or(RunError::OutputTooSmall).and_then(|_| self.call.output(index, dims))
    }

    fn checkpoint(&self) -> Result<(), RunError> {
        if Instant::now() < self.deadline { Ok(()) } else { Err(RunError::DeadlineMissed) }
    }
}
