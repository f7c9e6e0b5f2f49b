//! The `burst` command, as a library that another program can embed.

mod bench;
mod catalogue;
mod demo;
mod echo;
mod gateway;
mod inputs;
mod inspect;
mod model_file;
mod remote;
mod run;
mod serve;
mod status;
mod terminal;
mod values;

use std::ffi::OsString;
use std::iter;
use std::process::Command;

use clap::Parser;

/// Runs models in another process, over shared memory
#[derive(Parser)]
#[command(name = "burst", version)]
enum Subcommand {
    /// Run and time a built-in model in a private server; needs no files
    Demo,
    /// Serve models on a Unix socket
    Serve(Box<serve::Args>),
    /// Run a model on .npy files
    Run(run::Args),
    /// Measure the latency and CPU cost of calls
    Bench(bench::Args),
    /// Show a model's inputs, outputs and operations, and where its time goes
    Inspect(inspect::Args),
    /// Show a server's models, clients and counters; fail if it is not ready
    Status(status::Args),
    /// Add, replace or remove a model of a running server
    #[command(subcommand)]
    Model(catalogue::Action),
    /// Answer the Open Inference Protocol over HTTP for a running server
    Gateway(gateway::Args),
    #[command(name = bench::CLIENT_SUBCOMMAND, hide = true)]
    BenchClient,
}

/// The `burst` command, and the way to start it again for private servers and benchmark clients.
#[derive(Clone, Debug)]
pub struct Program {
    executable: OsString,
    leading_args: Vec<OsString>,
}

impl Program {
    /// The arguments go before the subcommand, as in `Program::new("python", &["-m", "burst"])`.
    pub fn new(executable: impl Into<OsString>, leading_args: &[&str]) -> Self {
        let leading_args = leading_args.iter().map(Into::into).collect();
        Self { executable: executable.into(), leading_args }
    }

    /// Runs the arguments that follow the program's name, and returns the exit status.
    ///
    /// A subcommand may sandbox or pin the calling thread and block signals, so call this before
    /// starting other threads, and exit afterwards.
    pub fn main(&self, args: impl IntoIterator<Item = OsString>) -> u8 {
        let outcome = match Subcommand::try_parse_from(iter::once("burst".into()).chain(args)) {
            Ok(Subcommand::Demo) => demo::main(self),
            Ok(Subcommand::Serve(args)) => serve::main(&args),
            Ok(Subcommand::Run(args)) => run::main(self, &args),
            Ok(Subcommand::Bench(args)) => bench::main(self, &args),
            Ok(Subcommand::Inspect(args)) => inspect::main(&args),
            Ok(Subcommand::Status(args)) => status::main(&args),
            Ok(Subcommand::Model(action)) => catalogue::main(&action),
            Ok(Subcommand::Gateway(args)) => gateway::main(&args),
            Ok(Subcommand::BenchClient) => bench::client_main(),
            Err(usage) => {
                let _ = usage.print();
                return if usage.use_stderr() { 2 } else { 0 };
            }
        };
        outcome.inspect_err(terminal::complain).is_err().into()
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(&self.leading_args).args(args);
        command
    }
}
