use std::collections::VecDeque;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use burst_fmq::wait::{Budget, Waiter};
use burst_fmq::{
    Access, Consumer, Deadline, Descriptor, Error, Mapping, Plain, Producer, SetupError, WaitPolicy,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Offsets from the documented layout.
const CONSUMED: usize = 0;
const FIRST_STAMP: usize = 384;

fn pair<T: Plain>(capacity: usize) -> (Producer<T>, Consumer<T>) {
    let (producer, descriptor) = Producer::create(capacity).unwrap();
    (producer, Consumer::attach(descriptor).unwrap())
}

/// A queue, and a third mapping of it through which to play a bad peer.
fn exposed_pair(capacity: usize) -> (Producer<u64>, Consumer<u64>, Mapping) {
    let (producer, descriptor) = Producer::create(capacity).unwrap();
    let raw =
        Mapping::sealed(&descriptor.memory, 0, FIRST_STAMP as u64 + 64, Access::ReadWrite).unwrap();
    (producer, Consumer::attach(descriptor).unwrap(), raw)
}

fn behaves_as_a_deque<const SIZE: usize>(capacity: usize, steps: &[(bool, usize)]) {
    let (mut producer, mut consumer) = pair::<[u8; SIZE]>(capacity);
    let (mut model, mut counter) = (VecDeque::<[u8; SIZE]>::new(), 0u8);
    for &(is_write, len) in steps {
        let mut batch = vec![[0; SIZE]; len];
        let too_large = (len > capacity).then_some(Error::TooLarge { len, capacity });
        if is_write {
            batch.fill_with(|| {
                counter = counter.wrapping_add(1);
                [counter; SIZE]
            });
            let refusal = too_large.or((model.len() + len > capacity).then_some(Error::Full));
            assert_eq!(producer.write(&batch).err(), refusal);
            model.extend(batch.iter().filter(|_| refusal.is_none()));
        } else {
            let refusal = too_large.or((len > model.len()).then_some(Error::Empty));
            assert_eq!(consumer.read(&mut batch).err(), refusal);
            assert!(refusal.is_some() || model.drain(..len).eq(batch));
        }
    }
    assert_eq!(consumer.available(), Ok(model.len()));
    assert_eq!(producer.room(), Ok(capacity - model.len()));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn batches_pass_whole_and_in_order(
        capacity in 1..70usize,
        steps in prop::collection::vec((any::<bool>(), 0..24usize), 0..200),
    ) {
        behaves_as_a_deque::<1>(capacity, &steps);
        behaves_as_a_deque::<24>(capacity, &steps);
        behaves_as_a_deque::<57>(capacity, &steps);
    }
}

#[test]
fn reserved_elements_appear_only_at_the_commit() {
    let (mut producer, mut consumer) = pair::<u32>(4);
    assert_eq!(producer.reserve(2).unwrap().extend([7, 8, 9]), 2);
    assert_eq!(consumer.available(), Ok(0));

    let mut writing = producer.reserve(3).unwrap();
    writing.extend([1, 2]);
    assert_eq!(consumer.available(), Ok(0));
    writing.commit();
    assert!(consumer.peek(2).unwrap().iter().eq([1, 2]));
    assert_eq!(producer.room(), Ok(2));
    consumer.peek(2).unwrap().commit();
    assert_eq!(producer.room(), Ok(4));
}

#[test]
fn old_payload_never_passes_for_a_stamp() {
    let (mut producer, mut consumer) = pair::<u64>(16);
    for position in 0..200 {
        // Each value is a position that the consumer will soon be waiting for.
        producer.write(&[position + 17]).unwrap();
        consumer.read(&mut [0]).unwrap();
        assert_eq!(consumer.read(&mut [0]), Err(Error::Empty));
    }
}

#[test]
fn impossible_positions_are_corruption_for_good() {
    let (mut producer, mut consumer, raw) = exposed_pair(4);
    raw.write(FIRST_STAMP, &5u64.to_ne_bytes()).unwrap();
    assert_eq!(consumer.read(&mut [0]), Err(Error::Corrupt { claimed: 5, ours: 0 }));
    raw.write(FIRST_STAMP, &1u64.to_ne_bytes()).unwrap();
    assert!(matches!(consumer.read(&mut [0]), Err(Error::Corrupt { .. })));

    producer.write(&[0; 4]).unwrap();
    raw.write(CONSUMED, &u64::MAX.to_ne_bytes()).unwrap();
    assert_eq!(producer.write(&[0]), Err(Error::Corrupt { claimed: u64::MAX, ours: 4 }));
}

#[test]
fn the_last_batch_is_read_before_the_close() {
    let (mut producer, mut consumer) = pair::<u8>(4);
    producer.write(&[1, 2]).unwrap();
    drop(producer);
    assert_eq!(consumer.read_blocking(&mut [0; 2], Deadline::NEVER), Ok(()));
    assert_eq!(consumer.read_blocking(&mut [0], Deadline::NEVER), Err(Error::Closed));

    let (mut producer, _) = pair::<u8>(4);
    assert_eq!(producer.write(&[1]), Err(Error::Closed));
}

#[test]
fn the_condition_is_tested_before_the_clock() {
    let (mut producer, mut consumer) = pair::<u8>(1);
    producer.write_blocking(&[1], Deadline(0)).unwrap();
    assert_eq!(producer.write_blocking(&[1], Deadline(0)), Err(Error::TimedOut));
    assert_eq!(consumer.read_blocking(&mut [0], Deadline(0)), Ok(()));
    assert_eq!(consumer.read_blocking(&mut [0], Deadline(0)), Err(Error::TimedOut));
}

#[test]
fn one_deadline_covers_a_wait_that_keeps_being_woken() {
    let (mut producer, mut consumer) = pair::<u8>(1 << 20);
    let trickle = thread::spawn(move || {
        while producer.write(&[0]).is_ok() {
            thread::sleep(Duration::from_millis(1));
        }
    });
    let (start, timeout) = (Instant::now(), Duration::from_millis(50));
    assert_eq!(consumer.wait(1 << 20, Deadline::after(timeout), || ()), Err(Error::TimedOut));
    assert!(start.elapsed() >= timeout);
    drop(consumer);
    trickle.join().unwrap();
}

#[test]
fn deadlines_saturate() {
    assert_eq!(Deadline::after(Duration::MAX), Deadline::NEVER);
    assert!(!Deadline(u64::MAX - 1).has_passed());
    let (mut producer, mut consumer) = pair::<u8>(1);
    let writer = thread::spawn(move || {
        thread::sleep(Duration::from_millis(5));
        producer.write(&[1])
    });
    assert_eq!(consumer.read_blocking(&mut [0], Deadline(u64::MAX - 1)), Ok(()));
    writer.join().unwrap().unwrap();
}

#[test]
fn every_policy_moves_every_element_and_only_some_poll_or_sleep() {
    for policy in ["adaptive", "window", "window:5", "sleep", "poll"] {
        let policy: WaitPolicy = policy.parse().unwrap();
        let (mut producer, mut consumer) = pair::<u32>(64);
        *consumer.waiter() = Waiter::new(policy, Budget::of_process());
        let writer = thread::spawn(move || {
            thread::sleep(Duration::from_millis(20));
            (0..2000)
                .try_for_each(|value| producer.write_blocking(&[value], Deadline::NEVER).map(drop))
        });
        for expected in 0..2000 {
            let mut value = [0];
            consumer.read_blocking(&mut value, Deadline::NEVER).unwrap();
            assert_eq!(value, [expected]);
        }
        writer.join().unwrap().unwrap();
        let counts = consumer.waiter().counters().read();
        assert!(policy != WaitPolicy::Sleep || counts.polls_paid + counts.polls_wasted == 0);
        assert!(policy != WaitPolicy::Poll || counts.sleeps == 0);
    }
    assert!("window:soon".parse::<WaitPolicy>().is_err());
}

#[test]
fn a_peer_that_rewrites_the_futex_word_cannot_keep_a_sleeper_from_stopping() {
    const CONSUMER_BELL: usize = 128;
    for _ in 0..50 {
        let (_producer, mut consumer, raw) = exposed_pair(4);
        let interrupter = consumer.interrupter();
        let sleeper = thread::spawn(move || {
            [(); 2]
                .map(|()| consumer.read_blocking(&mut [0], Deadline::after(Duration::from_secs(8))))
        });
        thread::scope(|scope| {
            scope.spawn(|| {
                while !sleeper.is_finished() {
                    raw.write(CONSUMER_BELL, &1u32.to_ne_bytes()).unwrap();
                    thread::yield_now();
                }
            });
            interrupter.interrupt();
            thread::sleep(Duration::from_micros(200));
            interrupter.close();
        });
        assert_eq!(sleeper.join().unwrap(), [Err(Error::Interrupted), Err(Error::Closed)]);
    }
}

#[test]
fn the_doorbell_rings_once_for_each_arming() {
    let (mut producer, mut consumer) = pair::<u8>(8);
    let (ours, mut doorbell) = UnixStream::pair().unwrap();
    producer.set_doorbell(ours.into());
    producer.write(&[1]).unwrap();
    consumer.read(&mut [0]).unwrap();
    assert!(consumer.arm());
    producer.write(&[2]).unwrap();
    producer.write(&[3]).unwrap();
    assert_eq!(doorbell.read(&mut [0; 8]).unwrap(), 1);
    assert!(!consumer.arm());
}

#[test]
fn bad_descriptors_are_refused_by_cause() {
    let descriptor = || Producer::<u32>::create(8).unwrap().1;
    let attach = |descriptor| Consumer::<u32>::attach(descriptor).unwrap_err();
    assert!(matches!(
        attach(Descriptor { element_size: 8, ..descriptor() }),
        SetupError::ElementSize { .. }
    ));
    assert!(matches!(
        attach(Descriptor { capacity: 0, ..descriptor() }),
        SetupError::Capacity { .. }
    ));
    assert!(matches!(
        attach(Descriptor { capacity: u64::MAX, ..descriptor() }),
        SetupError::Capacity { .. }
    ));
    assert!(matches!(
        attach(Descriptor { capacity: 1000, ..descriptor() }),
        SetupError::Short { .. }
    ));
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(4096).unwrap();
    assert!(matches!(
        attach(Descriptor { memory: unsealed.into(), ..descriptor() }),
        SetupError::Unsealed
    ));
    assert!(matches!(Producer::<u32>::attach(descriptor()), Err(SetupError::EndTaken)));

    let (here, there) = UnixStream::pair().unwrap();
    burst_fmq::socket::send(&here, &[0; 24], &[]).unwrap();
    assert!(matches!(Descriptor::receive(&there), Err(SetupError::NotADescriptor)));
}

#[test]
fn a_consumer_that_is_advised_to_sleep_does_not_poll() {
    let (mut producer, descriptor) = Producer::<u64>::create(4).unwrap();
    let mut consumer = Consumer::<u64>::attach(descriptor).unwrap();
    let mut polls_in_a_wait = |advised| {
        producer.advise_sleep(advised);
        *consumer.waiter() = Waiter::new(WaitPolicy::Adaptive, Budget::new(1.0).into());
        let waited = consumer.wait(1, Deadline::after(Duration::from_millis(20)), || ());
        assert_eq!(waited, Err(Error::TimedOut));
        consumer.waiter().counters().read().polls_wasted
    };
    assert_eq!([true, false].map(&mut polls_in_a_wait), [0, 1]);
}
