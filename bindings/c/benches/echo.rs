//! The 256-byte echo from C, through the shared library, beside the same call from Rust.
//!
//! The sides take turns against one server. Each round opens a new burst, since where its queues
//! land in the cache matters more than the language.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burst_benches::peers::{Address, burst};
use burst_benches::{Caller, EchoServer, Peer, process};

const ROLE: &str = "BURST_BENCH_RUST_CLIENT";
const ROUNDS: usize = 301;
const CALLS: u32 = 10_000;
const TARGET: f64 = 1.05;

fn main() -> Result<()> {
    EchoServer::play_if_asked();
    process::play_if_asked(ROLE, |address| process::tell(&time_calls(&address)?));
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("echo-from-c");
    compile(&program)?;
    let server = EchoServer::start(Peer::Burst, 256, &[1])?;
    process::pin(&[0])?;

    let rust = || process::Actor::start(ROLE, &server.address)?.hear::<f64>();
    let c = || -> Result<f64> {
        let output =
            Command::new(&program).arg(&server.address.path).arg(CALLS.to_string()).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(str::from_utf8(&output.stdout)?.trim().parse()?)
    };
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let c_first = (round % 2 == 0).then(c).transpose()?;
        rounds.push((rust()?, c_first.map_or_else(c, Ok)?));
    }
    let median = |of: fn(&(f64, f64)) -> f64| {
        let mut values = Vec::from_iter(rounds.iter().map(of));
        *values.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
    };
    let (rust, c, ratio) = (median(|r| r.0), median(|r| r.1), median(|r| r.1 / r.0));
    println!("Rust {rust:.0} ns, C {c:.0} ns, median ratio {ratio:.3} (target {TARGET})");
    Ok(())
}

/// Mean nanoseconds a call, after as many again to warm up. `echo.c` does the same.
fn time_calls(address: &Address) -> Result<f64> {
    let mut execution = burst::open(address)?.burst()?.execution()?;
    (0..CALLS).try_for_each(|value| Caller::call(&mut execution, value))?;
    let start = Instant::now();
    (0..CALLS).try_for_each(|value| Caller::call(&mut execution, value))?;
    Ok(start.elapsed().as_nanos() as f64 / f64::from(CALLS))
}

fn compile(program: &Path) -> Result<()> {
    // Cargo leaves the library beside this benchmark, but not under its run-time name.
    let library = std::env::current_exe()?.with_file_name("libburst_c.so");
    let abi = concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));
    let installed = program.with_file_name(format!("libburst.so.{abi}"));
    std::fs::copy(&library, &installed).with_context(|| format!("cannot copy {library:?}"))?;
    let status = Command::new("cc")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-O3", "-Iinclude", "-Wl,-rpath,$ORIGIN", "benches/echo.c"])
        .arg(installed)
        .arg("-o")
        .arg(program)
        .status()?;
    ensure!(status.success(), "cannot compile echo.c");
    Ok(())
}
