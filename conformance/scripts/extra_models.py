"""Writes models that are not in the corpus, with ONNX Runtime's and LiteRT's outputs.

The MiniLM sentence encoder (Apache-2.0) is downloaded from Hugging Face. The others are built
here, with seeded random weights.
"""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path

import extra_onnx
import extra_tflite
from dice import Dice

MODELS: dict[str, Callable[[Path, Dice], None]] = {
    "minilm_onnx": lambda folder, d: extra_onnx.minilm(folder, d, "model"),
    "minilm_quantized_onnx": lambda folder, d: extra_onnx.minilm(folder, d, "model_quantized"),
    "mlp_batch32_onnx": extra_onnx.mlp,
    "resnet18_onnx": extra_onnx.resnet18,
    "resnet_qdq_onnx": lambda folder, d: extra_onnx.quantized_resnet(folder, d, "QDQ"),
    "resnet_qoperator_onnx": lambda folder, d: extra_onnx.quantized_resnet(folder, d, "QOperator"),
    "yolo_onnx": extra_onnx.yolo,
    "ssd_f32": lambda folder, d: extra_tflite.ssd(folder, d, regular=False),
    "ssd_regular_nms_f32": lambda folder, d: extra_tflite.ssd(folder, d, regular=True),
    "classifier_dynamic_range": extra_tflite.dynamic_range,
    "lstm_int8": lambda folder, d: extra_tflite.integer_lstm(folder, d, plain=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    arguments = parser.parse_args()
    # ONNX Runtime's quantiser gives advice on every model.
    logging.disable(logging.WARNING)
    for name in arguments.only:
        MODELS[name](arguments.folder / name, Dice(0))
    print(f"wrote {len(arguments.only)} models to {arguments.folder}")


if __name__ == "__main__":
    main()
