"""What it costs a peer to load a model and give its first answer, in a fresh process."""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from corpus import Model
from runtimes import Runtime


@dataclass(frozen=True)
class Load:
    ns: float
    resident_bytes: float
    anonymous_bytes: float


def measure_load(runtime: type[Runtime], model: Model) -> Load:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(load_here, runtime, model).result()


def load_here(runtime: type[Runtime], model: Model) -> Load:
    """Starting the runtime itself is not counted, as starting Burst's server is not."""
    load = runtime().loader(model)
    before, start = resident_bytes(), time.monotonic_ns()
    session = load()
    ns = time.monotonic_ns() - start
    cost = Load(ns, *(now - then for now, then in zip(resident_bytes(), before, strict=True)))
    del session
    return cost


def resident_bytes() -> list[int]:
    """All, and the anonymous part."""
    totals = Path("/proc/self/smaps_rollup").read_text()
    return [1024 * int(totals.partition(f"\n{f}:")[2].split()[0]) for f in ("Rss", "Anonymous")]
