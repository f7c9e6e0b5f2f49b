//! Slots, holds, and what the server keeps mapped.

use std::thread;

use burst_client::{Buffer, Burst, DataType, Memory, Request};
use burst_protocol::Status;
use burst_protocol::request::{Pool, Slot};
use burst_tests::eventually;
use burst_tests::gate::{Gate, Order};
use burst_tests::mock::{self, Peer, slot};

use crate::support::*;

fn add_in_place(burst: &Burst, memory: &Memory) {
    let (x, y) = (memory.region(0..16), memory.region(16..32));
    burst.execute(Request::new().input(&x).output(&y)).unwrap();
}

#[test]
fn caching_a_memory_twice_shares_one_slot() {
    let server = server();
    let (burst, memory) = (server.burst("add_one"), Memory::new(32).unwrap());
    let holds =
        [&memory, &memory.clone(), &Memory::new(32).unwrap()].map(|m| burst.hold(m).unwrap());
    assert_eq!(holds[0].slot(), holds[1].slot());
    assert_eq!(holds.map(|hold| hold.slot().index), [0, 0, 1]);
    assert_eq!(server.report().slots, 0, "caching sends nothing");
}

#[test]
fn a_held_memory_is_mapped_once_and_the_last_hold_unmaps_it() {
    let server = server();
    let (burst, memory) = (server.burst("add_one"), Memory::new(32).unwrap());
    let (first, second) = (burst.hold(&memory).unwrap(), burst.hold(&memory).unwrap());
    let old = first.slot();
    (0..1000).for_each(|_| add_in_place(&burst, &memory));
    drop(first);
    add_in_place(&burst, &memory);
    assert_eq!(server.report().counters.memories_mapped, 1);
    assert!(server.process.maps(&memory));

    drop(second);
    eventually(false, || server.process.maps(&memory));
    eventually(0, || server.report().slots);
    let reused = burst.hold(&Memory::new(32).unwrap()).unwrap().slot();
    assert!(reused.index == old.index && reused != old);
}

#[test]
fn without_a_hold_the_slot_ends_with_the_call() {
    let server = server();
    let (burst, memory) = (server.burst("add_one"), Memory::new(32).unwrap());
    for _ in 0..3 {
        add_in_place(&burst, &memory);
        // The thread that answered the pull may hold the slot for a moment longer.
        eventually(false, || server.process.maps(&memory));
    }
    assert_eq!(server.report().counters.memories_mapped, 3);
}

#[test]
fn a_hold_may_outlive_its_burst_and_its_server() {
    let mut server = server();
    let (burst, memory) = (server.burst("add_one"), Memory::new(32).unwrap());
    let hold = burst.hold(&memory).unwrap();
    add_in_place(&burst, &memory);
    drop(burst);
    eventually(false, || server.process.maps(&memory));
    server.process.kill();
    drop(hold);
    assert_eq!(words_in(&memory), [0, 0, 0, 0, 1, 1, 1, 1]);
}

#[test]
fn typed_buffers_hold_themselves_in_every_burst() {
    let server = server();
    let bursts = [server.burst("add_one"), server.burst("add_one")];
    let [mut x, mut y] = [(); 2].map(|()| Buffer::new(DataType::U32, &[4]).unwrap());
    for word in 0..100u32 {
        x.values_mut().unwrap().fill(word);
        bursts[word as usize % 2].execute(Request::new().input(&x).output(&mut y)).unwrap();
        assert_eq!(y.values::<u32>().unwrap(), [word + 1; 4]);
    }
    assert_eq!(server.report().counters.memories_mapped, 4);
    drop((x, y));
    eventually(0, || server.report().slots);
}

#[test]
fn ordinary_memory_goes_through_one_staging_memory() {
    let server = server();
    let burst = server.burst("add_one");
    for word in 0..100u32 {
        let mut y = [0u32; 4];
        burst.execute(Request::new().input(&[word; 4][..]).output(&mut y[..])).unwrap();
        assert_eq!(y, [word + 1; 4]);
    }
    assert_eq!(server.report().counters.memories_mapped, 1);
}

#[test]
fn missing_slots_are_pulled_together_and_may_be_sparse() {
    let server = server();
    let mut peer = Peer::connect(&server.socket);
    let mut rings = peer.burst("add_one");
    let slots = [slot(u32::MAX), slot(7), slot(7)];
    slots.iter().for_each(|&slot| peer.offer(slot, Memory::new(128).unwrap(), 128));
    let mut request = mock::add_one_request(slots[0]);
    request.pools = slots.map(Pool::Slot).into();
    for _ in 0..2 {
        assert_eq!(
            peer.call(&mut rings, &mock::execute(&request)).unwrap().status,
            Status::Success
        );
    }
    assert_eq!(Vec::from_iter(peer.pulls.iter().map(Vec::len)), [2]);
}

#[test]
fn a_reused_index_never_means_the_old_memory_even_before_its_free_arrives() {
    let server = server();
    let mut peer = Peer::connect(&server.socket);
    let mut rings = peer.burst("add_one");
    for generation in 1..=2 {
        let (slot, memory) = (Slot { index: 0, generation }, memory_of(&[generation as u32; 20]));
        peer.offer(slot, &memory, 80);
        peer.call(&mut rings, &mock::execute(&mock::add_one_request(slot))).unwrap();
        assert_eq!(words_in(&memory)[16], generation as u32 + 1);
    }
}

#[test]
fn memory_freed_during_a_call_stays_mapped_until_it_ends() {
    let server = server();
    let (burst, gate) = (server.burst("gated"), Gate::new(Order::Wedge));
    let (x, y) = (memory_of(&[4u32; 4]), Memory::new(16).unwrap());
    let call = burst.submit(gate.partial_request().input(&x).output(&y)).unwrap();
    gate.await_entries(1);
    drop(call);
    drop(x);
    gate.set(Order::Pass);
    eventually(vec![5; 4], || words_in(&y));
    eventually(0, || server.report().slots);
}

#[test]
fn slot_cycles_that_race_frees_keep_usage_flat_and_contents_fresh() {
    let server = server();
    let burst = server.burst("add_one");
    let cycle = |cycles: u64| {
        let (sender, receiver) = std::sync::mpsc::sync_channel(4);
        thread::scope(|scope| {
            // The last hold of each memory goes here, while the next one is being pulled.
            scope.spawn(|| receiver.into_iter().for_each(drop));
            for word in 0..cycles as u32 {
                let memory = memory_of(&[word; 8]);
                let hold = burst.hold(&memory).unwrap();
                assert!(hold.slot().index < 8, "slots are not reused");
                add_in_place(&burst, &memory);
                assert_eq!(words_in(&memory)[4..], [word + 1; 4]);
                sender.send(hold).unwrap();
            }
            drop(sender);
        });
        eventually(0, || server.report().slots);
        server.process.memory("RssAnon")
    };
    let before = cycle(200);
    assert!(cycle(count("BURST_TEST_SLOT_CYCLES", 3000)) < before + (1 << 20));
}

#[test]
fn threads_that_hold_and_release_one_memory_always_agree_on_its_slot() {
    let server = server();
    let (burst, memory) = (server.burst("add_one"), Memory::new(32).unwrap());
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for _ in 0..2000 {
                    let hold = burst.hold(&memory).unwrap();
                    assert_eq!(burst.hold(&memory).unwrap().slot(), hold.slot());
                }
            });
        }
        (0..200).for_each(|_| add_in_place(&burst, &memory));
    });
    eventually(0, || server.report().slots);
}
