use std::sync::mpsc;
use std::sync::{Arc, Barrier};

use burst_client::Burst;
use burst_server::{Function, TensorSpec};

use crate::Running;

fn constant(value: u8, len: usize, before: impl Fn() + Send + Sync + 'static) -> Function {
    Function::new([], [TensorSpec::of::<u8>("value", [len])], move |call| {
        before();
        call.write::<u8>(0)?.copy_from(&vec![value; len][..]);
        Ok(())
    })
}

fn value(burst: &Burst) -> Vec<u8> {
    burst.run(&[]).unwrap().values(0).unwrap().to_vec()
}

#[test]
fn a_call_in_progress_finishes_on_the_old_model_and_the_next_uses_the_new() {
    let (running, gate, (entered, inside)) =
        (Running::new(), Arc::new(Barrier::new(2)), mpsc::channel());
    let held = Arc::clone(&gate);
    running.server.add_model(
        "m",
        constant(1, 1, move || {
            entered.send(()).unwrap();
            held.wait();
        }),
    );
    let device = running.connect();
    let mut execution = device.open("m").unwrap().burst().unwrap().execution().unwrap();
    let generation = device.report().unwrap().models[0].generation;

    execution.submit().unwrap();
    inside.recv().unwrap();
    assert!(!execution.wait_until(std::time::Instant::now()).unwrap());
    running.server.add_model("m", constant(2, 1, || ()));
    gate.wait();
    execution.wait().unwrap();
    assert_eq!(execution.output::<u8>(0).unwrap(), [1]);
    execution.run().unwrap();
    assert_eq!(execution.output::<u8>(0).unwrap(), [2]);
    assert_ne!(device.report().unwrap().models[0].generation, generation);
}

#[test]
fn open_bursts_keep_a_model_that_is_removed_or_changes_its_signature() {
    let running = Running::new();
    let open = || running.connect().open("m").and_then(|model| model.burst());
    running.server.add_model("m", constant(1, 1, || ()));
    let first = open().unwrap();
    running.server.add_model("m", constant(2, 2, || ()));
    let second = open().unwrap();
    running.connect().remove_model("m").unwrap();
    assert_eq!((value(&first), value(&second)), (vec![1], vec![2, 2]));
    assert!(open().unwrap_err().to_string().contains("no model named \"m\""));
}

#[test]
fn a_name_cannot_be_made_to_stand_for_itself() {
    let running = Running::new();
    running.server.add_model("m", constant(1, 1, || ()));
    let device = running.connect();
    let model = device.open("m").unwrap();
    assert!(device.add_model("m", &model).is_err());
    assert_eq!(value(&model.burst().unwrap()), [1]);
}
