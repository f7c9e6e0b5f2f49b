import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import burst
import numpy as np
import pytest
from numpy.testing import assert_array_equal

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ROWS = {"x": (np.float32, [None, 3])}


def test_results_in_every_form(functions):
    assert_array_equal(functions.open("double").run(None, {"x": X})[0], 2 * X, strict=True)
    for x in (X, X[:1]):
        assert_array_equal(functions.open("bounds").run(None, {"x": x}), [x - 1, x + 1])
    session = functions.open("count_to")
    for count in (0, 5, 1_000_000, 1_000_000, 3):
        assert_array_equal(session.run(None, [count])[0], np.arange(count))


def test_a_failure_reaches_its_caller_alone(functions):
    session = functions.open("misbehave")
    for case, (kind, message) in enumerate(
        [
            (burst.BurstError, "KeyError: 'no such camera'"),
            (burst.InvalidArgument, "too dark"),
            (burst.BurstError, r'result is wrong: tensor "y" must be float32.*, not float64'),
            (burst.BurstError, "1 output.*gave 0"),
            (burst.BurstError, "read-only"),
            (burst.BurstError, "SystemExit"),
        ]
    ):
        with pytest.raises(kind, match=message):
            session.run(None, [case])
        assert_array_equal(session.run(None, [-1])[0], np.ones((2, 3)))


def test_a_kept_array_outlives_its_client(functions):
    with functions.open("keep") as session:
        session.run(None, [X])
    time.sleep(0.1)
    assert_array_equal(functions.open("keep").run(None, [-X])[0], X)


def test_thread_locals_last_between_calls(functions):
    session = functions.open("count_on_thread")
    assert [session.run(None, [X])[0] for _ in range(3)] == [1, 2, 3]


def test_calls_overlap_only_if_declared_concurrent(functions):
    alone, together = functions.open("overlap"), functions.open("meet")
    with ThreadPoolExecutor(3) as pool:
        assert not any(pool.map(lambda _: alone.run(None, [X])[0], range(60)))
        assert_array_equal(list(pool.map(lambda _: together.run(None, [X])[0], range(3))), [X] * 3)


def test_calls_are_batched_and_a_bad_one_fails_alone(functions):
    def client(number):
        session, x, sizes = functions.open("batched"), X[:1] + number, []
        for _ in range(30):
            if number < 0:
                with pytest.raises(burst.BurstError, match="negative"):
                    session.run(None, [x])
            else:
                y, size = session.run(None, [x])
                assert_array_equal(y, 2 * x)
                sizes.append(size.item())
        return max(sizes, default=0)

    with ThreadPoolExecutor(6) as pool:
        assert 1 < max(pool.map(client, range(6))) <= 8
        list(pool.map(client, range(-1, 5)))


def test_sigterm_is_a_clean_stop(functions):
    session = functions.open("double")
    session.run(None, [X])
    functions.process.terminate()
    assert functions.process.wait(20) == 0
    assert not functions.socket.exists()


def test_a_server_in_the_callers_process_with_forked_children(tmp_path):
    socket = tmp_path / "own.sock"
    server = burst.Server(socket)
    server.add(np.negative, inputs=ROWS, outputs=ROWS)
    with server:
        with pytest.raises(burst.BurstError, match="already listening"):
            burst.Server(socket).start()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        session = burst.InferenceSession("negative", socket=socket)
        assert_array_equal(session.run(None, [X])[0], -X)
    child.join(0.2)
    assert child.is_alive() and not socket.exists()
    child.kill()
    with pytest.raises(burst.BurstError, match="closed"):
        server.start()


def test_bad_declarations_are_named(tmp_path):
    server = burst.Server(tmp_path / "unused.sock")
    with pytest.raises(burst.InvalidArgument, match="complex64"):
        server.add(abs, inputs={"x": (np.complex64, [1])}, outputs=ROWS)
    with pytest.raises(burst.InvalidArgument, match="free leading dimension"):
        server.add(abs, inputs={"x": ("float32", [1])}, outputs=ROWS, batching=burst.Batching())
