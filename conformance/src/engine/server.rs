//! A real server process, called over a burst.

use std::cell::RefCell;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use burst_client::{
    Burst, ConnectOptions, Device, Error, Input, ModelSource, Output, PrepareOptions,
    PreparedModel, Request, Status,
};
use burst_model::Tensor;

use super::{Engine, Prepared, Session, Source};
use crate::Problem;

/// Runs models in a private server. After a crash, which fails its case, it starts another.
pub struct Server {
    program: PathBuf,
    device: RefCell<Device>,
}

impl Server {
    /// Starts `program --serve`, which must call [`Server::serve`].
    pub fn start(program: impl Into<PathBuf>) -> Result<Self, Error> {
        let program = program.into();
        let mut command = Command::new(&program);
        command.arg("--serve");
        Ok(Self { program, device: ConnectOptions::default().spawn_command(command)?.into() })
    }

    /// The server's side: serves the socket on standard input until it hangs up.
    pub fn serve() -> io::Result<()> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        burst_server::Server::new(burst_server::Config::default()).serve_connection(socket.into())
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error.status() {
            Status::InvalidArgument
            | Status::MissedDeadlineTransient
            | Status::ResourceExhaustedPersistent => Self::Rejected(error.to_string()),
            _ => Self::Wrong(error.to_string()),
        }
    }
}

impl Engine for Server {
    fn prepare(&self, source: Source<'_>) -> Result<Box<dyn Prepared>, Problem> {
        if self.device.borrow().info().is_err() {
            self.device.swap(&Self::start(&self.program)?.device);
        }
        let source = match source {
            Source::Nnapi(model) => ModelSource::operands(&model),
            Source::Graph(graph) => ModelSource::graph(&graph),
            Source::File(path) => ModelSource::file(path),
        }?;
        let device = self.device.borrow();
        let error = match device.prepare(&source, &PrepareOptions::default()) {
            Ok(model) => return Ok(Box::new(model)),
            Err(error) => error,
        };
        // Invalid and unsupported models share a status.
        let unsupported = match device.supported_operations(&source) {
            Ok(answers) => answers.iter().any(|answer| answer.refusal.is_some()),
            Err(refusal) => refusal.to_string().contains("unsupported model: "),
        };
        Err(if unsupported { Problem::Unsupported(error.to_string()) } else { error.into() })
    }
}

impl Prepared for PreparedModel {
    fn start(&self) -> Result<Box<dyn Session>, Problem> {
        Ok(Box::new(self.burst()?))
    }
}

impl Session for Burst {
    fn call(
        &mut self,
        inputs: Vec<Option<Tensor>>,
        loop_timeout: Duration,
    ) -> Result<Vec<Tensor>, Problem> {
        let mut request = Request::new().loop_timeout(loop_timeout);
        for input in &inputs {
            request = request.input(input.as_ref().map_or(Input::OMITTED, Input::from));
        }
        for _ in &self.signature().outputs {
            request = request.output(Output::RETURNED);
        }
        Ok(self.execute(request)?.into_tensors())
    }
}
