//! Runs folders of test cases and compares the results.
//!
//! A folder holds NNAPI cases (`*.jsonl.gz`, see [`nnapi`]), model folders (see [`models`]), or both.

mod compare;
pub mod engine;
pub mod models;
pub mod nnapi;

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use crate::engine::Engine;

/// The manual's examples, compiled here because this crate links both the builder and the client.
#[cfg(doctest)]
#[doc = include_str!("../../docs/model-builder.md")]
struct ModelBuilderManual;

/// Why a case did not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The model was refused as unsupported. The case is skipped.
    Unsupported(String),
    /// The model or the call was answered with an error. Some cases expect that.
    Rejected(String),
    /// A wrong result, an unreadable case or a dead server.
    Wrong(String),
}

impl Problem {
    /// Says where in a case it happened.
    fn within(mut self, place: impl fmt::Display) -> Self {
        let (Self::Unsupported(cause) | Self::Rejected(cause) | Self::Wrong(cause)) = &mut self;
        *cause = format!("{place}: {cause}");
        self
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::Wrong(error.to_string())
    }
}

/// How many cases ended each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Tally {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

/// Runs the cases in a folder whose names contain `filter`, and writes a line for each that does
/// not pass. A model folder is one case, and so is an NNAPI case with the runs derived from it.
pub fn run_folder(
    folder: &Path,
    filter: &str,
    engine: &dyn Engine,
    log: &mut dyn io::Write,
) -> io::Result<Tally> {
    let mut tally = Tally::default();
    let mut run = |name: &str, case: &dyn Fn() -> Result<(), Problem>| {
        if !name.contains(filter) {
            return Ok(());
        }
        let (count, verdict, cause) = match case() {
            Ok(()) => {
                tally.passed += 1;
                return Ok(());
            }
            Err(Problem::Unsupported(cause)) => (&mut tally.skipped, "skipped", cause),
            Err(Problem::Rejected(cause) | Problem::Wrong(cause)) => {
                (&mut tally.failed, "FAILED", cause)
            }
        };
        *count += 1;
        writeln!(log, "{verdict} {}: {cause}", name.escape_debug())
    };
    let single = models::model_file(folder).map(|_| vec![folder.to_owned()]);
    for path in single.map_or_else(|| entries(folder), Ok)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".jsonl.gz") {
            for case in nnapi::read(&path).map_err(|error| about(&path, error))? {
                let case = case.map_err(|error| about(&path, error))?;
                run(&case.name, &|| case.check(engine))?;
            }
        } else if let Some(model) = models::model_file(&path) {
            run(&name, &|| models::check(&path, &model, engine))?;
        }
    }
    Ok(tally)
}

/// What a folder holds, in order of name.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder).map_err(|error| about(folder, error))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn about(path: &Path, error: impl fmt::Display) -> io::Error {
    io::Error::other(format!("{path:?}: {error}"))
}
