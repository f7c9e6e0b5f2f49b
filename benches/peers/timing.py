"""Times a Python callable on the schedule that `burst bench` keeps."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

Call = Callable[[], object]


@dataclass(frozen=True)
class Pace:
    warm_up: float
    seconds: float
    rate: float | None
    """Calls a second, or None for back to back."""


def median_ns(call: Call, pace: Pace) -> float:
    gc.disable()
    try:
        latencies(call, pace.warm_up, pace.rate)
        return median(latencies(call, pace.seconds, pace.rate))
    finally:
        gc.enable()


def latencies(call: Call, seconds: float, rate: float | None) -> list[int]:
    clock, found = time.monotonic_ns, []
    beat = clock()
    finish = beat + seconds * 1e9
    while True:
        if rate:
            period = round(1e9 / rate)
            beat += period * max(1, (clock() - beat) // period)
            time.sleep(max(0, beat - clock()) / 1e9)
        start = clock()
        call()
        end = clock()
        found.append(end - start)
        if end >= finish:
            return found
