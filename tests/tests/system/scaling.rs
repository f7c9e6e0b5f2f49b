//! At ten times the usual size, the server's CPU time and memory grow about tenfold at most.

use burst_client::{Buffer, DataType, Request, Tensor};
use burst_model::op::Unary;
use burst_model::{GraphBuilder, Op};
use burst_tests::graphs::{self, float};
use burst_tests::server::TestServer;

use crate::support::*;

/// Noise may triple a cost; anything quadratic would be a hundredfold.
const MOST_GROWTH: f64 = 35.0;

/// `load` returns whatever must stay alive for its memory to count.
fn assert_proportional<T>(usual: usize, load: impl Fn(&TestServer, usize) -> T) {
    let cost = |size| {
        let server = server();
        let device = server.device();
        let used = || [device.report().unwrap().cpu_ns, server.process.memory("VmHWM")];
        let before = used();
        let _kept = load(&server, size);
        let after = used();
        // The floors keep costs too small to measure from looking like growth.
        [(0, 2e6), (1, 1e6)]
            .map(|(kind, floor)| (after[kind].saturating_sub(before[kind]) as f64).max(floor))
    };
    let ([small_time, small_memory], [time, memory]) = (cost(usual), cost(10 * usual));
    let growth = [time / small_time, memory / small_memory];
    println!("from {usual} to ten times that: time x{:.1}, memory x{:.1}", growth[0], growth[1]);
    assert!(growth.iter().all(|&factor| factor < MOST_GROWTH));
}

#[test]
fn with_clients() {
    assert_proportional(32, |server, clients| {
        Vec::from_iter((0..clients).map(|_| server.burst("add_one")).inspect(assert_adds_one))
    });
}

#[test]
fn with_slots() {
    assert_proportional(200, |server, slots| {
        let burst = server.burst("add_one");
        let buffers = Vec::from_iter((0..slots).map(|_| Buffer::new(DataType::U32, &[4]).unwrap()));
        for buffer in buffers.iter().chain(&buffers) {
            burst.execute(Request::new().input(buffer)).unwrap();
        }
        assert_eq!(server.report().slots, slots as u64 + 1);
    });
}

#[test]
fn with_operands() {
    assert_proportional(500, |server, operands| {
        let mut graph = GraphBuilder::new();
        for index in 0..operands {
            let x = graph.input(float(&format!("x{index}"))).unwrap();
            let y = graph.op(Op::Unary(Unary::Neg), &[x]).unwrap();
            graph.output(y);
        }
        let floats =
            |sign: f32| Vec::from_iter((1..=operands).map(|index| list(&[sign * index as f32])));
        let outputs = server.prepare(&graph.finish().unwrap()).burst().unwrap().run(&floats(1.0));
        assert!(outputs.unwrap().into_tensors() == floats(-1.0));
    });
}

#[test]
fn with_nodes() {
    assert_proportional(1000, |server, nodes| {
        let graph = graphs::build(|g| {
            let x = g.input(float("x"))?;
            // Every value lives until the end, which is the hard case for laying out an arena.
            let terms = (0..nodes).scan(x, |last, _| {
                *last = graphs::add(g, *last, 1.0).unwrap();
                Some(*last)
            });
            let terms = Vec::from_iter(terms);
            g.op(Op::Concat { axis: 0 }, &terms)
        });
        let outputs = server.prepare(&graph).burst().unwrap().run(&[list(&[0f32])]).unwrap();
        let expected: Tensor = list(&Vec::from_iter((1..=nodes).map(|count| count as f32)));
        assert!(outputs.into_tensors() == [expected]);
    });
}
