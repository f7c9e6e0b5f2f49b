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


def measure_load(runtime: type[Runtime], model: Model) -> Load:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(load_here, runtime, model).result()


def load_here(runtime: type[Runtime], model: Model) -> Load:
    """Starting the runtime itself is not counted, as starting Burst's server is not."""
    load = runtime().loader(model)
    resident, start = resident_bytes(), time.monotonic_ns()
    session = load()
    cost = Load(time.monotonic_ns() - start, resident_bytes() - resident)
    del session
    return cost


def resident_bytes() -> int:
    totals = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(totals.partition("\nRss:")[2].split()[0])
