//! A queue behaves as a `VecDeque` until its memory is overwritten, and stays in bounds after that.

use std::collections::VecDeque;

use arbitrary::{Result, Unstructured};
use burst_fmq::{Access, Consumer, Deadline, Error, Mapping, Plain, Producer};

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    let mut source = Unstructured::new(bytes);
    // Many elements to a cache line, two, and less than one.
    let _ = match source.int_in_range(0..=2) {
        Ok(0) => play::<1>(&mut source),
        Ok(1) => play::<24>(&mut source),
        _ => play::<100>(&mut source),
    };
}

fn play<const SIZE: usize>(source: &mut Unstructured) -> Result<()>
where
    [u8; SIZE]: Plain,
{
    let capacity = source.int_in_range(1..=70)?;
    let (mut producer, descriptor) = Producer::<[u8; SIZE]>::create(capacity).unwrap();
    let file = std::fs::File::from(descriptor.memory.try_clone().unwrap());
    let raw = Mapping::sealed(&file, 0, file.metadata().unwrap().len(), Access::ReadWrite).unwrap();
    let mut consumer = Consumer::<[u8; SIZE]>::attach(descriptor).unwrap();
    // `None` once the queue can no longer be expected to agree.
    let mut expected = Some(VecDeque::new());
    let mut serial = 0u8;
    while !source.is_empty() {
        let len = source.int_in_range(0..=capacity + 1)?;
        let mut batch = vec![[0; SIZE]; len];
        let refusal =
            |short| if len > capacity { Error::TooLarge { len, capacity } } else { short };
        match source.int_in_range(0..=9)? {
            0..3 => {
                batch.fill_with(|| {
                    serial = serial.wrapping_add(1);
                    [serial; SIZE]
                });
                let outcome = producer.write(&batch).map(drop);
                match &mut expected {
                    Some(queue) if queue.len() + len <= capacity => {
                        assert_eq!(outcome, Ok(()));
                        queue.extend(batch);
                    }
                    Some(_) => assert_eq!(outcome, Err(refusal(Error::Full))),
                    None => {}
                }
            }
            3..6 => {
                let outcome = consumer.read(&mut batch);
                match &mut expected {
                    Some(queue) if queue.len() >= len => {
                        assert!(outcome.is_ok() && queue.drain(..len).eq(batch));
                    }
                    Some(_) => assert_eq!(outcome, Err(refusal(Error::Empty))),
                    None => {}
                }
            }
            6 => {
                batch.clear();
                let _ = consumer.read_through(&mut batch, |element| element[0] % 4 == 0);
                assert!(batch.len() <= capacity);
                if let Some(queue) = &mut expected {
                    assert!(
                        batch.is_empty() == queue.is_empty()
                            && queue.drain(..batch.len()).eq(batch)
                    );
                }
            }
            7 => {
                let counts = [consumer.available(), producer.room()];
                assert!(counts.iter().flatten().all(|&count| count <= capacity));
                if let Some(queue) = &expected {
                    assert_eq!(counts, [Ok(queue.len()), Ok(capacity - queue.len())]);
                }
            }
            8 => {
                // None of these takes or publishes anything.
                let _ = (consumer.arm(), consumer.glance(), consumer.wait(len, Deadline(0), || ()));
                let _ = producer.reserve(len).map(|mut writing| writing.extend(batch));
            }
            _ => {
                let small = source.arbitrary::<u8>()?.into();
                let word: u64 = if source.ratio(3, 4)? { small } else { source.arbitrary()? };
                let _ = raw.write(source.choose_index(raw.size() / 4)? * 4, &word.to_ne_bytes());
                expected = None;
            }
        }
    }
    Ok(())
}
