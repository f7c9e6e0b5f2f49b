//! Damaged graphs: whatever passes validation must run or fail cleanly, and alike in both forms.

use std::time::{Duration, Instant};

use burst_executor::reference::Interpreter;
use burst_executor::{Model, Options};
use burst_model::{Call, DataType, Graph, Input, LocalCall, RunError, Shape, Tensor, ViewMut};
use fastrand::Rng;

use crate::{describe, each_seed, generator};

/// A call that soon gives up, since a damaged graph may ask for any amount of work.
struct Hurried {
    call: LocalCall,
    deadline: Instant,
}

impl Call for Hurried {
    fn input(&self, index: usize) -> Option<Input<'_>> {
        self.call.input(index)
    }

    fn output(&self, index: usize, dims: &[usize]) -> Result<Option<ViewMut<'_, u8>>, RunError> {
        self.call.output(index, dims)
    }

    fn checkpoint(&self) -> Result<(), RunError> {
        if Instant::now() < self.deadline { Ok(()) } else { Err(RunError::DeadlineMissed) }
    }
}

/// Changes one number of a value's encoding, to a small one or to one near a limit.
fn damaged<T: serde::Serialize + serde::de::DeserializeOwned>(
    value: &T,
    rng: &mut Rng,
) -> Option<T> {
    let mut bytes = postcard::to_stdvec(value).unwrap();
    let (at, huge) =
        (rng.usize(..bytes.len()), [u64::MAX, u64::MAX - 1, 1 << 63, 1 << 32, (1 << 31) - 1]);
    let number = if rng.usize(..5) == 0 {
        huge[rng.usize(..huge.len())]
    } else {
        rng.u64(..60) >> rng.u32(..5)
    };
    bytes.splice(at..=at, postcard::to_stdvec(&number).unwrap());
    postcard::from_bytes(&bytes).ok()
}

fn damage(graph: &mut Graph, rng: &mut Rng) -> Option<()> {
    let main = &mut graph.main;
    let (node, value) = (rng.usize(..main.nodes.len().max(1)), rng.usize(..main.values.len()));
    match rng.usize(..6) {
        0 | 1 => main.nodes.get_mut(node)?.op = damaged(&main.nodes.get(node)?.op, rng)?,
        2 => *main.nodes.get_mut(node)? = damaged(main.nodes.get(node)?, rng)?,
        3 => main.values[value].spec = damaged(&main.values[value].spec, rng)?,
        4 => {
            let list = main.values[value]
                .constant
                .as_mut()
                .filter(|list| list.dtype() == DataType::I64)?;
            let entry = rng.choice(std::sync::Arc::make_mut(list).values_mut::<i64>().ok()?)?;
            *entry = rng.choice([0, 1, -1, 2, -3, 7, i64::MAX, i64::MIN, 1 << 31])?;
        }
        _ => {
            let value = &mut main.values[value];
            let mut dims = value.constant.as_ref()?.dims().to_vec();
            *rng.choice(&mut dims)? = rng.usize(..3);
            value.spec.shape = dims.as_slice().into();
            value.constant = Some(Tensor::zeros(value.spec.dtype, &dims).ok()?.into());
        }
    }
    Some(())
}

fn check(graph: &Graph, inputs: &[Tensor]) -> Result<(), String> {
    let Ok(mut reference) = Interpreter::new(graph.clone()) else { return Ok(()) };
    let shapes = |run: &mut dyn FnMut(&dyn Call) -> Result<(), RunError>| {
        let call = LocalCall::new(&graph.signature(), inputs.iter().cloned())?;
        let hurried = Hurried { call, deadline: Instant::now() + Duration::from_millis(200) };
        run(&hurried)?;
        Ok(hurried.call.outputs()?.iter().map(|output| output.dims().to_vec()).collect::<Vec<_>>())
    };
    let expected = shapes(&mut |call| reference.run(call));
    let model =
        Model::prepare(graph.clone(), &Options { memory_limit: 1 << 24, ..Options::default() });
    let actual: Option<Result<_, RunError>> =
        model.ok().map(|model| shapes(&mut |call| model.runner()?.run(call)));
    match (actual, expected) {
        (Some(Ok(actual)), Ok(expected)) if actual != expected => {
            Err(format!("the shapes are {actual:?}, not {expected:?}"))
        }
        (Some(Err(RunError::InvalidArgument(cause))), Ok(_)) => {
            Err(format!("only the plan fails: {cause}"))
        }
        _ => Ok(()),
    }
}

#[test]
fn damaged_graphs() {
    each_seed(0..500, |seed| {
        let (mut case, mut rng) = (
            generator::case(seed, [DataType::F32, DataType::I8][seed as usize % 2], false),
            Rng::with_seed(seed),
        );
        // Without declared shapes to contradict, far more damage gets past validation.
        for &output in case.graph.main.nodes.iter().flat_map(|node| &node.outputs) {
            case.graph.main.values[output.0].spec.shape = Shape::UNKNOWN;
        }
        (0..20).try_for_each(|_| {
            let mut graph = case.graph.clone();
            let Some(()) = damage(&mut graph, &mut rng).and_then(|()| graph.validate().ok()) else {
                return Ok(());
            };
            let outcome = std::panic::catch_unwind(|| check(&graph, &case.calls[0]));
            outcome
                .unwrap_or_else(|_| Err("it panicked".into()))
                .map_err(|cause| cause + &describe(&graph))
        })
    });
}
