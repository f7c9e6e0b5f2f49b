//! The `burst` program.

use std::env;
use std::process::ExitCode;

use burst_cli::Program;

fn main() -> ExitCode {
    let path = env::current_exe().unwrap_or_else(|_| "burst".into());
    Program::new(path, &[]).main(env::args_os().skip(1)).into()
}
