//! The `burst-conformance` program.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use burst_conformance::engine::Reference;
use burst_conformance::run_folder;
use clap::Parser;

/// Runs a folder of NNAPI cases or of model folders through a server process.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// Holds `*.jsonl.gz` files or model folders, or is one model folder.
    dir: PathBuf,
    /// Runs only the cases whose names contain this text.
    #[arg(long, default_value = "", value_name = "TEXT")]
    filter: String,
}

fn main() -> ExitCode {
    let options = Options::parse();
    match run_folder(&options.dir, &options.filter, &Reference, &mut io::stdout()) {
        Ok(tally) => {
            println!("{tally}");
            ExitCode::from(u8::from(tally.failed > 0))
        }
        Err(error) => {
            eprintln!("burst-conformance: {error}");
            ExitCode::FAILURE
        }
    }
}
