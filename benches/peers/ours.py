"""Burst's side, through the `burst` program, and the arithmetic limit that it is held against."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from corpus import Model
from timing import Pace


class CommandError(Exception):
    """A program failed; the text is what it said."""


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise CommandError(done.stderr.strip() or f"{words[0]} ended with {done.returncode}")
    return done.stdout


@dataclass(frozen=True)
class Work:
    """The multiply-adds of one call, and the instruction level that Burst does them at."""

    on_floats: int
    on_integers: int
    level: str


@dataclass(frozen=True)
class Peak:
    """One core's multiply-adds a second."""

    floats: float
    integers: float

    def least_ns(self, work: Work) -> float:
        return 1e9 * (work.on_floats / self.floats + work.on_integers / self.integers)


def measure_peak(level: str) -> Peak | None:
    with TemporaryDirectory() as scratch:
        program = Path(scratch, "peak")
        run("rustc", "-O", "--edition=2024", Path(__file__).with_name("peak.rs"), "-o", program)
        rates = [float(rate) for rate in run(program, level).split()]
    return Peak(*rates) if rates else None


@dataclass(frozen=True)
class Burst:
    program: Path
    client_cpu: int
    server_cpu: int

    def ask(self, subcommand: str, model: Model, *options: str) -> dict[str, Any]:
        inputs = [f"--input={file}" for file in model.files("input")]
        return dict(
            json.loads(run(self.program, subcommand, model.path, "--json", *inputs, *options))
        )

    def work(self, model: Model) -> Work:
        profile = self.ask("inspect", model, "--profile")
        on_integers = sum(
            step["multiply_adds"]
            for step in profile["steps"]
            if re.search(r"-> [iu]\d", step["description"])
        )
        level = profile["instruction_level"]
        return Work(profile["multiply_adds"] - on_integers, on_integers, level)

    def steps_ns(self, model: Model) -> float:
        """The time of the model's steps in process, without copying the caller's memory."""
        steps = self.ask("inspect", model, "--profile")["steps"]
        return sum(s["time_ns"] for s in steps if not re.match("copy (in|out)", s["description"]))

    def bench(self, model: Model, pace: Pace) -> dict[str, Any]:
        options = [f"--pin={self.client_cpu},{self.server_cpu}"]
        options += [f"--seconds={pace.seconds}", f"--warm-up={pace.warm_up}"]
        options += [f"--rate={pace.rate}"] if pace.rate else []
        return self.ask("bench", model, *options)
