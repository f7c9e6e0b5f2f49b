"""TFLite's recurrent operators, with random weights."""

from dataclasses import replace

import numpy as np
from dice import Dice, require
from tflite_graph import Graph, Operand, Operator, Tensor, options

TANH = 4


def state(*shape: int) -> Tensor:
    return Tensor(np.zeros(shape, np.float32), variable=True)


def lstm_operands(
    d: Dice, width: int, batch: int, units: int, plain: bool = False
) -> tuple[list[Operand], list[Operand], list[Operand]]:
    """The 17 weights, 2 states and 4 norms of an LSTM, with its optional parts unless `plain`."""
    coupled, peepholes, projected, normalized = (d.chance(0 if plain else 0.4) for _ in range(4))
    size = d.between(1, units) if projected else units

    def gates(*shape: int, count: int = 4, present: bool = True) -> list[Operand]:
        given = [present and not (coupled and gate == 0) for gate in range(count)]
        return [d.normal(*shape, scale=0.7 * shape[-1] ** -0.5) if g else None for g in given]

    weights = [
        *gates(units, width),
        *gates(units, size),
        *gates(units, count=3, present=peepholes),
        *gates(units),
        d.weights(size, units) if projected else None,
        d.normal(size, scale=0.1) if projected and d.chance() else None,
    ]
    return weights, [state(batch, size), state(batch, units)], gates(units, present=normalized)


def lstm(g: Graph, d: Dice, x: Tensor, units: int, plain: bool = False) -> Tensor:
    """On a sequence if `x` has rank 3."""
    time_major = x.rank == 3 and not plain and d.chance()
    weights, states, norms = lstm_operands(d, x.shape[-1], x.shape[time_major], units, plain)
    shared = {"fusedActivationFunction": TANH, "cellClip": 10.0 if plain else d.pick([0.0, 0.8])}
    if x.rank == 2:
        return g.add("LSTM", [x, *weights, *states, *norms], options("LSTM", **shared))
    settings = options("UnidirectionalSequenceLSTM", timeMajor=time_major, **shared)
    return g.add("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *weights, *states, *norms], settings)


def integer_lstm(operator: Operator, x: Tensor) -> Operator:
    """The 8-bit form of a float LSTM, which reads `x`."""
    y, inputs = operator.outputs[0].quantized("int8", 1 / 64, -3), list(operator.inputs)
    normalized = inputs[21] is not None
    for position, tensor in enumerate(operator.inputs):
        if tensor and (1 <= position <= 8 or position == 16):
            inputs[position] = tensor.symmetric()
        elif tensor and (9 <= position <= 11 or position >= 20):
            inputs[position] = tensor.symmetric("int16")
    hidden = Tensor(np.zeros(0, np.int8), scales=[1 / 128])
    if not inputs[16]:
        hidden = replace(y, sample=hidden.sample)
    # The scale of each bias is that of the product which it joins.
    joins = {12 + g: (20 + g, 2**-10) if normalized else (1 + g, x.scales[0]) for g in range(4)}
    for position, (partner, factor) in (joins | {17: (16, hidden.scales[0])}).items():
        if (bias := inputs[position]) and (weights := inputs[partner]):
            inputs[position] = bias.quantized("int32", weights.scales[0] * factor)
    h, c = inputs[18:20]
    assert h and c
    inputs[0], inputs[18] = x, h.quantized("int8", y.scales, y.zero_point)
    inputs[19] = c.quantized("int16", 2**-11)
    sums = [Tensor(np.zeros(0, np.int16), scales=[2**-12]) for _ in range(4)]
    return replace(operator, inputs=inputs, outputs=[y], intermediates=[*sums, hidden])


def rnn_operands(d: Dice, width: int, batch: int, units: int) -> list[Operand]:
    recurrent = d.weights(units, units) / np.float32(2)
    return [d.weights(units, width), recurrent, d.normal(units), state(batch, units)]


def rnn(g: Graph, d: Dice, x: Tensor, units: int) -> Tensor:
    time_major, activation = x.rank == 3 and d.chance(), d.pick([1, TANH])
    operands = [x, *rnn_operands(d, x.shape[-1], x.shape[time_major], units)]
    if x.rank == 2:
        return g.add("RNN", operands, options("RNN", fusedActivationFunction=activation))
    settings = options("SequenceRNN", timeMajor=time_major, fusedActivationFunction=activation)
    return g.add("UNIDIRECTIONAL_SEQUENCE_RNN", operands, settings)


def bidirectional(g: Graph, d: Dice, x: Tensor, units: int) -> Tensor:
    time_major, merged, kind = d.chance(), d.chance(), d.pick(["RNN", "LSTM"])
    sizes = (x.shape[-1], x.shape[time_major], units)
    if kind == "RNN":
        operands = [*rnn_operands(d, *sizes), *rnn_operands(d, *sizes), *[None] * 3]
    else:
        sides = [lstm_operands(d, *sizes) for _ in range(2)]
        # LiteRT's merged batch-major results vary from run to run.
        require(time_major or not merged)
        # LiteRT needs both directions to give as many outputs.
        require(all(weights[15] is None for weights, _, _ in sides))
        operands = [*sides[0][0], *sides[1][0], *sides[0][1], *sides[1][1], *[None] * 9]
    settings = options(f"BidirectionalSequence{kind}", timeMajor=time_major, mergeOutputs=merged)
    settings.fusedActivationFunction = TANH
    dtypes = ["float32"] * (2 - merged)
    return g.add_many(f"BIDIRECTIONAL_SEQUENCE_{kind}", [x, *operands], settings, dtypes)[-1]


def svdf(g: Graph, d: Dice, x: Tensor, units: int) -> Tensor:
    rank, memory = d.between(1, 3), d.between(1, 5)
    weights = [d.weights(units * rank, x.shape[1]), d.weights(units * rank, memory)]
    operands: list[Operand] = [
        x,
        *weights,
        d.normal(units),
        state(x.shape[0], memory * units * rank),
    ]
    return g.add("SVDF", operands, options("SVDF", rank=rank, fusedActivationFunction=1))
