"""Model folders: model.tflite or model.onnx, with case0/input_N.npy and case0/output_N.npy."""

from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Model:
    path: Path

    @property
    def name(self) -> str:
        return self.path.parent.name

    def files(self, role: str) -> list[Path]:
        """The first case's files of one role, "input" or "output"."""
        numbered = (self.path.parent / "case0" / f"{role}_{index}.npy" for index in count())
        return list(takewhile(Path.is_file, numbered))

    def tensors(self, role: str) -> list[Array]:
        return [np.load(file) for file in self.files(role)]


def find_models(directory: Path, parts_of_names: list[str]) -> list[Model]:
    paths = [*directory.glob("*/model.tflite"), *directory.glob("*/model.onnx")]
    models = [Model(path.absolute()) for path in sorted(paths)]
    return [m for m in models if any(part in m.name for part in parts_of_names or [""])]
