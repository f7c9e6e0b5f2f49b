//! Streams plain structs to another process through the queue, with no tensors and no server.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use burst_fmq::{Consumer, Deadline, Descriptor, Error, Producer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Reading {
    sensor: u32,
    value: f32,
}

fn main() -> burst_examples::Result {
    match burst_examples::socket_from_parent()? {
        None => produce(),
        Some(socket) => consume(socket),
    }
}

fn produce() -> burst_examples::Result {
    let (socket, theirs) = UnixStream::pair()?;
    let mut consumer = burst_examples::second_process()?.stdin(OwnedFd::from(theirs)).spawn()?;
    let (mut producer, descriptor) = Producer::<Reading>::create(256)?;
    descriptor.send(&socket)?;

    for step in 0..1000 {
        // A batch arrives whole or not at all.
        let batch = [0, 1].map(|sensor| Reading { sensor, value: (step * (sensor + 1)) as f32 });
        producer.write_blocking(&batch, Deadline::after(Duration::from_secs(10)))?;
    }
    // This closes the queue; the consumer still gets all that was written.
    drop(producer);
    consumer.wait()?;
    Ok(())
}

fn consume(mut socket: UnixStream) -> burst_examples::Result {
    let mut consumer = Consumer::<Reading>::attach(Descriptor::receive(&socket)?)?;
    // A queue cannot see its peer being killed, but the socket can.
    let interrupter = consumer.interrupter();
    thread::spawn(move || {
        let _ = socket.read(&mut [0]);
        interrupter.close();
    });

    let (mut batch, mut totals) = ([Reading::default(); 2], [0.0; 2]);
    loop {
        match consumer.read_blocking(&mut batch, Deadline::NEVER) {
            Err(Error::Closed) => break,
            outcome => outcome?,
        }
        for Reading { sensor, value } in batch {
            *totals.get_mut(sensor as usize).ok_or("there is no such sensor")? += value;
        }
    }
    println!("totals: {totals:?}");
    Ok(())
}
