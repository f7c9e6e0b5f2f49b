"""ONNX models of the kinds that people export."""

from pathlib import Path

import numpy as np
import onnx_graph
from dice import Dice
from folders import Array, write_model
from huggingface_hub import hf_hub_download
from onnx_graph import Graph, Value


def write(folder: Path, model: bytes, calls: list[list[Array]], tolerance: float = 2e-5) -> None:
    cases = onnx_graph.run(model, calls)
    write_model(folder / "model.onnx", model, cases, tolerance={"float": tolerance})


def minilm(folder: Path, d: Dice, file_stem: str) -> None:
    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file_stem}.onnx")).read_bytes()
    calls = []
    for batch, length in ((1, 16), (1, 1), (2, 37), (1, 128)):
        tokens, mask = d.indices([batch, length], 1000, 29999), np.ones((batch, length), np.int64)
        mask[1:, length // 2 :] = 0
        calls.append([tokens, mask, np.zeros_like(mask)])
    # The quantised encoder rounds its activations 24 times, so a last-bit difference grows:
    # ONNX Runtime differs from itself by 0.033 on these calls when its optimisations are on.
    write(folder, model, calls, 0.07 if "quantized" in file_stem else 2e-5)


def mlp(folder: Path, d: Dice) -> None:
    g, calls = Graph(17), [[d.normal(32, 256)] for _ in range(2)]
    x = g.input(calls[0][0])
    for units in (512, 512, 256):
        x = g.add("Relu", dense(g, d, x, units))
    write(folder, g.model([dense(g, d, x, 16)]), calls)


def dense(g: Graph, d: Dice, x: Value, units: int) -> Value:
    return g.add("Gemm", x, d.weights(units, x.shape[1]), d.normal(units, scale=0.1), transB=1)


def conv(g: Graph, d: Dice, x: Value, channels: int, kernel: int, stride: int = 1) -> Value:
    weights = d.weights(channels, x.shape[1], kernel, kernel) * np.float32(1.4)
    bias = d.normal(channels, scale=0.1)
    return g.add("Conv", x, weights, bias, strides=[stride] * 2, pads=[kernel // 2] * 4)


def resnet(d: Dice, image: Array, widths: list[int], normalized: bool) -> bytes:
    g = Graph(17)

    def layer(x: Value, channels: int, kernel: int, stride: int) -> Value:
        y = conv(g, d, x, channels, kernel, stride)
        bias, mean = d.normal(channels, scale=0.1), d.normal(channels, scale=0.1)
        statistics = d.positive(channels) * np.float32(0.7), bias, mean, d.positive(channels)
        return g.add("BatchNormalization", y, *statistics) if normalized else y

    x = g.add("Relu", layer(g.input(image), widths[0], 7, 2))
    x = g.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels in widths:
        stride = 1 if channels == x.shape[1] else 2
        y = layer(g.add("Relu", layer(x, channels, 3, stride)), channels, 3, 1)
        x = g.add("Relu", g.add("Add", y, x if stride == 1 else layer(x, channels, 1, 2)))
    return g.model([dense(g, d, g.add("Flatten", g.add("GlobalAveragePool", x)), 1000)])


def resnet18(folder: Path, d: Dice) -> None:
    image = d.normal(1, 3, 224, 224)
    write(folder, resnet(d, image, [64, 64, 128, 128, 256, 256, 512, 512], True), [[image]])


def quantized_resnet(folder: Path, d: Dice, form: str) -> None:
    calls = [[d.normal(1, 3, 96, 96)] for _ in range(2)]
    model = resnet(d, calls[0][0], [32, 64, 128], False)
    # Three steps of the output's quantisation, each at most 2/255 of its largest magnitude.
    write(folder, onnx_graph.quantized(model, calls, form, False, True), calls, 3 * 2 / 255)


def yolo(folder: Path, d: Dice) -> None:
    """Split-and-join blocks, pyramid pooling, a feature pyramid, box decoding and suppression."""
    g, calls, classes, bins = Graph(17), [[d.normal(1, 3, 320, 320)] for _ in range(2)], 20, 16

    def layer(x: Value, channels: int, kernel: int, stride: int = 1) -> Value:
        y = conv(g, d, x, channels, kernel, stride)
        return g.add("Mul", y, g.add("Sigmoid", y))

    def block(x: Value, channels: int) -> Value:
        half = channels // 2
        parts = g.add_many("Split", 2, layer(x, channels, 1), [half, half], axis=1)
        parts.append(g.add("Add", parts[1], layer(layer(parts[1], half, 3), half, 3)))
        return layer(g.add("Concat", *parts, axis=1), channels, 1)

    x, levels = layer(g.input(calls[0][0]), 16, 3, 2), []
    for channels in (32, 64, 128, 256):
        x = block(layer(x, channels, 3, 2), channels)
        levels.append(x)
    pyramid = [layer(x, 128, 1)]
    for _ in range(3):
        pyramid.append(g.add("MaxPool", pyramid[-1], kernel_shape=[5, 5], pads=[2] * 4))
    features = [layer(g.add("Concat", *pyramid, axis=1), 256, 1)]
    for level in levels[2:0:-1]:
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        doubled = g.add("Resize", features[-1], None, np.array([1, 1, 2, 2], np.float32), **nearest)
        features.append(block(g.add("Concat", doubled, level, axis=1), level.shape[1]))

    heads, centres, strides = [], [], []
    for x in features:
        head, cells = conv(g, d, layer(x, 64, 3), 4 * bins + classes, 1), x.shape[2]
        heads.append(g.add("Reshape", head, [1, 4 * bins + classes, -1]))
        centres.append(
            np.indices((cells, cells), np.float32)[::-1].reshape(2, -1) + np.float32(0.5)
        )
        strides.append(np.full(cells * cells, 320 / cells, np.float32))
    joined = g.add("Concat", *heads, axis=2)
    sides, logits = g.add_many("Split", 2, joined, [4 * bins, classes], axis=1)
    sides = g.add("Transpose", g.add("Reshape", sides, [1, 4, bins, -1]), perm=[0, 2, 1, 3])
    expectation = np.arange(bins, dtype=np.float32).reshape(1, bins, 1, 1)
    sides = g.add("Conv", g.add("Softmax", sides, axis=1), expectation)
    before, after = g.add_many("Split", 2, g.add("Reshape", sides, [1, 4, -1]), [2, 2], axis=1)
    centre = np.concatenate(centres, axis=1)
    corners = g.add("Concat", g.add("Sub", centre, before), g.add("Add", centre, after), axis=1)
    boxes = g.add("Transpose", g.add("Mul", corners, np.concatenate(strides)), perm=[0, 2, 1])
    scores = g.add("Sigmoid", logits)
    thresholds = np.array([0.45], np.float32), np.array([0.5], np.float32)
    kept = g.add("NonMaxSuppression", boxes, scores, [3], *thresholds)
    write(folder, g.model([boxes, scores, kept]), calls)
