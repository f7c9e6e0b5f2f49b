//! Latency and CPU cost at the rates that people call, with Burst and its peers taking turns.

mod cases;
mod load;
mod report;

use std::path::PathBuf;

use anyhow::Result;
use cases::Placement;
use clap::Parser;

/// Times the echo exchange over Burst and its peers, in alternating turns.
#[derive(Parser)]
struct Options {
    /// Run only these cases; a name that ends in `-` stands for all that begin with it.
    cases: Vec<String>,
    /// Multiplies the length of every turn.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// The two CPUs to use.
    #[arg(long, value_delimiter = ',', num_args = 2, default_values_t = [0, 1])]
    cpus: Vec<usize>,
    /// A cgroup with a CPU quota, for the case `quota`.
    #[arg(long)]
    cgroup: Option<PathBuf>,
    /// Print a line of JSON for each row.
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    cases::play_if_asked();
    let options = Options::parse();
    let names = |name: &str, wanted: &String| {
        name == wanted || (wanted.ends_with('-') && name.starts_with(wanted))
    };
    let mut cases = cases::all();
    cases.retain(|case| {
        options.cases.is_empty() || options.cases.iter().any(|wanted| names(&case.name, wanted))
    });
    cases.retain(|case| case.placement != Placement::Throttled || options.cgroup.is_some());
    anyhow::ensure!(
        !cases.is_empty(),
        "no case is named {:?}, or it needs --cgroup",
        options.cases
    );

    if !options.json {
        println!("{}", report::HEADING);
    }
    for case in cases {
        let mut turns = Vec::from_iter(case.peers.iter().map(|&peer| (peer, Vec::new())));
        for _ in 0..case.rounds {
            for (peer, turns) in &mut turns {
                let cpus = [options.cpus[0], options.cpus[1]];
                turns.push(case.take_turn(
                    *peer,
                    cpus,
                    options.cgroup.as_deref(),
                    case.turn_seconds * options.scale,
                )?);
            }
        }
        for row in report::summarise(&case.name, turns) {
            println!(
                "{}",
                if options.json { serde_json::to_string(&row)? } else { row.to_string() }
            );
        }
    }
    Ok(())
}
