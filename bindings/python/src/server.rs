//! A server in this process, for Python functions.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use burst_fmq::fork::Origin;
use burst_model::MAX_RANK;
use burst_server::{BatchOptions, Batched, Config, Model, Shape, Signature, TensorSpec};
use numpy::PyArrayDescr;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::data_type;
use crate::error::{BurstError, OrRaise, invalid};
use crate::function::Function;
use crate::wait::{Limit, duration};

/// A name, a numpy type and a shape.
type Declared<'py> = (String, Bound<'py, PyAny>, Option<Vec<Option<usize>>>);

#[pyclass(frozen, module = "burst._native")]
pub struct Server {
    server: burst_server::Server,
    origin: Origin,
    listening: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

#[pymethods]
impl Server {
    #[new]
    fn new(allowed_users: Vec<u32>, allowed_groups: Vec<u32>) -> Self {
        let config =
            Config { backends: Vec::new(), allowed_users, allowed_groups, ..Config::default() };
        let server = burst_server::Server::new(config);
        Self { server, origin: Origin::here(), listening: Mutex::default() }
    }

    fn add(
        &self,
        name: String,
        callable: Py<PyAny>,
        inputs: Vec<Declared<'_>>,
        outputs: Vec<Declared<'_>>,
        concurrent: bool,
        batch: Option<(usize, f64)>,
    ) -> PyResult<()> {
        let (inputs, outputs) = (specs(inputs)?, specs(outputs)?);
        let signature = Signature { inputs, outputs, ..Signature::default() };
        let mut model: Arc<dyn Model> = Arc::new(Function::new(callable, signature, concurrent));
        if let Some((max_size, max_delay)) = batch {
            let options = BatchOptions { max_size, max_delay: duration(max_delay)? };
            model = Arc::new(Batched::new(model, options).or_raise()?);
        }
        self.server.add_model(name, model);
        Ok(())
    }

    fn start(&self, py: Python<'_>, socket: PathBuf) -> PyResult<()> {
        let listener = py.detach(|| self.server.listen(socket));
        let listener = listener.map_err(|error| BurstError::new_err(error.to_string()))?;
        let thread = thread::Builder::new().name("burst-listen".into()).spawn(|| listener.run());
        *self.listening.lock() = Some(thread.or_raise()?);
        Ok(())
    }

    /// Lets the calls in progress finish. In a forked child it leaves the parent's server alone.
    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        if self.origin.is_inherited() {
            return Ok(());
        }
        let Some(thread) = self.listening.lock().take() else { return Ok(()) };
        let server = self.server.clone();
        Limit::none(py).in_background(move || {
            server.stop();
            Ok(thread.join().unwrap_or_else(|_| Err(io::Error::other("the listener panicked")))?)
        })
    }
}

fn specs(declared: Vec<Declared<'_>>) -> PyResult<Vec<TensorSpec>> {
    let spec = |(name, dtype, dims): Declared<'_>| {
        if dims.as_ref().is_some_and(|dims| dims.len() > MAX_RANK) {
            return Err(invalid(format!("tensor {name:?} has more than {MAX_RANK} axes")));
        }
        let dtype = data_type(&PyArrayDescr::new(dtype.py(), &dtype)?)?;
        Ok(TensorSpec::new(name, dtype, dims.map_or(Shape::UNKNOWN, Shape::from_iter)))
    };
    declared.into_iter().map(spec).collect()
}
