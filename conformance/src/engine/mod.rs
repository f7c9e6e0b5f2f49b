//! What runs the cases.

mod reference;
mod server;

use std::path::Path;
use std::time::Duration;

use burst_model::{Graph, Tensor, nnapi};

pub use reference::Reference;
pub use server::Server;

use crate::Problem;

/// A model to prepare.
#[allow(missing_docs)]
pub enum Source<'a> {
    Nnapi(nnapi::Model),
    Graph(Graph),
    File(&'a Path),
}

/// Prepares models.
pub trait Engine {
    /// Fails if the model is invalid or unsupported.
    fn prepare(&self, source: Source<'_>) -> Result<Box<dyn Prepared>, Problem>;
}

/// A model that is ready to run.
pub trait Prepared {
    /// Starts a series of calls, on fresh state.
    fn start(&self) -> Result<Box<dyn Session>, Problem>;
}

/// Calls that share state.
pub trait Session {
    /// Makes one call. `None` omits an input.
    fn call(
        &mut self,
        inputs: Vec<Option<Tensor>>,
        loop_timeout: Duration,
    ) -> Result<Vec<Tensor>, Problem>;
}
