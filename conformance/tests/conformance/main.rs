//! Models built here, run through a real server; and the runner's own judgement.

mod layers;
mod operations;
mod runner;

use burst_conformance::Problem;
use burst_conformance::engine::{Engine, Server, Source};
use burst_model::{DEFAULT_LOOP_TIMEOUT, Element, Tensor};

const PROGRAM: &str = env!("CARGO_BIN_EXE_burst-conformance");

fn tensor<T: Element>(dims: &[usize], values: &[T]) -> Tensor {
    Tensor::new(dims, values).unwrap()
}

/// One call in a new server.
fn call(
    source: Source,
    inputs: impl IntoIterator<Item = Option<Tensor>>,
) -> Result<Vec<Tensor>, Problem> {
    let server = Server::start(PROGRAM)?;
    server.prepare(source)?.start()?.call(inputs.into_iter().collect(), DEFAULT_LOOP_TIMEOUT)
}

#[track_caller]
fn assert_close(actual: &Tensor, dims: &[usize], expected: &[f64]) {
    let values = actual.to_floats();
    let close = values.len() == expected.len()
        && values.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(close && actual.dims() == dims, "{actual:?} {values:?} is not {dims:?} {expected:?}");
}
