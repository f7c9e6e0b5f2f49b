//! The encoding of packets and control messages.

use std::time::Duration;

use burst_protocol::control::{self, ClientMessage, ServerMessage};
use burst_protocol::request::{self, Command, ExecutionId, Hint, Operand, Pool, Request, Slot};
use burst_protocol::result::{Fit, MAX_MESSAGE, OutputShape, Reply, Timing};
use burst_protocol::{Datum, DecodeError, Dims, Failure, Status, tag};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const DEFINE: Command = Command::Define { execution: ExecutionId::MAX, deadline: 77 };

fn dims() -> Option<Dims> {
    Some(Dims::from_iter([Some(0), None]))
}

fn request() -> Request {
    let operand = Operand { pool: 1, offset: 1 << 40, len: 9, dims: dims(), ..Operand::default() };
    Request {
        inputs: vec![operand.clone(), Operand { omitted: true, ..Operand::default() }],
        outputs: vec![Operand { may_spill: true, ..operand }],
        pools: vec![Pool::Slot(Slot { index: 3, generation: 4 }), Pool::Driver(5)],
        hints: vec![Hint { extension: "a.é".into(), token: 6, value: vec![7; 17] }],
        measure: true,
        loop_timeout: 8,
    }
}

fn request_packet(command: Command, request: &Request) -> Vec<Datum> {
    let mut packet = Vec::new();
    request::encode(9, command, request, &mut packet).unwrap();
    packet
}

/// A success with everything, and what each kind of failure leaves of it.
fn replies() -> [Reply; 4] {
    let timing = Timing { on_device: Duration::ZERO, in_driver: Duration::from_nanos(5) };
    let shapes = vec![OutputShape { fit: Fit::Fits, dims: dims() }, OutputShape::default()];
    let success = Reply { shapes, timing: Some(timing), ..Reply::default() };
    let failed = |status| {
        let mut reply = success.clone();
        reply.fail(&Failure::new(status, "it failed, in two datums"));
        reply
    };
    [failed(Status::OutputInsufficientSize), failed(Status::StateLost), success, Reply::default()]
}

fn reply_packet(reply: &Reply) -> Vec<Datum> {
    let mut packet = Vec::new();
    reply.encode(9, &mut packet);
    packet
}

fn with_each_bit_flipped(packet: &[Datum]) -> impl Iterator<Item = Vec<Datum>> {
    (0..size_of_val(packet) * 8).map(|bit| {
        let mut bytes = Datum::to_bytes(packet);
        bytes[bit / 8] ^= 1 << (bit % 8);
        Datum::from_bytes(&bytes).collect()
    })
}

#[test]
fn datums_come_in_the_documented_order() {
    use tag::*;
    let tags = |packet: Vec<Datum>| Vec::from_iter(packet.iter().map(|datum| datum.tag));
    let inputs = [INPUT, INPUT_DIMENSION, INPUT_DIMENSION, INPUT];
    let rest = [OUTPUT, OUTPUT_DIMENSION, OUTPUT_DIMENSION, POOL, POOL, HINT, BYTES, BYTES, BYTES];
    let expected = [&[HEADER][..], &inputs, &rest, &[MEASURE]].concat();
    assert_eq!(tags(request_packet(DEFINE, &request())), expected);

    let [too_small, _, _, plain] = replies().map(|reply| tags(reply_packet(&reply)));
    assert_eq!(
        too_small,
        [HEADER, SHAPE, SHAPE_DIMENSION, SHAPE_DIMENSION, SHAPE, BYTES, BYTES, TIMING]
    );
    assert_eq!(plain, [SHORT]);
}

#[test]
fn no_bit_of_a_request_is_ignored() {
    let run = Command::Run { execution: ExecutionId::MIN, deadline: 1 };
    let (execute, repeat) = (Command::Execute { deadline: 2 }, Command::Repeat { deadline: 3 });
    let mut decoded = Request::default();
    for command in [DEFINE, execute, run, repeat, Command::Reset] {
        let packet = request_packet(command, &request());
        assert_eq!(request::decode(&packet, &mut decoded), Ok(command));
        assert!(packet.len() == 1 || decoded == request());
        for flipped in with_each_bit_flipped(&packet) {
            if let Ok(command) = request::decode(&flipped, &mut decoded) {
                let mut again = Vec::new();
                request::encode(request::sequence(&flipped), command, &decoded, &mut again)
                    .unwrap();
                assert_eq!(again, flipped);
            }
        }
    }
}

#[test]
fn no_bit_of_a_reply_is_ignored() {
    let mut decoded = Reply::default();
    for reply in replies() {
        let packet = reply_packet(&reply);
        assert_eq!((decoded.decode(&packet), &decoded), (Ok(9), &reply));
        for flipped in with_each_bit_flipped(&packet) {
            if let Ok(sequence) = decoded.decode(&flipped) {
                let mut again = Vec::new();
                decoded.encode(sequence, &mut again);
                assert_eq!(again, flipped);
            }
        }
    }
}

#[test]
fn only_the_number_and_the_deadline_may_differ_in_a_repeat() {
    let packet = request_packet(Command::Execute { deadline: 2 }, &request());
    let mut decoded = Request::default();
    for flipped in with_each_bit_flipped(&packet) {
        if let Ok(command) = request::decode(&flipped, &mut decoded) {
            let same = matches!(command, Command::Execute { .. }) && decoded == request();
            assert_eq!(request::repeats(&packet, &flipped), same, "{flipped:?}");
        }
    }
}

#[test]
fn counts_that_overstate_the_packet_reserve_nothing() {
    let header = [Datum::new(tag::HEADER, 0, 1, 1, u64::MAX)];
    let mut decoded = Request::default();
    assert_eq!(request::decode(&header, &mut decoded), Err(DecodeError::Truncated(1)));
    assert_eq!(request::decode(&[], &mut decoded), Err(DecodeError::Truncated(0)));
    assert_eq!(decoded.inputs.capacity(), 0);

    let mut reply = Reply::default();
    let header = [Datum::new(tag::HEADER, 0, 1, 1, u32::MAX.into())];
    assert_eq!(reply.decode(&header), Err(DecodeError::Truncated(1)));
    assert_eq!(reply.shapes.capacity(), 0);
}

#[test]
fn a_failure_keeps_its_status_but_no_timing_and_shapes_only_for_a_short_output() {
    let [too_small, other, ..] = replies();
    assert_eq!((too_small.shapes.len(), too_small.timing), (2, None));
    assert_eq!((other.status, other.shapes.len(), other.timing), (Status::StateLost, 0, None));

    let mut reply = Reply::default();
    reply.fail(&Failure::new(Status::Success, "€".repeat(MAX_MESSAGE)));
    assert_eq!((reply.status, reply.message.len()), (Status::GeneralFailure, MAX_MESSAGE / 3 * 3));
}

#[test]
fn more_time_on_the_device_than_in_the_driver_is_refused() {
    let timing = Timing { on_device: Duration::from_nanos(2), in_driver: Duration::from_nanos(1) };
    let packet = reply_packet(&Reply { timing: Some(timing), ..Reply::default() });
    assert_eq!(Reply::default().decode(&packet), Err(DecodeError::Field(1)));
}

#[test]
fn a_request_that_no_packet_can_describe_is_refused() {
    let request = Request { inputs: vec![Operand::default(); 1 << 16], ..Request::default() };
    assert!(request::encode(1, DEFINE, &request, &mut Vec::new()).is_err());
}

#[test]
fn a_greeting_never_changes_its_form() {
    assert_eq!(control::greeting(258), b"burstrpc\x02\x01\0\0");
    assert_eq!(control::greeted_version(&control::greeting(258)), Some(258));
    assert_eq!(control::greeted_version(b"GET / HTTP/1"), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn control_messages_that_decode_survive_encoding(bytes in prop::collection::vec(0..5u8, 0..40)) {
        if let Ok(message) = control::decode::<ClientMessage>(&bytes) {
            prop_assert_eq!(control::decode(&control::encode(&message)), Ok(message));
        }
        if let Ok(message) = control::decode::<ServerMessage>(&bytes) {
            prop_assert_eq!(control::decode(&control::encode(&message)), Ok(message));
        }
    }
}
