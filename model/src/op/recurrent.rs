//! Recurrent layers. Each runs a whole sequence in one direction.
//!
//! `x` is `[time, batch, I]`, and the sequence that comes out `[time, batch, O]`. `U` counts units.
//! An absent state or bias is zeros. The list `lengths` gives each batch entry's number of steps;
//! past it, the sequence holds zeros and the state stands still. With a float `x`, any input that
//! is not of the same type is quantised and stands for its real values.
//!
//! An auxiliary input `aux [time, batch, A]` adds `aux_weights . aux` to each sum. Without such
//! weights, it is ignored going forwards and replaces `x` in reverse.

use serde::{Deserialize, Serialize};

use super::Unary;

/// How a recurrent layer walks its input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sequence {
    /// Sequences in and out are `[batch, time, _]`.
    pub batch_major: bool,
    /// Starts at the last step. Each output still lands at its own time.
    pub reverse: bool,
}

/// `x, W [U, I], R [U, U], bias? [U], h? [batch, U], lengths?, aux?, aux_weights? [U, A]
/// -> sequence, h`, where each step is `h = activation(W x + R h + bias)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Rnn {
    pub sequence: Sequence,
    pub activation: Unary,
    /// Bounds the magnitude of what enters the activation.
    pub gate_clip: Option<f32>,
}

/// `x, W [3U, I], R [3U, U], Wb? [3U], Rb? [3U], h? [batch, U], lengths? -> sequence, h`.
///
/// Rows are in the order update `z`, reset `r`, candidate `n`:
/// ```text
/// z, r = gate(W x + Wb + R h + Rb)
/// n    = candidate(W x + Wb + R (r * h) + Rb)      or, if linear_before_reset,
///        candidate(W x + Wb + r * (R h + Rb))
/// h    = (1 - z) * n + z * h
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Gru {
    pub sequence: Sequence,
    pub gate: Unary,
    pub candidate: Unary,
    pub linear_before_reset: bool,
    /// Bounds the magnitude of what enters each activation.
    pub gate_clip: Option<f32>,
}

/// [`LstmInputs`] `-> sequence, h, c`.
///
/// ```text
/// z = W x + R h + peephole * c + bias              or, with layer normalisation,
///     normalise(W x + R h + peephole * c) * norm + bias
/// i = gate(z_i), or 1 - f without input-gate weights;   f = gate(z_f)
/// c = clip(f * c + i * candidate(z_c))
/// m = gate(z_o) * output(c)                        z_o's peephole sees the new c
/// h = clip(projection m + projection_bias), or m without a projection
/// ```
/// Normalising is over the units, with `1e-8` added to the variance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Lstm {
    pub sequence: Sequence,
    pub gate: Unary,
    pub candidate: Unary,
    pub output: Unary,
    /// Bounds the magnitude of each `z`.
    pub gate_clip: Option<f32>,
    pub cell_clip: Option<f32>,
    pub projection_clip: Option<f32>,
}

/// [`LstmInputs`] `-> sequence, h, c`: an [`Lstm`] with sigmoid and tanh in 16-bit fixed point.
///
/// `x` and `h` are quantised `i8`, and both states are required. Matrices are symmetric `i8`, biases
/// `i32`; `c`, peepholes and norms are symmetric `i16`, and `c`'s scale is a power of two. Without
/// layer normalisation a bias joins `W x`; with it, it is in units of `norm_scale / 1024`. There are
/// no lengths and no auxiliary input. The outputs are quantised as the states are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct IntegerLstm {
    pub sequence: Sequence,
    /// The scale of each gate's 16-bit sum. Activations read `2^-12`, so without layer
    /// normalisation these should be that.
    pub gate_scales: [f32; 4],
    /// With `hidden_zero_point`, how `m` is quantised to `i8`.
    pub hidden_scale: f32,
    pub hidden_zero_point: i32,
    pub cell_clip: Option<f32>,
    /// In units of the projection weights' scale once divided by it.
    pub projection_clip: Option<f32>,
}

/// The inputs of an LSTM by name. Arrays are in the gate order input, forget, cell, output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LstmInputs<T> {
    /// Required.
    pub x: Option<T>,
    /// `[U, I]`. Required, bar the input gate's.
    pub weights: [Option<T>; 4],
    /// `[U, O]`. Present where `weights` are.
    pub recurrent: [Option<T>; 4],
    /// `[U]`, for the input, forget and output gates.
    pub peepholes: [Option<T>; 3],
    /// `[U]`
    pub biases: [Option<T>; 4],
    /// `[O, U]`. Without it, `O = U`.
    pub projection: Option<T>,
    /// `[O]`
    pub projection_bias: Option<T>,
    /// `[batch, O]`
    pub h: Option<T>,
    /// `[batch, U]`
    pub c: Option<T>,
    /// `[U]`. A gate that has one is normalised.
    pub norms: [Option<T>; 4],
    /// `[batch]`
    pub lengths: Option<T>,
    /// `[time, batch, A]`
    pub aux: Option<T>,
    /// `[U, A]`
    pub aux_weights: [Option<T>; 4],
}

impl<T> LstmInputs<T> {
    /// Names a node's inputs; those past the end are absent. The first 20 are in NNAPI's and
    /// TFLite's order.
    pub fn from_list(inputs: impl IntoIterator<Item = Option<T>>) -> Self {
        let mut inputs = inputs.into_iter().fuse();
        let mut next = || inputs.next().flatten();
        Self {
            x: next(),
            weights: std::array::from_fn(|_| next()),
            recurrent: std::array::from_fn(|_| next()),
            peepholes: std::array::from_fn(|_| next()),
            biases: std::array::from_fn(|_| next()),
            projection: next(),
            projection_bias: next(),
            h: next(),
            c: next(),
            norms: std::array::from_fn(|_| next()),
            lengths: next(),
            aux: next(),
            aux_weights: std::array::from_fn(|_| next()),
        }
    }

    /// The inputs in a node's order.
    pub fn into_list(self) -> Vec<Option<T>> {
        let mut list = vec![self.x];
        list.extend(self.weights.into_iter().chain(self.recurrent));
        list.extend(self.peepholes.into_iter().chain(self.biases));
        list.extend([self.projection, self.projection_bias, self.h, self.c]);
        list.extend(self.norms.into_iter().chain([self.lengths, self.aux]).chain(self.aux_weights));
        list
    }
}

impl<T> Default for LstmInputs<T> {
    fn default() -> Self {
        Self::from_list([])
    }
}
