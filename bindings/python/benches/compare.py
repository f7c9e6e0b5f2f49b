"""Times calls from Python beside ONNX Runtime, LiteRT and multiprocessing.Pipe.

Contestants take turns in short rounds. A time is the median round's mean, and a ratio is the
median of the rounds' ratios. MODELS holds folders with model.onnx or model.tflite and case0/.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import burst
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rounds = dict[str, list[float]]

ROUNDS, ROUND_SECONDS = 15, 0.03
CLIENTS, WIDTH = 64, 512


def race(contestants: dict[str, Callable[[], object]]) -> Rounds:
    """Microseconds a call, for each contestant and round."""
    counts = {}
    for name, call in contestants.items():
        timeit.timeit(call, number=5)
        counts[name] = max(3, round(ROUND_SECONDS * 20 / timeit.timeit(call, number=20)))
    rounds: Rounds = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, call in contestants.items():
            # Lets the last contestant's threads stop polling, and this one's wake.
            time.sleep(0.002)
            timeit.timeit(call, number=max(1, counts[name] // 10))
            rounds[name].append(timeit.timeit(call, number=counts[name]) / counts[name] * 1e6)
    return rounds


def ratio(rounds: Rounds, top: str, bottom: str) -> float:
    return statistics.median(a / b for a, b in zip(rounds[top], rounds[bottom], strict=True))


def show(title: str, rounds: Rounds, unit: str, *pairs: tuple[str, str]) -> None:
    figures = [f"{name} {statistics.median(each):.2f} {unit}" for name, each in rounds.items()]
    figures += [f"{top} / {bottom} = {ratio(rounds, top, bottom):.2f}" for top, bottom in pairs]
    print(f"{title}: {', '.join(figures)}", flush=True)


def case(model: Path) -> list[Array]:
    return [np.load(file) for file in sorted(model.parent.glob("case0/input_*.npy"))]


def foldable(model: Path) -> bytes:
    """Without the weights among its inputs, where ONNX Runtime would not take them as constants."""
    from onnx import load

    proto = load(model)
    weights = {weight.name for weight in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    # Older versions of the format require them there, and fold them all the same.
    if proto.ir_version >= 4:
        del proto.graph.input[:]
        proto.graph.input.extend(inputs)
    return bytes(proto.SerializeToString())


def against_onnx_runtime(model: Path, threads: int) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its idle threads would otherwise spin through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    theirs = onnxruntime.InferenceSession(foldable(model), options, ["CPUExecutionProvider"])
    with burst.InferenceSession(model, options) as ours:
        feed = dict(zip([port.name for port in ours.get_inputs()], case(model), strict=True))
        for got, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)
        rounds = race({"ORT": lambda: theirs.run(None, feed), "run": lambda: ours.run(None, feed)})
    show(model.parent.name, rounds, "us", ("ORT", "run"))
    return ratio(rounds, "ORT", "run")


def onnx(arguments: argparse.Namespace) -> None:
    models = sorted(arguments.models.glob("*/model.onnx"))
    ratios = [against_onnx_runtime(model, arguments.threads) for model in models]
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


def litert(arguments: argparse.Namespace) -> None:
    from ai_edge_litert.interpreter import Interpreter

    model = arguments.models / arguments.small / "model.tflite"
    (x,) = case(model)
    interpreter = Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    source = interpreter.get_input_details()[0]["index"]
    target = interpreter.get_output_details()[0]["index"]
    session = burst.InferenceSession(model)
    feed, binding = {session.get_inputs()[0].name: x}, session.io_binding()
    bound_input, bound_output = binding.input(0), binding.output(0)

    def theirs() -> Any:
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return interpreter.get_tensor(target)

    def bound() -> Array:
        bound_input[...] = x
        binding.run()
        return bound_output

    np.testing.assert_allclose(bound(), theirs(), atol=1e-5)
    rounds = race({"LiteRT": theirs, "bound": bound, "run": lambda: session.run(None, feed)})
    show(arguments.small, rounds, "us", ("LiteRT", "bound"), ("run", "bound"))


@contextmanager
def process(target: Callable[..., None], *arguments: object) -> Iterator[None]:
    child = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    child.start()
    try:
        yield
    finally:
        child.terminate()
        child.join()


def add_one(x: Array) -> Array:
    return x + np.float32(1)


def serve_pipe(pipe: Connection) -> None:
    while True:
        pipe.send(add_one(pipe.recv()))


def serve_add_one(socket: Path) -> None:
    tensor = (np.float32, [64])
    burst.serve(add_one, socket=socket, inputs={"x": tensor}, outputs={"y": tensor})


def pipe(arguments: argparse.Namespace) -> None:
    near, far = multiprocessing.Pipe()
    with process(serve_pipe, far), process(serve_add_one, arguments.socket):
        session = burst.InferenceSession("add_one", socket=arguments.socket)
        x = np.arange(64, dtype=np.float32)

        def theirs() -> Any:
            near.send(x)
            return near.recv()

        np.testing.assert_array_equal(session.run(None, {"x": x})[0], theirs())
        rounds = race({"Pipe": theirs, "run": lambda: session.run(None, {"x": x})})
    show("a function of 256 bytes", rounds, "us", ("Pipe", "run"))


def serve_layer(socket: Path) -> None:
    weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)
    server, rows = burst.Server(socket), (np.float32, [None, WIDTH])
    for name, batching in [("alone", None), ("batched", burst.Batching())]:
        server.add(
            lambda x: x @ weights,
            name=name,
            inputs={"x": rows},
            outputs={"y": rows},
            batching=batching,
        )
    server.serve_forever()


def call_layer(socket: Path, orders: Connection) -> None:
    sessions = {name: burst.InferenceSession(name, socket=socket) for name in ("alone", "batched")}
    feed = {"x": np.ones((1, WIDTH), np.float32)}
    for session in sessions.values():
        session.run(None, feed)
    calls = 0
    while True:
        orders.send(calls)
        name, start, end = orders.recv()
        calls = 0
        while (now := time.monotonic()) < end:
            sessions[name].run(None, feed)
            calls += now >= start


def batching(arguments: argparse.Namespace) -> None:
    pipes, seconds = [multiprocessing.Pipe() for _ in range(CLIENTS)], 0.4
    rounds: Rounds = {"alone": [], "batched": []}
    with ExitStack() as stack:
        stack.enter_context(process(serve_layer, arguments.socket))
        for near, far in pipes:
            stack.enter_context(process(call_layer, arguments.socket, far))
            near.recv()
        for name in list(rounds) * 5:
            start = time.monotonic() + 0.15
            for near, _ in pipes:
                near.send((name, start, start + seconds))
            rounds[name].append(sum(near.recv() for near, _ in pipes) / seconds / 1000)
    show(f"{CLIENTS} clients of one layer", rounds, "thousand calls/s", ("batched", "alone"))


def main() -> None:
    parts = {part.__name__: part for part in (onnx, litert, pipe, batching)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="MODELS")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--small", default="hand_sign_mlp_f32", help="the model for LiteRT")
    parser.add_argument("--threads", type=int, default=1, help="for both engines")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        arguments.socket = Path(folder, "bench.sock")
        for name in arguments.only:
            parts[name](arguments)


if __name__ == "__main__":
    main()
