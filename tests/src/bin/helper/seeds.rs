//! Writes valid inputs for the fuzzers to start from.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::fs;
use std::path::Path;

use burst_protocol::control::encode;

/// Larger inputs only slow a fuzzer down.
const MAX_BYTES: usize = 32 << 10;

/// Writes the built-in seeds, and the models in `files`, to the targets' folders in `corpus`.
pub fn write(corpus: &Path, files: &[&str]) -> Result<(), Box<dyn Error>> {
    let mut seeds = HashMap::from(burst_tests::fuzz::seeds());
    let mut add = |model: Vec<u8>, graph: Option<burst_model::Graph>| {
        seeds.entry("importers").or_default().push(model);
        seeds.entry("executor").or_default().extend(graph.as_ref().map(encode));
    };
    for file in files {
        if file.ends_with(".jsonl.gz") {
            for case in burst_conformance::nnapi::read(Path::new(file))? {
                let model = case?.model();
                add(encode(&model), burst_importers::nnapi::import(&model).ok());
            }
        } else {
            let bytes = fs::read(file)?;
            let graph = burst_importers::import(&bytes, &mut |_| Ok(Vec::new()));
            add(bytes, graph.ok());
        }
    }
    for (target, seeds) in seeds {
        fs::create_dir_all(corpus.join(target))?;
        let distinct: HashSet<_> =
            seeds.into_iter().filter(|seed| seed.len() <= MAX_BYTES).collect();
        for (index, seed) in distinct.iter().enumerate() {
            fs::write(corpus.join(target).join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}
