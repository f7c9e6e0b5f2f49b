//! Tensors that live in the server.

use std::os::fd::AsFd;

use burst_client::{
    Access, DataType, Device, Direction, DriverBuffer, Memory, PrepareOptions, PreparedModel,
    Quantization, Request, Role, Shape, Status, TensorSpec,
};
use burst_protocol::control::{self, ClientMessage, Extent, Question};
use burst_protocol::request::{Operand, Pool};
use burst_tests::gate::{Gate, Order};
use burst_tests::mock::{self, Peer, slot};
use burst_tests::server::TestServer;
use burst_tests::{eventually, graphs};

use crate::paths::call::{Call, PATHS};
use crate::paths::{assert_all_fail, assert_gives};
use crate::support::*;

/// A model, and a buffer that may be its first input or its first output.
fn model_and_buffer(device: &Device, name: &str, shape: Shape) -> (PreparedModel, DriverBuffer) {
    let model = device.open(name).unwrap();
    let roles = [Role::input(&model, 0).unwrap(), Role::output(&model, 0).unwrap()];
    let buffer = device.allocate(shape, &roles).unwrap();
    (model, buffer)
}

fn connected() -> (TestServer, Device) {
    let server = server();
    let device = server.device();
    (server, device)
}

#[test]
fn one_models_output_feeds_the_next_on_every_path() {
    let (server, device) = connected();
    let [first, second] =
        ["add_one_to_any", "add_one_to_rows"].map(|name| device.open(name).unwrap());
    let roles = [Role::output(&first, "y").unwrap(), Role::input(&second, "x").unwrap()];
    let buffer = device.allocate(Shape::UNKNOWN, &roles).unwrap();
    assert_eq!(buffer.spec().shape, Shape::from_iter([None, Some(2)]));
    for (path, rows) in PATHS.into_iter().zip([1, 3000, 2, 0, 5]) {
        let [x, y] = [1.0, 3.0]
            .map(|value| burst_client::Tensor::filled(DataType::U32, &[rows, 2], value).unwrap());
        Call::of([x]).output(&buffer, Some(&[rows, 2])).run(&first, path).unwrap();
        assert_gives(
            &second,
            &Call::default().input(&buffer, None).returning(Some(&[rows, 2])),
            &[y],
        );
    }
    drop((buffer, first, second));
    eventually(0, || server.report().mapped_bytes);
}

#[test]
fn a_reusable_execution_sees_each_new_value_and_shape() {
    let (_server, device) = connected();
    let (model, buffer) = model_and_buffer(&device, "add_one_to_any", Shape::UNKNOWN);
    let builder = model.burst().unwrap().execution_builder();
    let mut execution = builder.bind_input(0, &buffer).build().unwrap();
    assert_fails(execution.run(), Status::GeneralFailure, "holds no value");
    for len in [2, 5000, 1] {
        buffer.copy_from(&memory_of(&vec![len as u32; len]), Some(&[len])).unwrap();
        execution.run().unwrap();
        assert!(execution.output::<u32>(0).unwrap() == vec![len as u32 + 1; len]);
    }
}

#[test]
fn invalid_allocations_are_refused() {
    let (server, device) = connected();
    let [words, rows, fill] =
        ["add_one", "add_one_to_rows", "fill"].map(|name| device.open(name).unwrap());
    let [coarse, fine] = [1.0, 0.5].map(|scale| {
        let quantization = Some(Quantization::PerTensor { scale, zero_point: 0 });
        let x = TensorSpec { quantization, ..TensorSpec::of::<u8>("x", [4]) };
        let graph = graphs::build(|g| g.input(x).and_then(|x| g.convert(x, DataType::F32, None)));
        device.prepare(&graphs::source(&graph), &PrepareOptions::default()).unwrap()
    });
    let foreign = server.model("add_one");
    let input = |model, index| Role { model, direction: Direction::Input, index, likelihood: 1.0 };
    let x = input(&words, 0);
    for (shape, roles, text) in [
        (Shape::UNKNOWN, &[][..], "at least one role"),
        (Shape::UNKNOWN, &[input(&foreign, 0)], "another connection"),
        (Shape::UNKNOWN, &[input(&words, 1)], "no Input 1"),
        (Shape::UNKNOWN, &[Role { direction: Direction::Output, index: 9, ..x }], "no Output 9"),
        (Shape::UNKNOWN, &[Role { likelihood: 0.0, ..x }], "likelihood"),
        (Shape::UNKNOWN, &[Role { likelihood: 1.1, ..x }], "likelihood"),
        (Shape::UNKNOWN, &[Role { likelihood: f32::NAN, ..x }], "likelihood"),
        (Shape::UNKNOWN, &[x, x], "repeats"),
        (Shape::UNKNOWN, &[x, input(&fill, 0)], "differs"),
        (Shape::UNKNOWN, &[x, input(&rows, 0)], "differs"),
        (Shape::UNKNOWN, &[input(&coarse, 0), input(&fine, 0)], "differs"),
        ([5].into(), &[x], "differs"),
        ([4, 1].into(), &[x], "differs"),
        ([1].into(), &[input(&fill, 1)], "differs"),
    ] {
        assert_invalid(device.allocate(shape, roles), text);
    }
    for rows_wanted in [1 << 40, usize::MAX] {
        let outcome = device.allocate([rows_wanted, 2], &[input(&rows, 0)]);
        assert!(outcome.is_err(), "{rows_wanted} rows were allocated");
    }
}

#[test]
fn misuse_in_a_call_is_refused_on_every_path() {
    let (server, device) = connected();
    let (model, buffer) = model_and_buffer(&device, "add_one_to_rows", [2, 2].into());
    let square = Some(&[2, 2][..]);
    let read = |buffer, dims| Call::default().input(buffer, dims).returning(square);
    assert_all_fail(&model, &read(&buffer, None), Status::GeneralFailure, "holds no value");

    buffer.copy_from(&memory_of(&[0u32; 4]), None).unwrap();
    let output_only = device.allocate([2, 2], &[Role::output(&model, 0).unwrap()]).unwrap();
    let (_, foreign) = model_and_buffer(&server.device(), "add_one_to_rows", [2, 2].into());
    let write =
        |dims| Call::default().input(&memory_of(&[0u32; 6]), Some(&[3, 2])).output(&buffer, dims);
    for (call, text) in [
        (read(&output_only, None), "role"),
        (read(&foreign, None), "another connection"),
        (read(&buffer, Some(&[1, 2])), "conflicts"),
        (write(Some(&[3, 2])), "conflicts"),
        (Call::default().input(&buffer, None).output(&buffer, square), "overlaps"),
    ] {
        assert_all_fail(&model, &call, Status::InvalidArgument, text);
    }
    let same_function = device.open("add_one_to_rows").unwrap();
    assert_all_fail(&same_function, &read(&buffer, None), Status::InvalidArgument, "role");
    assert_all_fail(&model, &write(square), Status::GeneralFailure, "came out as [3,2]");
}

#[test]
fn a_buffer_may_be_two_inputs_but_not_two_outputs() {
    let (_server, device) = connected();
    let source = graphs::source(&graphs::count_up());
    let model = device.prepare(&source, &PrepareOptions::default()).unwrap();
    let buffer =
        device.allocate([1], &[0, 1].map(|index| Role::input(&model, index).unwrap())).unwrap();
    buffer.copy_from(&memory_of(&[3f32]), None).unwrap();
    let call = Call::default().input(&buffer, None).input(&buffer, None).returning(Some(&[1]));
    assert_gives(&model, &call, &[list(&[3f32])]);

    let model = device.open("fill").unwrap();
    let buffer =
        device.allocate([1], &[0, 1].map(|index| Role::output(&model, index).unwrap())).unwrap();
    let call = Call::of([list(&[1u16, 1])]).input(burst_client::Binding::Omitted, None);
    let call = call.output(&buffer, Some(&[1])).output(&buffer, Some(&[1]));
    assert_all_fail(&model, &call, Status::InvalidArgument, "overlaps");
}

#[test]
fn copies_check_sizes_and_dimensions_and_a_failed_one_empties_the_buffer() {
    let (_server, device) = connected();
    let (_model, buffer) = model_and_buffer(&device, "add_one_to_rows", Shape::UNKNOWN);
    let (source, target) = (memory_of(&[1u32, 2, 3, 4]), Memory::new(16).unwrap());
    for dims in [None, Some(&[4][..]), Some(&[1, 4]), Some(&[3, 2])] {
        assert_fails(buffer.copy_to(&target), Status::GeneralFailure, "holds no value");
        buffer.copy_from(&source, Some(&[2, 2])).unwrap();
        assert_eq!(
            (buffer.copy_to(&target).unwrap(), words_in(&target)),
            (vec![2, 2], vec![1, 2, 3, 4])
        );
        assert_invalid(buffer.copy_to(&Memory::new(17).unwrap()), "17 bytes");
        let read_only = Memory::map(unsealed_file(16), 0, 16, Access::ReadOnly).unwrap();
        assert_fails(buffer.copy_to(&read_only), Status::GeneralFailure, "read-only");
        assert_invalid(buffer.copy_from(&source, dims), "");
    }

    let fill = device.open("fill").unwrap();
    let scalar = device.allocate(Shape::UNKNOWN, &[Role::input(&fill, "byte").unwrap()]).unwrap();
    scalar.copy_from(&memory_of(&[1u8]), None).unwrap();
    assert_invalid(scalar.copy_from(&memory_of(&[1u8]), Some(&[1])), "shape");
}

#[test]
fn a_failed_call_empties_its_output_buffer() {
    let (_server, device) = connected();
    let (model, gate) = (device.open("gated").unwrap(), Gate::new(Order::Pass));
    let buffer = device.allocate([4], &[Role::output(&model, "y").unwrap()]).unwrap();
    let request =
        || -> Request<'_> { gate.partial_request().input(&[0u32; 4][..]).output(&buffer) };
    let target = Memory::new(16).unwrap();
    model.execute(request()).unwrap();
    buffer.copy_to(&target).unwrap();
    gate.set(Order::Fail);
    model.execute(request()).unwrap_err();
    assert_fails(buffer.copy_to(&target), Status::GeneralFailure, "holds no value");
}

#[test]
fn what_only_the_wire_can_say_about_a_buffer_is_checked_too() {
    let server = server();
    let mut peer = Peer::connect(&server.socket);
    let model = peer.open("add_one");
    let allocate = |model| {
        let role = control::Role { model, direction: Direction::Input, index: 0, likelihood: 0.5 };
        Question::Allocate { shape: Shape::UNKNOWN, roles: vec![role] }
    };
    assert_eq!(peer.ask(allocate(99), &[]).unwrap().unwrap_err().status, Status::InvalidArgument);
    let (buffer, _) = peer.ask(allocate(model), &[]).unwrap().unwrap();

    let (memory, (pipe, _writer)) = (Memory::new(128).unwrap(), rustix::pipe::pipe().unwrap());
    for (file, shape, status) in [
        (pipe.as_fd(), Shape::UNKNOWN, Status::GeneralFailure),
        (memory.as_fd(), Shape::from_iter([None]), Status::InvalidArgument),
        (memory.as_fd(), Shape::UNKNOWN, Status::Success),
    ] {
        let extent = Extent { offset: 0, len: 16, writable: false };
        let copied = peer.ask(Question::CopyIn { buffer, extent, shape }, &[file]).unwrap();
        assert_eq!(copied.map_or_else(|failure| failure.status, |_| Status::Success), status);
    }

    peer.offer(slot(0), &memory, 128);
    let mut rings = peer.open_burst(model, [64; 2]).unwrap().unwrap();
    let mut status = |peer: &mut Peer, offset, len| {
        let mut request = mock::add_one_request(slot(0));
        request.pools.push(Pool::Driver(buffer));
        request.inputs[0] = Operand { pool: 1, ..mock::operand(offset, len) };
        peer.call(&mut rings, &mock::execute(&request)).unwrap().status
    };
    assert_eq!(status(&mut peer, 0, 0), Status::Success);
    assert_eq!(status(&mut peer, 1, 0), Status::InvalidArgument);
    assert_eq!(status(&mut peer, 0, 16), Status::InvalidArgument);
    peer.send(&ClientMessage::Release(buffer), &[]);
    peer.open("add_one");
    assert_eq!(status(&mut peer, 0, 0), Status::InvalidArgument);
}
