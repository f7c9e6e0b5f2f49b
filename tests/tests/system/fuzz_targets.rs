//! Every fuzz target, briefly and without instrumentation.

use std::fs;
use std::path::Path;

use burst_tests::fuzz;

use crate::support::*;

/// Checks whatever is saved for a target, then damaged seeds, or random bytes if it has none.
fn replay(target: &str, check: fn(&[u8]), runs: u64) {
    let saved = std::env::var_os("BURST_TEST_FUZZ_DIR").map(|root| {
        ["corpus", "artifacts"].map(|kind| fs::read_dir(Path::new(&root).join(kind).join(target)))
    });
    for file in saved.into_iter().flatten().flatten().flatten() {
        let path = file.unwrap().path();
        println!("{path:?}");
        check(&fs::read(path).unwrap());
    }

    let mut random = fastrand::Rng::with_seed(6);
    let seeds = fuzz::seeds().into_iter().find(|(name, _)| *name == target);
    let seeds = seeds.map_or_else(Vec::new, |(_, seeds)| seeds);
    for _ in 0..runs * count("BURST_TEST_FUZZ_FACTOR", 1) {
        let mut bytes =
            random.choice(&seeds).cloned().unwrap_or_else(|| random_bytes(&mut random, 600));
        for _ in 0..random.u8(0..4) {
            let position = random.usize(..bytes.len());
            bytes[position] = random.u8(..) >> random.u8(0..8);
        }
        check(&bytes);
    }
}

macro_rules! replays {
    ($($target:ident: $runs:expr,)*) => {$(
        #[test]
        fn $target() {
            replay(stringify!($target), fuzz::$target::check, $runs);
        }
    )*};
}

replays! {
    request_decoder: 5000,
    result_decoder: 5000,
    round_trip: 2000,
    control_messages: 200,
    hostile_ring: 500,
    client_actions: 20,
    importers: 3000,
    executor: 3000,
}
