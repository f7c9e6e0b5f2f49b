//! Preparing with a token, and later from the token alone.

use std::fs;
use std::path::PathBuf;

use burst_client::{PrepareOptions, Result, Status};
use burst_tests::graphs;
use burst_tests::server::TestServer;

use crate::support::*;

/// Saves the model that adds `amount`.
fn save(server: &TestServer, token: u8, amount: f64) {
    let options = PrepareOptions { token: Some([token; 32]), ..PrepareOptions::default() };
    server.device().prepare(&graphs::source(&graphs::offset([1], amount)), &options).unwrap();
}

/// What the model under this token adds.
fn load(server: &TestServer, token: u8) -> Result<f32> {
    let model = server.device().prepare_from_cache([token; 32], &PrepareOptions::default())?;
    Ok(model.burst()?.run(&[list(&[0f32])])?.values(0)?[0])
}

#[track_caller]
fn assert_miss(server: &TestServer, token: u8) {
    assert_fails(load(server, token), Status::GeneralFailure, "no entry");
}

fn entries(server: &TestServer) -> Vec<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let files = fs::read_dir(server.directory.path().join(format!("cache/{user}"))).unwrap();
    files.map(|file| file.unwrap().path()).collect()
}

#[test]
fn an_entry_outlasts_the_server_and_can_be_replaced() {
    let mut server = server();
    assert_miss(&server, 1);
    save(&server, 1, 10.0);
    save(&server, 2, 20.0);
    server.restart();
    assert_eq!([1, 2].map(|token| load(&server, token).unwrap()), [10.0, 20.0]);
    assert_miss(&server, 3);
    save(&server, 1, 30.0);
    assert_eq!(load(&server, 1).unwrap(), 30.0);
}

#[test]
fn a_damaged_or_swapped_entry_is_a_miss() {
    let server = server();
    save(&server, 1, 10.0);
    let path = entries(&server).remove(0);
    let good = fs::read(&path).unwrap();
    save(&server, 2, 20.0);
    let other =
        fs::read(entries(&server).into_iter().find(|other| *other != path).unwrap()).unwrap();
    let flipped = |at: usize| [&good[..at], &[!good[at]], &good[at + 1..]].concat();
    let (shorter, longer) = (good[..good.len() - 1].to_vec(), [&good[..], &[0]].concat());
    for bytes in [flipped(0), flipped(40), flipped(good.len() - 1), shorter, longer, vec![], other]
    {
        fs::write(&path, bytes).unwrap();
        assert_miss(&server, 1);
    }
    fs::write(&path, good).unwrap();
    assert_eq!(load(&server, 1).unwrap(), 10.0);
}

#[test]
fn trouble_while_saving_does_not_fail_the_preparation() {
    let (blocked, tiny) = (server(), server_with(&["cache_bytes=10"]));
    fs::write(blocked.directory.path().join("cache"), "not a directory").unwrap();
    for server in [blocked, tiny] {
        save(&server, 1, 10.0);
        assert_miss(&server, 1);
    }
}

#[test]
fn the_cache_stays_within_its_limit() {
    let server = server_with(&["cache_bytes=500"]);
    (0..12).for_each(|token| save(&server, token, token.into()));
    let sizes =
        Vec::from_iter(entries(&server).iter().map(|path| fs::metadata(path).unwrap().len()));
    assert!(sizes.len() > 1 && sizes.iter().sum::<u64>() <= 500, "{sizes:?}");
    assert_eq!(load(&server, 11).unwrap(), 11.0);
}
