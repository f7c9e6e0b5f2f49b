"""A server of Python functions, on the socket that the argument names."""

import sys
import threading
import time

import burst
import numpy as np

server = burst.Server(sys.argv[1])
ROWS = (np.float32, [None, 3])
kept, running, local = [], [], threading.local()
meeting = threading.Barrier(3)


def served(inputs=None, outputs=None, **options):
    def add(function):
        server.add(
            function, inputs=inputs or {"x": ROWS}, outputs=outputs or {"y": ROWS}, **options
        )

    return add


@served()
def double(x):
    return 2 * x


@served({"seconds": (np.float64, [])}, {"seconds": (np.float64, [])}, concurrent=True)
def sleep(seconds):
    time.sleep(float(seconds))
    return seconds


@served({"case": (np.int64, [])})
def misbehave(case):
    match int(case):
        case 0:
            raise KeyError("no such camera")
        case 1:
            raise burst.InvalidArgument("too dark")
        case 2:
            return np.zeros((1, 3), np.float64)
        case 3:
            return None
        case 4:
            case[...] = 0
        case 5:
            sys.exit(3)
    return np.ones((3, 2), np.float32).T


@served(outputs={"low": ROWS, "high": ROWS})
def bounds(x):
    return {"high": x + 1, "low": x - 1} if len(x) > 1 else (x - 1, x + 1)


@served()
def keep(x):
    kept.append(x)
    return kept[0]


@served({"count": (np.int64, [])}, {"y": (np.int32, [None])})
def count_to(count):
    return np.arange(count, dtype=np.int32)


@served(outputs={"calls": (np.int64, [])})
def count_on_thread(x):
    local.calls = getattr(local, "calls", 0) + 1
    return local.calls


@served(outputs={"others": (np.int64, [])})
def overlap(x):
    running.append(None)
    time.sleep(0.002)
    running.pop()
    return len(running)


@served(concurrent=True)
def meet(x):
    meeting.wait(20)
    return x


@served(outputs={"y": ROWS, "size": (np.int64, [None])}, batching=burst.Batching(8, 0.05))
def batched(x):
    if (x < 0).any():
        raise ValueError("negative")
    time.sleep(0.002)
    return 2 * x, np.full(len(x), len(x))


server.serve_forever()
