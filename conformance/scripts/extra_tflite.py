"""TFLite models of the kinds that people convert."""

from pathlib import Path

import numpy as np
import tflite_graph
import tflite_recurrent
from dice import Dice
from flatbuffers import flexbuffers  # type: ignore[import-untyped]
from folders import Array, write_model
from tflite_graph import Graph, Operand, Tensor, options

RELU6 = 3


def write(folder: Path, model: bytes, samples: list[Array]) -> None:
    write_model(folder / "model.tflite", model, tflite_graph.run(model, [[x] for x in samples]))


def conv(g: Graph, d: Dice, x: Tensor, channels: int, kernel: int, **steps: int) -> Tensor:
    weights = d.weights(channels, kernel, kernel, x.shape[3]) * np.float32(1.4)
    settings = options("Conv2D", **({"strideH": 1, "strideW": 1} | steps))
    return g.add("CONV_2D", [x, weights, d.normal(channels, scale=0.1)], settings)


def backbone(g: Graph, d: Dice) -> list[Tensor]:
    """The last feature map of each size of a MobileNet."""
    x = conv(g, d, g.inputs[0], 16, 3, strideH=2, strideW=2, fusedActivationFunction=RELU6)
    levels = {}
    for channels, stride in ((32, 1), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2), (256, 2)):
        settings = options("DepthwiseConv2D", strideH=stride, strideW=stride, depthMultiplier=1)
        settings.fusedActivationFunction = RELU6
        taps, bias = d.normal(1, 3, 3, x.shape[3], scale=0.45), d.normal(x.shape[3], scale=0.1)
        x = g.add("DEPTHWISE_CONV_2D", [x, taps, bias], settings)
        x = levels[x.shape[1]] = conv(g, d, x, channels, 1, fusedActivationFunction=RELU6)
    return list(levels.values())


def ssd(folder: Path, d: Dice, regular: bool) -> None:
    samples, classes = [d.normal(1, 192, 192, 3) for _ in range(3)], 20
    g = Graph(samples[0])
    levels, ratios = backbone(g, d)[-2:], (1.0, 2.0, 0.5)
    anchors = [
        [(row + 0.5) / n, (column + 0.5) / n, 2.5 / n / ratio**0.5, 2.5 / n * ratio**0.5]
        for n in (x.shape[1] for x in levels)
        for row, column in np.ndindex(n, n)
        for ratio in ratios
    ]

    def head(width: int) -> Tensor:
        maps = [conv(g, d, x, len(ratios) * width, 1) for x in levels]
        rows = [g.move("RESHAPE", [x, [1, -1, width]]) for x in maps]
        return g.move("CONCATENATION", rows, options("Concatenation", axis=1))

    settings = {
        "max_detections": 10,
        "max_classes_per_detection": 1,
        "detections_per_class": 3,
        "use_regular_nms": regular,
        "nms_score_threshold": 0.3,
        "nms_iou_threshold": 0.5,
        "num_classes": classes,
        "y_scale": 10.0,
        "x_scale": 10.0,
        "h_scale": 5.0,
        "w_scale": 5.0,
    }
    operands: list[Operand] = [
        head(4),
        g.add("LOGISTIC", [head(classes + 1)]),
        np.array(anchors, np.float32),
    ]
    custom = bytes(flexbuffers.Dumps(settings))
    outputs = g.add_many("TFLite_Detection_PostProcess", operands, custom, ["float32"] * 4)
    write(folder, g.model(outputs)[0], samples)


def dynamic_range(folder: Path, d: Dice) -> None:
    samples = [d.normal(1, 96, 96, 3) for _ in range(3)]
    g = Graph(samples[0])
    x = g.add("MEAN", [backbone(g, d)[-1], [1, 2]], options("Reducer"))
    for units in (128, 10):
        settings = options("FullyConnected", asymmetricQuantizeInputs=True)
        x = g.add("FULLY_CONNECTED", [x, d.weights(units, x.shape[1]), d.normal(units)], settings)
    write(folder, g.model([x], "dynamic")[0], samples)


def integer_lstm(folder: Path, d: Dice, plain: bool) -> None:
    """One fused layer, with a random choice of its optional parts unless `plain`."""
    samples = [d.normal(1, 28, 40) for _ in range(8)]
    g, x = Graph(samples[0]), Tensor(samples[0]).by_range("int8")
    tflite_recurrent.lstm(g, d, g.inputs[0], 64, plain)
    operator = tflite_recurrent.integer_lstm(g.operators[0], x)
    model = tflite_graph.serialize([operator], [x], operator.outputs)
    stream = tflite_graph.run(model, [[x.stored(sample)] for sample in samples])
    write_model(folder / "model.tflite", model, stream[:1], stream)
