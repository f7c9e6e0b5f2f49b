//! Recurrent layers. A single step is a sequence of length one.

use burst_model::op::Binary::{Add, Mul};
use burst_model::op::{IntegerLstm, Lstm, LstmInputs, PadMode, Rnn, Sequence, Unary, Window};
use burst_model::{DataType, Op, ValueId};

use super::Operation;
use crate::build::{Build, REGROUP, compose};
use crate::error::Result;

const JOIN_FEATURES: Op = Op::Concat { axis: -1 };

fn activation(op: &Operation, position: usize) -> Result<Unary> {
    Ok(match op.int(position)? {
        0 => Unary::IDENTITY,
        1 => Unary::RELU,
        2 => Unary::RELU1,
        3 => Unary::RELU6,
        4 => Unary::Tanh,
        6 => Unary::Sigmoid,
        code => return Err(malformed!("{code} is not an activation")),
    })
}

/// A clip, which 0 switches off.
fn clip(op: &Operation, position: usize) -> Result<Option<f32>> {
    Ok(Some(op.float(position)?).filter(|&clip| clip != 0.0))
}

fn optionals<const N: usize>(op: &Operation, first: usize) -> [Option<ValueId>; N] {
    std::array::from_fn(|offset| op.optional(first + offset))
}

fn one_step(op: &mut Operation) -> Result<ValueId> {
    emit!(op.g, Op::Unsqueeze, op.input(0)?, [0])
}

fn walking(op: &Operation, time_major: usize, reverse: bool) -> Result<Sequence> {
    Ok(Sequence { batch_major: !op.flag(time_major)?, reverse })
}

/// The two directions' sequences, merged or not, then as many of their states as are wanted.
fn both_ways(
    op: &mut Operation,
    [forward, backward]: [Vec<ValueId>; 2],
    merge: bool,
) -> Result<Vec<ValueId>> {
    let mut results = match merge {
        true => vec![emit!(op.g, JOIN_FEATURES, forward[0], backward[0])?],
        false => vec![forward[0], backward[0]],
    };
    if op.output_count() != results.len() {
        results.extend(forward[1..].iter().chain(&backward[1..]));
    }
    ensure!(results.len() == op.output_count(), "its outputs do not suit its merge flag");
    Ok(results)
}

/// `weights` is the position of `W`, which `R`, the bias and the state follow.
fn rnn_node(
    op: &mut Operation,
    (x, weights): (ValueId, usize),
    aux: [Option<ValueId>; 2],
    (sequence, activation): (Sequence, Unary),
) -> Result<Vec<ValueId>> {
    let inputs = [&[Some(x)][..], &op.inputs::<4>(weights)?.map(Some), &[None], &aux].concat();
    Ok(op.g.node(Op::Rnn(Rnn { sequence, activation, gate_clip: None }), &inputs)?)
}

pub fn rnn(op: &mut Operation) -> Result<Vec<ValueId>> {
    let x = one_step(op)?;
    let h = rnn_node(op, (x, 1), [None; 2], (Sequence::default(), activation(op, 5)?))?[1];
    Ok(vec![h, h])
}

pub fn sequence_rnn(op: &mut Operation) -> Result<Vec<ValueId>> {
    let options = (walking(op, 6, false)?, activation(op, 5)?);
    Ok(rnn_node(op, (op.input(0)?, 1), [None; 2], options)?[..op.output_count()].to_vec())
}

pub fn bidirectional_rnn(op: &mut Operation) -> Result<Vec<ValueId>> {
    let mut direction = |reverse: bool| {
        let (side, options) =
            (usize::from(reverse), (walking(op, 13, reverse)?, activation(op, 12)?));
        rnn_node(
            op,
            (op.input(0)?, 1 + 4 * side),
            [op.optional(9), op.optional(10 + side)],
            options,
        )
    };
    let directions = [direction(false)?, direction(true)?];
    both_ways(op, directions, op.flag(14)?)
}

/// Gathers an LSTM's inputs from the positions of its 17 weights, its states and its norms.
fn lstm_inputs(
    op: &Operation,
    x: ValueId,
    [weights, states, norms]: [usize; 3],
) -> Result<LstmInputs<ValueId>> {
    let (weights, norms) = (optionals::<17>(op, weights), optionals::<4>(op, norms));
    let states = op.inputs::<2>(states)?.map(Some);
    Ok(LstmInputs::from_list([&[Some(x)][..], &weights, &states, &norms].concat()))
}

/// `options` is the position of the activation, which the two clips follow.
fn lstm_node(
    op: &mut Operation,
    inputs: LstmInputs<ValueId>,
    sequence: Sequence,
    options: usize,
) -> Result<Vec<ValueId>> {
    let layer = Lstm {
        sequence,
        gate: Unary::Sigmoid,
        candidate: activation(op, options)?,
        output: activation(op, options)?,
        gate_clip: None,
        cell_clip: clip(op, options + 1)?,
        projection_clip: clip(op, options + 2)?,
    };
    Ok(op.g.node(Op::Lstm(layer), &inputs.into_list())?)
}

pub fn lstm(op: &mut Operation) -> Result<Vec<ValueId>> {
    let x = one_step(op)?;
    let results = lstm_node(op, lstm_inputs(op, x, [1, 18, 23])?, Sequence::default(), 20)?;
    let (h, c, input_gate, g) = (results[1], results[2], op.optional(1), &mut *op.g);
    // The scratch output means nothing, but has room for each gate that has weights.
    let present = emit!(g, Op::Cast(DataType::I64), emit!(g, Op::IsPresent, input_gate)?)?;
    let factors = emit!(g, Add, emit!(g, Mul, present, [0, 1])?, [1, 3])?;
    let (zero, shape) =
        (g.scalar(g.dtype(c), 0.0), emit!(g, Mul, emit!(g, Op::Shape, c)?, factors)?);
    Ok(vec![emit!(g, Op::Broadcast, zero, shape)?, h, c, h])
}

pub fn sequence_lstm(op: &mut Operation) -> Result<Vec<ValueId>> {
    let inputs = lstm_inputs(op, op.input(0)?, [1, 18, 24])?;
    Ok(lstm_node(op, inputs, walking(op, 23, false)?, 20)?[..op.output_count()].to_vec())
}

pub fn bidirectional_lstm(op: &mut Operation) -> Result<Vec<ValueId>> {
    let mut direction = |reverse: bool| {
        let side = usize::from(reverse);
        let inputs = LstmInputs {
            aux: op.optional(39),
            aux_weights: optionals(op, 40 + 4 * side),
            ..lstm_inputs(op, op.input(0)?, [1 + 17 * side, 35 + 2 * side, 53 + 4 * side])?
        };
        lstm_node(op, inputs, walking(op, 52, reverse)?, 48)
    };
    let directions = [direction(false)?, direction(true)?];
    both_ways(op, directions, op.flag(51)?)
}

pub fn quantized_lstm(op: &mut Operation) -> Result<Vec<ValueId>> {
    let x = one_step(op)?;
    let mut inputs = lstm_inputs(op, x, [1, 18, 20])?;
    // Android adds a gate's bias only as a part of layer normalisation.
    for (bias, norm) in inputs.biases.iter_mut().zip(inputs.norms) {
        *bias = norm.and(*bias);
    }
    // So a call must not drop the normalisation that the model declares: a copy needs its input.
    inputs.norms[1] = inputs.norms[1].map(|norm| emit!(op.g, Op::Identity, norm)).transpose()?;
    let layer = IntegerLstm {
        sequence: Sequence::default(),
        gate_scales: op.floats(26)?,
        hidden_scale: op.float(31)?,
        hidden_zero_point: op.int(30)? as i32,
        cell_clip: clip(op, 24)?,
        projection_clip: clip(op, 25)?,
    };
    let results = op.g.node(Op::IntegerLstm(layer), &inputs.into_list())?;
    Ok(vec![results[1], results[2], results[1]])
}

pub fn quantized_16bit_lstm(op: &mut Operation) -> Result<Vec<ValueId>> {
    let (features, c) = (emit!(op.g, JOIN_FEATURES, op.real(0)?, op.real(14)?)?, op.real(13)?);
    let mut gate = |gate: usize, function: Unary| {
        // Android applies each row `(R, W)` to `(x, h)`, and its published results depend on that.
        let weights = emit!(op.g, JOIN_FEATURES, op.real(5 + gate)?, op.real(1 + gate)?)?;
        let bias = emit!(op.g, Op::Cast(DataType::F32), op.input(9 + gate)?)?;
        let bias = emit!(op.g, Mul, bias, f64::from(op.scale(9 + gate)))?;
        let sums = emit!(op.g, compose::DENSE, features, weights, bias)?;
        emit!(op.g, function, emit!(op.g, Unary::Clamp { min: -8.0, max: 8.0 }, sums)?)
    };
    let (input, forget) = (gate(0, Unary::Sigmoid)?, gate(1, Unary::Sigmoid)?);
    let (candidate, output) = (gate(2, Unary::Tanh)?, gate(3, Unary::Sigmoid)?);
    let g = &mut *op.g;
    let c = emit!(g, Add, emit!(g, Mul, forget, c)?, emit!(g, Mul, input, candidate)?)?;
    Ok(vec![c, emit!(g, Mul, output, emit!(g, Unary::Tanh, c)?)?])
}

pub fn svdf(op: &mut Operation) -> Result<Vec<ValueId>> {
    let ([x, feature, time], bias, state) = (op.inputs(0)?, op.optional(3), op.input(4)?);
    let (rank, function, g) = (op.size(5)?, activation(op, 6)?, &mut *op.g);
    let filters = g.fixed_dim(time, 0, "the number of filters")?;
    ensure!(rank > 0 && filters % rank == 0, "{filters} filters do not have rank {rank}");
    let units = filters / rank;
    let memory = emit!(g, REGROUP, state, [0, filters as i64, -1])?;
    let newest = emit!(g, Op::Unsqueeze, emit!(g, compose::DENSE, x, feature)?, [2])?;
    let memory = emit!(g, JOIN_FEATURES, emit!(g, Op::Slice, memory, [0], [-1], [2])?, newest)?;
    let shifted = emit!(g, Op::Pad(PadMode::Constant), memory, [-1, 1], None, [2])?;
    // Each unit sums its own filters' memory: a grouped convolution, whose bias a call may omit.
    let weights = g.reshape(time, &[units as i64, 1, -1])?;
    let grouped = Op::Conv { window: Window::unit(1), groups: units };
    let sums = emit!(g, grouped, emit!(g, REGROUP, memory, [0, 1, -1])?, weights, bias)?;
    let output = emit!(g, function, emit!(g, REGROUP, sums, [0, -1])?)?;
    Ok(vec![emit!(g, REGROUP, shifted, [0, -1])?, output])
}
