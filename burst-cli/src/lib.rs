//! The `burst` command, as a library that another program can embed.

mod model_file;
mod serve;
mod terminal;
mod values;

use std::ffi::OsString;
use std::iter;

use clap::Parser;

/// Runs models in another process, over shared memory.
#[derive(Parser)]
#[command(name = "burst", version)]
enum Subcommand {
    /// Serve models on a Unix socket
    Serve(serve::Args),
}

/// The `burst` command, and the way to start it again for private servers and benchmark clients.
#[derive(Clone, Debug)]
pub struct Program {
    /// What comes before a subcommand.
    pub launcher: Vec<OsString>,
}

impl Program {
    /// `launcher` is what comes before a subcommand, such as `["python", "-m", "burst"]`.
    pub fn new(launcher: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { launcher: launcher.into_iter().map(Into::into).collect() }
    }

    /// Runs the arguments that follow the program's name, and returns the exit status.
    ///
    /// A subcommand may sandbox or pin the calling thread and block signals, so call this before
    /// starting other threads, and exit afterwards.
    pub fn main(&self, args: impl IntoIterator<Item = OsString>) -> u8 {
        let outcome = match Subcommand::try_parse_from(iter::once("burst".into()).chain(args)) {
            Ok(Subcommand::Serve(args)) => serve::main(&args),
            Err(usage) => {
                let _ = usage.print();
                return if usage.use_stderr() { 2 } else { 0 };
            }
        };
        outcome.inspect_err(terminal::complain).is_err().into()
    }
}
