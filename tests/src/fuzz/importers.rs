//! Any bytes, as a model file or as an operand list, are refused or give a valid graph.

use burst_importers::{import, nnapi, support};
use burst_protocol::control;

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    let mut external = |_: &str| Ok(vec![1; 64]);
    let mut outcomes = vec![(import(bytes, &mut external), support(bytes, &mut external))];
    if let Ok(model) = control::decode(bytes) {
        outcomes.push((nnapi::import(&model), nnapi::support(&model)));
    }
    for (graph, answers) in outcomes {
        if let Ok(graph) = graph {
            graph.validate().unwrap();
            assert!(answers.unwrap().iter().all(|answer| answer.refusal.is_none()));
        }
    }
}
