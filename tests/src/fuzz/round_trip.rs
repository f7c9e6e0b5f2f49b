//! Requests and replies decode to what was encoded, into storage that earlier ones have used.

use std::time::Duration;

use arbitrary::{Result, Unstructured};
use burst_model::MAX_RANK;
use burst_protocol::request::{self, Command, ExecutionId, Hint, Operand, Pool, Request, Slot};
use burst_protocol::result::{Fit, OutputShape, Reply, Timing};
use burst_protocol::{Dims, Failure, Status};

/// Panics if that does not hold for these bytes.
pub fn check(bytes: &[u8]) {
    let _ = exchange(&mut Unstructured::new(bytes));
}

fn exchange(source: &mut Unstructured) -> Result<()> {
    let (mut packet, mut request_copy, mut reply_copy) = <(_, Request, Reply)>::default();
    while !source.is_empty() {
        let (sequence, command, request) =
            (source.arbitrary()?, command(source)?, request(source)?);
        request::encode(sequence, command, &request, &mut packet).unwrap();
        assert_eq!(request::decode(&packet, &mut request_copy), Ok(command));
        assert_eq!(request::sequence(&packet), sequence);
        if matches!(command, Command::Execute { .. } | Command::Define { .. }) {
            assert_eq!(request_copy, request);
        }

        let reply = reply(source)?;
        reply.encode(sequence, &mut packet);
        assert_eq!(reply_copy.decode(&packet), Ok(sequence));
        assert_eq!(reply_copy, reply);
    }
    Ok(())
}

fn several<T>(
    source: &mut Unstructured,
    make: impl Fn(&mut Unstructured) -> Result<T>,
) -> Result<Vec<T>> {
    (0..source.int_in_range(0..=MAX_RANK)?).map(|_| make(source)).collect()
}

fn dims(source: &mut Unstructured) -> Result<Option<Dims>> {
    let dims = several(source, |source| source.arbitrary())?;
    Ok(source.arbitrary::<bool>()?.then(|| Dims::from_iter(dims)))
}

fn command(source: &mut Unstructured) -> Result<Command> {
    let execution = ExecutionId::MIN.saturating_add(source.arbitrary()?);
    let deadline = source.arbitrary()?;
    source.choose_iter([
        Command::Execute { deadline },
        Command::Define { execution, deadline },
        Command::Run { execution, deadline },
        Command::Repeat { deadline },
        Command::Reset,
    ])
}

fn request(source: &mut Unstructured) -> Result<Request> {
    let operand = |source: &mut Unstructured| {
        let (omitted, may_spill, pool, offset, len) = source.arbitrary()?;
        Ok(Operand { omitted, may_spill, pool, offset, len, dims: dims(source)? })
    };
    let pool = |source: &mut Unstructured| {
        let (index, generation) = source.arbitrary()?;
        source.choose_iter([Pool::Slot(Slot { index, generation }), Pool::Driver(generation)])
    };
    let hint = |source: &mut Unstructured| {
        let (extension, token, value) = source.arbitrary()?;
        Ok(Hint { extension, token, value })
    };
    Ok(Request {
        inputs: several(source, operand)?,
        outputs: several(source, operand)?,
        pools: several(source, pool)?,
        hints: several(source, hint)?,
        measure: source.arbitrary()?,
        loop_timeout: source.arbitrary()?,
    })
}

/// Any reply that a server can build.
fn reply(source: &mut Unstructured) -> Result<Reply> {
    let status = Status::from_wire(source.int_in_range(0..=10)?).unwrap_or_default();
    let unusual = if status == Status::Success { Fit::Spilled } else { Fit::TooSmall };
    let shapes = several(source, |source| {
        Ok(OutputShape { fit: source.choose_iter([Fit::Fits, unusual])?, dims: dims(source)? })
    })?;
    let timing = source.arbitrary::<Option<[u64; 2]>>()?.map(|times| {
        let [a, b] = times.map(|time| Duration::from_nanos(time.min(u64::MAX - 1)));
        Timing { on_device: a.min(b), in_driver: a.max(b) }
    });
    let mut reply = Reply { shapes, timing, ..Reply::default() };
    if status != Status::Success {
        reply.fail(&Failure::new(status, source.arbitrary::<&str>()?));
    }
    Ok(reply)
}
