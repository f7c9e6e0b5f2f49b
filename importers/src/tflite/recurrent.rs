//! Recurrent operators. Each keeps its state in variable tensors among its inputs.

use burst_model::op::Binary::{Add, Mul};
use burst_model::op::Unary::{Sigmoid, Tanh};
use burst_model::op::{IntegerLstm, Lstm, LstmInputs, Rnn, Sequence};
use burst_model::{DataType, GraphBuilder, Op, Quantization, TensorSpec, ValueId};

use super::operation::{Operation, activate, activation, store};
use super::schema::*;
use crate::build::compose::{self, DENSE};
use crate::build::{Build, RESHAPE};
use crate::error::Result;

/// What the options of the three LSTM operators share.
#[derive(Clone, Copy)]
struct Cell {
    activation: i8,
    cell_clip: f32,
    projection_clip: f32,
    sequence: Sequence,
}

macro_rules! cell {
    ($options:expr, $batch_major:expr) => {
        Cell {
            activation: $options.activation()?,
            cell_clip: $options.cell_clip()?,
            projection_clip: $options.proj_clip()?,
            sequence: Sequence { batch_major: $batch_major, reverse: false },
        }
    };
}

pub fn lstm(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let o: LstmOptions = op.options()?;
    if o.kernel_type()? != 0 {
        return basic_lstm(g, op);
    }
    let mut inputs = LstmInputs::from_list(op.inputs.iter().copied().take(24));
    inputs.x = Some(emit!(g, Op::Unsqueeze, op.input(0)?, [0])?);
    let sequence = run_lstm(g, op, inputs, [18, 19], cell!(o, false))?;
    Ok(vec![emit!(g, Op::Squeeze, sequence, [0])?])
}

pub fn sequence_lstm(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let o: UnidirectionalSequenceLstmOptions = op.options()?;
    refuse_if!(o.diagonal_recurrent_tensors()?, "its recurrent weights are diagonal");
    let inputs = LstmInputs::from_list(op.inputs.iter().copied().take(24));
    Ok(vec![run_lstm(g, op, inputs, [18, 19], cell!(o, !o.time_major()?))?])
}

pub fn bidirectional_lstm(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let o: BidirectionalSequenceLstmOptions = op.options()?;
    let mut cell = cell!(o, !o.time_major()?);
    let mut direction = |op: &mut Operation, side: usize| {
        let weights = (1..18).map(|position| op.optional(position + 17 * side));
        let mut inputs = LstmInputs::from_list([op.optional(0)].into_iter().chain(weights));
        inputs.aux = op.optional(39);
        inputs.aux_weights = std::array::from_fn(|gate| op.optional(40 + 4 * side + gate));
        cell.sequence.reverse = side == 1;
        run_lstm(g, op, inputs, [35 + 2 * side, 36 + 2 * side], cell)
    };
    let both = vec![direction(op, 0)?, direction(op, 1)?];
    merged(g, both, o.merge_outputs()?)
}

fn merged(g: &mut GraphBuilder, both: Vec<ValueId>, merge: bool) -> Result<Vec<ValueId>> {
    Ok(if merge { g.node(Op::Concat { axis: -1 }, &both)? } else { both })
}

fn run_lstm(
    g: &mut GraphBuilder,
    op: &mut Operation,
    mut inputs: LstmInputs<ValueId>,
    [h, c]: [usize; 2],
    Cell { activation: function, cell_clip, projection_clip, sequence }: Cell,
) -> Result<ValueId> {
    let recurrent = inputs.recurrent[3].ok_or_else(|| malformed!("it lacks recurrent weights"))?;
    let units = g.transpose(recurrent, &[1, 0])?;
    inputs.h = Some(compose::rows_for(g, op.input(h)?, recurrent)?);
    inputs.c = Some(compose::rows_for(g, op.input(c)?, units)?);
    let [cell_clip, projection_clip] = [cell_clip, projection_clip].map(|x| (x > 0.0).then_some(x));
    let (candidate, mut inputs) = (activation(function)?, inputs);
    let node = if g.dtype(op.input(0)?).is_float() {
        inputs = LstmInputs::from_list(signed_weights(g, inputs.into_list())?);
        let (gate, output, gate_clip) = (Sigmoid, candidate, None);
        Op::Lstm(Lstm { sequence, gate, candidate, output, gate_clip, cell_clip, projection_clip })
    } else {
        let eight_bit = g.dtype(op.input(0)?) == DataType::I8 && op.intermediates.len() == 5;
        refuse_if!(!eight_bit, "its integer form is not that with 8-bit inputs and 16-bit gates");
        let (hidden_scale, hidden_zero_point) = per_tensor(&op.intermediates[4])?;
        let mut gate_scales = [1.0 / 4096.0; 4];
        for gate in (0..4).filter(|&gate| inputs.norms[gate].is_some()) {
            gate_scales[gate] = per_tensor(&op.intermediates[gate])?.0;
        }
        Op::IntegerLstm(IntegerLstm {
            sequence,
            gate_scales,
            hidden_scale,
            hidden_zero_point,
            cell_clip,
            projection_clip,
        })
    };
    let results = g.node(node, &inputs.into_list())?;
    op.updates.extend([(h, results[1]), (c, results[2])]);
    // Each step's output is a copy of the state's bytes.
    g.relabel(results[0], g.dtype(results[0]), op.output(0)?.quantization.clone())
}

fn per_tensor(spec: &TensorSpec) -> Result<(f32, i32)> {
    match spec.quantization {
        Some(Quantization::PerTensor { scale, zero_point }) => Ok((scale, zero_point)),
        _ => Err(malformed!("intermediate {spec} has no scale")),
    }
}

/// The inputs of a float layer. The first converters declared its signed 8-bit weights as unsigned.
fn signed_weights(
    g: &mut GraphBuilder,
    inputs: Vec<Option<ValueId>>,
) -> Result<Vec<Option<ValueId>>> {
    let mut signed = |x| match g.quantization(x) {
        Some(&Quantization::PerTensor { scale, .. }) if g.dtype(x) == DataType::U8 => {
            g.relabel(x, DataType::I8, Some(Quantization::PerTensor { scale, zero_point: 0 }))
        }
        _ => Ok(x),
    };
    inputs.into_iter().map(|input| input.map(&mut signed).transpose()).collect()
}

/// One step with a single matrix for all gates: `x, h, weights, bias, c -> h, c, joined, sums`.
fn basic_lstm(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let [x, h, weights, bias, c] = op.first()?;
    let joined = emit!(g, Op::Concat { axis: -1 }, g.real(x)?, g.real(h)?)?;
    let sums = emit!(g, Add, emit!(g, DENSE, joined, weights)?, g.real(bias)?)?;
    let gates = g.node(Op::Split { axis: -1, parts: 4 }, &[sums])?;
    let added = emit!(g, Mul, emit!(g, Sigmoid, gates[0])?, emit!(g, Tanh, gates[1])?)?;
    let c = emit!(g, Add, added, emit!(g, Mul, emit!(g, Sigmoid, gates[2])?, g.real(c)?)?)?;
    let h = emit!(g, Mul, emit!(g, Sigmoid, gates[3])?, emit!(g, Tanh, c)?)?;
    op.updates.extend([(1, h), (4, c)]);
    Ok(vec![h, c, joined, sums])
}

pub fn rnn(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let function = op.options::<RnnOptions>()?.activation()?;
    let x = emit!(g, Op::Unsqueeze, op.input(0)?, [0])?;
    let sequence = run_rnn(g, op, [Some(x), None, None], 1, Sequence::default(), function)?;
    Ok(vec![emit!(g, Op::Squeeze, sequence, [0])?])
}

pub fn sequence_rnn(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let o: SequenceRnnOptions = op.options()?;
    let sequence = Sequence { batch_major: !o.time_major()?, reverse: false };
    Ok(vec![run_rnn(g, op, [op.optional(0), None, None], 1, sequence, o.activation()?)?])
}

pub fn bidirectional_rnn(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let o: BidirectionalSequenceRnnOptions = op.options()?;
    let mut direction = |op: &mut Operation, side: usize| {
        let sequence = Sequence { batch_major: !o.time_major()?, reverse: side == 1 };
        let feeds = [op.optional(0), op.optional(9), op.optional(10 + side)];
        run_rnn(g, op, feeds, 1 + 4 * side, sequence, o.activation()?)
    };
    let both = vec![direction(op, 0)?, direction(op, 1)?];
    merged(g, both, o.merge_outputs()?)
}

/// Runs an RNN whose weights, recurrent weights, bias and state are the inputs from `first` on.
fn run_rnn(
    g: &mut GraphBuilder,
    op: &mut Operation,
    [x, aux, aux_weights]: [Option<ValueId>; 3],
    first: usize,
    sequence: Sequence,
    function: i8,
) -> Result<ValueId> {
    let h = compose::rows_for(g, op.input(first + 3)?, op.input(first + 1)?)?;
    let [weights, recurrent, bias] = [0, 1, 2].map(|offset| op.optional(first + offset));
    let inputs =
        signed_weights(g, vec![x, weights, recurrent, bias, Some(h), None, aux, aux_weights])?;
    let results = g.node(
        Op::Rnn(Rnn { sequence, activation: activation(function)?, gate_clip: None }),
        &inputs,
    )?;
    op.updates.push((first + 3, results[1]));
    Ok(results[0])
}

/// `x, feature weights [F, I], time weights [F, memory], bias?, state [batch, F * memory]`.
pub fn svdf(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    if g.dtype(op.input(0)?).is_float() {
        op.inputs = signed_weights(g, op.inputs.clone())?;
    }
    let (o, [x, features, over_time], state) =
        (op.options::<SvdfOptions>()?, op.first()?, op.input(4)?);
    let shape = emit!(g, Op::Concat { axis: 0 }, [-1], emit!(g, Op::Shape, over_time)?)?;
    let older = emit!(g, Op::Slice, emit!(g, RESHAPE, state, shape)?, [1], [i64::MAX], [2])?;
    let newest = emit!(g, Op::Unsqueeze, emit!(g, DENSE, g.real(x)?, features)?, [2])?;
    let newest = store(g, newest, &g.spec(state).clone())?;
    let memory = emit!(g, Op::Concat { axis: 2 }, older, newest)?;
    op.updates.push((4, memory));
    let y = compose::svdf_over_time(g, memory, over_time, op.optional(3), o.rank()?.into())?;
    // TFLite's integer kernel ignores the activation that it requires to be a ReLU.
    Ok(vec![if g.dtype(x).is_float() { activate(g, y, o.activation()?)? } else { y }])
}
