//! The reference interpreter, in this process. It tells an importer's fault from a kernel's.

use std::fs;
use std::time::Duration;

use burst_executor::reference::Interpreter;
use burst_importers::ImportError;
use burst_model::Tensor;

use super::{Engine, Prepared, Session, Source};
use crate::Problem;

/// Runs models with [`Interpreter`].
pub struct Reference;

impl Engine for Reference {
    fn prepare(&self, source: Source<'_>) -> Result<Box<dyn Prepared>, Problem> {
        let graph = match source {
            Source::Nnapi(model) => burst_importers::nnapi::import(&model),
            Source::Graph(graph) => Ok(graph),
            Source::File(path) => burst_importers::import(&fs::read(path)?, &mut |name| {
                fs::read(path.with_file_name(name))
            }),
        };
        let graph = graph.map_err(|error| match error {
            ImportError::Unsupported(_) | ImportError::UnsupportedModel(_) => {
                Problem::Unsupported(error.to_string())
            }
            _ => Problem::Rejected(error.to_string()),
        })?;
        Ok(Box::new(Interpreter::new(graph).map_err(|error| Problem::Rejected(error.to_string()))?))
    }
}

impl Prepared for Interpreter {
    fn start(&self) -> Result<Box<dyn Session>, Problem> {
        Ok(Box::new(self.clone()))
    }
}

impl Session for Interpreter {
    fn call(
        &mut self,
        inputs: Vec<Option<Tensor>>,
        loop_timeout: Duration,
    ) -> Result<Vec<Tensor>, Problem> {
        self.set_loop_timeout(loop_timeout);
        self.evaluate(inputs).map_err(|error| Problem::Rejected(error.to_string()))
    }
}
