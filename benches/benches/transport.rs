//! The parts of a call, and each path that a call can take. Calls always cross processes.
#![allow(missing_docs)]

use std::hint::black_box;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use burst_benches::peers::burst::{self, check, fill};
use burst_benches::process::{self, Actor};
use burst_benches::{Caller, EchoServer, Peer};
use burst_client::{Buffer, BurstOptions, DataType, Fences, Memory, Outputs, Request, Tensor};
use burst_fmq::{Consumer, Deadline, Descriptor, Producer};
use burst_protocol::request::{self, Command, Operand, Pool, Slot};
use burst_protocol::result::{OutputShape, Reply};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion};

const CLIENT_CPU: &[usize] = &[0];
const SERVER_CPU: &[usize] = &[1];
const QUEUE_ROLE: &str = "BURST_BENCH_QUEUE";
const BATCH: usize = 64;

fn main() -> Result<()> {
    EchoServer::play_if_asked();
    process::play_if_asked(QUEUE_ROLE, reflect_queue);
    process::pin(CLIENT_CPU)?;
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(20)
        .nresamples(2000)
        .configure_from_args();
    queue(&mut criterion)?;
    codec(&mut criterion);
    cache(&mut criterion)?;
    for bytes in [256, 150_000] {
        paths(&mut criterion, bytes)?;
    }
    for bytes in [8, 256, 4096, 150_000, 4_000_000] {
        let mut group = criterion.benchmark_group(format!("echo/{bytes}"));
        for peer in [Peer::Burst, Peer::Bare, Peer::IceoryxSpinning, Peer::UnixSocket] {
            if peer.is_built() {
                time_peer(&mut group, peer, bytes)?;
            }
        }
    }
    criterion.final_summary();
    Ok(())
}

fn time(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    mut call: impl FnMut(u32) -> Result<()>,
) {
    let mut calls = 0u32;
    group.bench_function(name, |bencher| {
        bencher.iter(|| {
            calls = calls.wrapping_add(1);
            call(calls).expect("a benchmarked call failed");
        });
    });
}

fn time_peer(group: &mut BenchmarkGroup<'_, WallTime>, peer: Peer, bytes: usize) -> Result<()> {
    let server = EchoServer::start(peer, bytes, SERVER_CPU)?;
    let mut caller = server.address.connect()?;
    time(group, &format!("{peer:?}"), |value| caller.call(value));
    Ok(())
}

/// Sends back every batch.
fn reflect_queue(path: PathBuf) -> Result<()> {
    process::pin(SERVER_CPU)?;
    let socket = UnixStream::connect(path)?;
    let mut incoming = Consumer::<u64>::attach(Descriptor::receive(&socket)?)?;
    let mut outgoing = Producer::<u64>::attach(Descriptor::receive(&socket)?)?;
    let mut batch = Vec::new();
    while incoming.wait(1, Deadline::NEVER, || ()).is_ok() {
        batch.clear();
        incoming.read_through(&mut batch, |_| false)?;
        outgoing.write(&batch)?;
    }
    Ok(())
}

fn queue(criterion: &mut Criterion) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path)?;
    let _reflector = Actor::start(QUEUE_ROLE, &path)?;
    let (socket, _) = listener.accept()?;
    let ((mut outgoing, there), (mut incoming, back)) =
        (Producer::create(1024)?, Consumer::create(1024)?);
    there.send(&socket)?;
    back.send(&socket)?;

    let mut group = criterion.benchmark_group("queue");
    for len in [1, BATCH] {
        let mut batch = vec![0u64; len];
        time(&mut group, &format!("round trip of {len}"), |_| {
            outgoing.write(&batch)?;
            Ok(incoming.read_blocking(&mut batch, Deadline::NEVER)?)
        });
    }
    Ok(())
}

fn codec(criterion: &mut Criterion) {
    let dims = Some([1, 224, 224, 3].map(Some).into_iter().collect::<burst_protocol::Dims>());
    let operand =
        |pool| vec![Operand { pool, len: 150_528, dims: dims.clone(), ..Operand::default() }];
    let pools = [0, 1].map(|index| Pool::Slot(Slot { index, generation: 1 })).into();
    let sent =
        request::Request { inputs: operand(0), outputs: operand(1), pools, ..Default::default() };
    let reply =
        Reply { shapes: vec![OutputShape { dims, ..OutputShape::default() }], ..Reply::default() };
    let (mut packet, mut received, mut answer) =
        (Vec::new(), request::Request::default(), Reply::default());

    let mut group = criterion.benchmark_group("codec");
    time(&mut group, "request", |sequence| {
        request::encode(sequence, Command::Execute { deadline: 0 }, black_box(&sent), &mut packet)?;
        Ok(request::decode(black_box(&packet), &mut received).map(drop)?)
    });
    time(&mut group, "result", |sequence| {
        black_box(&reply).encode(sequence, &mut packet);
        Ok(answer.decode(black_box(&packet)).map(drop)?)
    });
}

fn cache(criterion: &mut Criterion) -> Result<()> {
    let server = EchoServer::start(Peer::Burst, 256, SERVER_CPU)?;
    let (burst, memory) = (burst::open(&server.address)?.burst()?, Memory::new(512)?);
    let (input, output) = (memory.region(0..256), memory.region(256..512));
    let call = |_| Ok(burst.execute(Request::new().input(&input).output(&output)).map(drop)?);

    let mut group = criterion.benchmark_group("cache");
    time(&mut group, "miss: pull, map, call, free", call);
    let _hold = burst.hold(&memory)?;
    time(&mut group, "hit: call", call);
    time(&mut group, "hit: hold alone", |_| Ok(burst.hold(&memory).map(drop)?));
    Ok(())
}

fn paths(criterion: &mut Criterion, bytes: usize) -> Result<()> {
    let mut group = criterion.benchmark_group(format!("paths/{bytes}"));
    time_peer(&mut group, Peer::UnixSocket, bytes)?;
    let server = EchoServer::start(Peer::Burst, bytes, SERVER_CPU)?;
    let model = burst::open(&server.address)?;
    let burst = model.burst()?;
    let mut execution = burst.execution()?;
    time(&mut group, "reusable", |value| execution.call(value));

    let dims = [bytes / 4];
    let mut tensor = [Tensor::zeros(DataType::U32, &dims)?];
    time(&mut group, "one-shot, ordinary memory", |value| {
        fill(tensor[0].values_mut()?, value);
        check(burst.run(&tensor)?.values(0)?, value)
    });

    let no_room =
        model.burst_with(&BurstOptions { request_capacity: 1, ..BurstOptions::default() })?;
    type Path<'a> = &'a dyn Fn(Request<'_>) -> burst_client::Result<Outputs>;
    let paths: [(&str, Path<'_>, bool); 6] = [
        ("one-shot", &|request| burst.execute(request), false),
        ("one-shot, alternating buffers", &|request| burst.execute(request), true),
        ("one-shot, packet over the socket", &|request| no_room.execute(request), true),
        ("synchronous", &|request| model.execute(request), false),
        ("asynchronous", &|request| model.submit(request)?.wait(), false),
        (
            "fenced",
            &|request| Ok(model.submit_fenced(request, Fences::default())?.wait()?.outputs),
            false,
        ),
    ];
    let buffer = || Buffer::new(DataType::U32, &dims);
    let (mut inputs, mut output) = ([buffer()?, buffer()?], buffer()?);
    // A request that is the same as the one before it travels as one datum, so time both kinds.
    for (name, path, alternate) in paths {
        time(&mut group, name, |value| {
            let input = &mut inputs[if alternate { value as usize % 2 } else { 0 }];
            fill(input.values_mut()?, value);
            path(Request::new().input(&*input).output(&mut output))?;
            check(output.values()?, value)
        });
    }
    Ok(())
}
