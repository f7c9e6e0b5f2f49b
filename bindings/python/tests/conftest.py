import os
import subprocess
import sys
from pathlib import Path

import burst
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Served:
    """A server process on a socket."""

    def __init__(self, socket, command):
        self.socket, self.command = socket, command
        self.start()

    def start(self):
        self.process = subprocess.Popen([sys.executable, *self.command, self.socket])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def open(self, model, **options):
        return burst.InferenceSession(model, socket=self.socket, connect_timeout=30, **options)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*command):
        started.append(Served(tmp_path / f"{len(started)}.sock", command))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def functions(start):
    return start(Path(__file__).with_name("functions.py"))


@pytest.fixture
def files(start, tmp_path):
    """`burst serve`, with the models "double" and "total"."""
    import models

    (tmp_path / "double.onnx").write_bytes(models.DOUBLE)
    (tmp_path / "total.tflite").write_bytes(models.running_total())
    return start(
        "-m", "burst", "serve", tmp_path / "double.onnx", tmp_path / "total.tflite", "--socket"
    )
