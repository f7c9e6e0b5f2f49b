//! A Python callable as a model.

use std::sync::Arc;

use burst_server::{Call, Failure, Invocation, Model, RunError, Runner, Signature, TensorSpec};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::Array;
use crate::error::{InvalidArgument, invalid};
use crate::ports::Few;
use crate::thread_state::ThreadState;

const EXITING: &str = "the Python interpreter is exiting";

pub struct Function(Arc<Shared>);

struct Shared {
    callable: Py<PyAny>,
    signature: Signature,
    /// Held during a call, unless calls may overlap. Taken before the GIL.
    turn: Option<Mutex<()>>,
}

struct Caller {
    function: Arc<Shared>,
    _thread: ThreadState,
}

impl Function {
    pub fn new(callable: Py<PyAny>, signature: Signature, concurrent: bool) -> Self {
        Self(Arc::new(Shared { callable, signature, turn: (!concurrent).then(Mutex::default) }))
    }
}

impl Model for Function {
    fn signature(&self) -> &Signature {
        &self.0.signature
    }

    fn runner(&self) -> Result<Box<dyn Runner>, Failure> {
        let thread = ThreadState::keep().ok_or_else(|| Failure::general(EXITING))?;
        Ok(Box::new(Caller { function: Arc::clone(&self.0), _thread: thread }))
    }
}

impl Runner for Caller {
    fn run(&mut self, call: &Invocation<'_>) -> Result<(), RunError> {
        let _turn = match &self.function.turn {
            Some(turn) => Some(turn.try_lock().map_or_else(|| queue(turn, call), Ok)?),
            None => None,
        };
        Python::try_attach(|py| self.function.call(py, call).map_err(|fault| fault.report(py)))
            .unwrap_or_else(|| Err(RunError::Failed(EXITING.into())))
    }
}

/// Waits for a turn that is still wanted when it comes.
fn queue<'a>(
    turn: &'a Mutex<()>,
    call: &Invocation<'_>,
) -> Result<parking_lot::MutexGuard<'a, ()>, RunError> {
    let turn = turn.try_lock_for(call.time_left());
    turn.filter(|_| !call.time_left().is_zero()).ok_or(RunError::DeadlineMissed)
}

impl Shared {
    fn call(&self, py: Python<'_>, call: &Invocation<'_>) -> Result<(), Fault> {
        let mut arguments = Few::new();
        for (index, spec) in self.signature.inputs.iter().enumerate() {
            let omitted = || RunError::InvalidArgument(format!("{spec} cannot be omitted"));
            let input = call.input(index).ok_or_else(omitted)?;
            arguments.push(match call.keep_input(index) {
                Some(kept) => Array::over_input(py, spec.dtype, input.dims, kept)?.into_any(),
                None => Array::unfilled(py, spec.dtype, input.dims)?.fill(input.data)?,
            });
        }
        let returned = self.callable.bind(py).call1(PyTuple::new(py, arguments)?)?;
        let specs = &self.signature.outputs;
        let values = unpack(returned, specs).map_err(Fault::Returned)?;
        for (index, (value, spec)) in values.into_iter().zip(specs).enumerate() {
            let array = Array::checked(value, spec).map_err(Fault::Returned)?;
            if let Some(target) = call.output(index, array.dims())? {
                array.copy_to(target)?;
            }
        }
        Ok(())
    }
}

/// A function returns its one output, or a tuple or list of several, or a dict of any number.
fn unpack<'py>(
    returned: Bound<'py, PyAny>,
    specs: &[TensorSpec],
) -> PyResult<Few<Bound<'py, PyAny>>> {
    if let Ok(named) = returned.cast::<PyDict>() {
        let missing = |spec| invalid(format!("the output {spec} is missing"));
        let find =
            |spec: &TensorSpec| named.get_item(&spec.name)?.ok_or_else(|| missing(spec.clone()));
        return specs.iter().map(find).collect();
    }
    let is_many = returned.is_instance_of::<PyTuple>()
        || (returned.is_instance_of::<PyList>() && specs.len() != 1);
    let values = if is_many {
        returned.try_iter()?.collect::<PyResult<_>>()?
    } else {
        Few::from_iter((!returned.is_none()).then_some(returned))
    };
    if values.len() != specs.len() {
        let (declared, given) = (specs.len(), values.len());
        return Err(invalid(format!("it has {declared} output(s), but gave {given}")));
    }
    Ok(values)
}

enum Fault {
    Raised(PyErr),
    Returned(PyErr),
    Call(RunError),
}

impl Fault {
    /// The caller gets the message, and the server's log gets the traceback.
    #[cold]
    fn report(self, py: Python<'_>) -> RunError {
        match self {
            Self::Call(error) => error,
            Self::Returned(error) => {
                RunError::Failed(format!("the function's result is wrong: {}", error.value(py)))
            }
            Self::Raised(error) if error.is_instance_of::<InvalidArgument>(py) => {
                RunError::InvalidArgument(error.value(py).to_string())
            }
            Self::Raised(error) => {
                let message = error.to_string();
                let logged = py
                    .import("burst._serve")
                    .and_then(|module| module.call_method1("log_failure", (error,)));
                logged.map_or_else(|error| error.write_unraisable(py, None), drop);
                RunError::Failed(message)
            }
        }
    }
}

impl From<PyErr> for Fault {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

impl From<RunError> for Fault {
    fn from(error: RunError) -> Self {
        Self::Call(error)
    }
}
