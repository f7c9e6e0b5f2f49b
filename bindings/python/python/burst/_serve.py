"""Python functions as models."""

import atexit
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from . import _native
from .errors import BurstError

if TYPE_CHECKING:
    from typing_extensions import Self

Tensors = Mapping[str, tuple[DTypeLike, Sequence[int | None] | None]]
"""For each name, a type and a shape. None is a free dimension, or a free rank."""


@dataclass(frozen=True)
class Batching:
    """Joins different clients' calls along the first axis, which every tensor must leave free."""

    max_size: int = 32
    """The most rows in a batch."""
    max_delay: float = 0.001
    """The most seconds that a call waits for others. A lone client does not wait."""


class Server:
    """Serves functions on a Unix socket, from threads of this process, until it is closed.

    Only this user may connect, unless the ids of other users or groups are given.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str],
        *,
        allow_users: Iterable[int] = (),
        allow_groups: Iterable[int] = (),
    ) -> None:
        self._socket = socket
        self._started = False
        self._server = _native.Server(list(allow_users), list(allow_groups))

    def add(
        self,
        function: Callable[..., Any],
        *,
        inputs: Tensors,
        outputs: Tensors,
        name: str | None = None,
        concurrent: bool = False,
        batching: Batching | None = None,
    ) -> None:
        """Serves `function`, by its own name unless given another.

        It gets one read-only array for each input, in order. It returns an array, a tuple of them
        in order, or a dict of them by name. Its calls overlap only if it is `concurrent`.
        """
        if not callable(function):
            raise TypeError(f"{function!r} is not callable")
        self._server.add(
            getattr(function, "__name__", type(function).__name__) if name is None else name,
            function,
            [(key, *declared) for key, declared in inputs.items()],
            [(key, *declared) for key, declared in outputs.items()],
            concurrent,
            (batching.max_size, batching.max_delay) if batching else None,
        )

    def start(self) -> None:
        """Starts listening, and returns. Functions can still be added or replaced."""
        if self._started:
            raise BurstError("the server is running or closed; a server starts only once")
        self._server.start(self._socket)
        self._started = True
        atexit.register(self.close)

    def close(self) -> None:
        """Lets the calls in progress finish, hangs up, and removes the socket file."""
        self._server.stop()
        atexit.unregister(self.close)

    def serve_forever(self) -> None:
        """Starts, waits for Ctrl-C or SIGTERM, and closes. Call it on the main thread."""
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with self:
                # A signal that another thread receives does not end a wait without a limit.
                while True:
                    time.sleep(0.05)
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGTERM, previous)

    def __enter__(self) -> "Self":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    function: Callable[..., Any],
    *,
    socket: str | os.PathLike[str],
    inputs: Tensors,
    outputs: Tensors,
    name: str | None = None,
    concurrent: bool = False,
    batching: Batching | None = None,
) -> None:
    """Serves one function until Ctrl-C or SIGTERM. See `Server.add`."""
    server = Server(socket)
    server.add(
        function,
        inputs=inputs,
        outputs=outputs,
        name=name,
        concurrent=concurrent,
        batching=batching,
    )
    server.serve_forever()


def log_failure(error: BaseException) -> None:
    logging.getLogger("burst").error("a served function raised an exception", exc_info=error)
