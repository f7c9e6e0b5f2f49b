//! The `burst-conformance` program.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, io};

use burst_conformance::engine::{Engine, Reference, Server};
use burst_conformance::run_folder;
use clap::Parser;

/// Runs a folder of NNAPI cases or of model folders through a server process.
///
/// Exits with 1 if any case fails. A skipped case is one whose model was refused as unsupported.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// Holds `*.jsonl.gz` files or model folders, or is one model folder.
    #[arg(required_unless_present = "serve")]
    dir: Option<PathBuf>,
    /// Runs only the cases whose names contain this text.
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Uses the plain reference interpreter, in this process, instead of a server.
    #[arg(long)]
    reference: bool,
    /// Acts as the server.
    #[arg(long, hide = true, exclusive = true)]
    serve: bool,
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            eprintln!("burst-conformance: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<bool, Box<dyn Error>> {
    let Some(dir) = options.dir else { return Ok(Server::serve().map(|()| true)?) };
    let engine: &dyn Engine =
        if options.reference { &Reference } else { &Server::start(env::current_exe()?)? };
    let tally = run_folder(&dir, &options.filter.unwrap_or_default(), engine, &mut io::stdout())?;
    if tally == Default::default() {
        return Err(format!("there are no cases to run in {dir:?}").into());
    }
    println!("{tally}");
    Ok(tally.failed == 0)
}
