//! Valid models for the fuzzers to start from, since random bytes are never one.

use std::collections::HashSet;
use std::error::Error;
use std::fs;
use std::path::Path;

use burst_importers::testing::{OnnxGraph, TfliteModel};
use burst_model::{Graph, Shape};
use burst_protocol::control::encode;
use burst_tests::graphs::{self, float};

/// Larger inputs only slow a fuzzer down.
const MAX_BYTES: usize = 32 << 10;

/// Writes built-in models and those in `files` to the targets' folders in `corpus`.
pub fn write(corpus: &Path, files: &[&str]) -> Result<(), Box<dyn Error>> {
    let mut tflite = TfliteModel::new();
    let (x, y) = (tflite.input(float("x")), tflite.output(float("y")));
    tflite.operator("ADD", &[x, x], &[y]);
    let onnx = OnnxGraph::new().input(float("x")).node("Add", &["x", "x"], &["y"]).output("y");
    let mut models = vec![tflite.to_bytes(), onnx.to_bytes()];
    let mut graphs: Vec<Graph> = vec![
        graphs::offset(Shape::from_iter([None, Some(2)]), 1.0),
        graphs::dense(5),
        graphs::running_sum(),
        graphs::count_up(),
        graphs::branch(),
        graphs::lookup(3),
    ];
    for file in files {
        if file.ends_with(".jsonl.gz") {
            for case in burst_conformance::nnapi::read(Path::new(file))? {
                let model = case?.model();
                graphs.extend(burst_importers::nnapi::import(&model));
                models.push(encode(&model));
            }
        } else {
            let bytes = fs::read(file)?;
            graphs.extend(burst_importers::import(&bytes, &mut |_| Ok(Vec::new())));
            models.push(bytes);
        }
    }
    for (target, seeds) in
        [("importers", models), ("executor", graphs.iter().map(encode).collect())]
    {
        fs::create_dir_all(corpus.join(target))?;
        let distinct: HashSet<_> =
            seeds.into_iter().filter(|seed| seed.len() <= MAX_BYTES).collect();
        for (index, seed) in distinct.iter().enumerate() {
            fs::write(corpus.join(target).join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}
