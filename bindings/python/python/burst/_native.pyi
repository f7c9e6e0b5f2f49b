import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self

VERSION: str

Address: TypeAlias = Path | tuple[str, list[str], list[str]]
_Feed: TypeAlias = Mapping[str, Any] | Sequence[Any]
_Declared: TypeAlias = tuple[str, DTypeLike, Sequence[int | None] | None]
_Described: TypeAlias = tuple[
    str,
    np.dtype[Any],
    list[int | None] | None,
    list[str],
    tuple[list[float], list[int], int | None] | None,
]

def main(executable: str, leading_args: list[str], args: list[str]) -> int: ...

class Session:
    def run(
        self,
        output_names: Sequence[str | int] | None,
        input_feed: _Feed,
        run_options: Any = None,
        *,
        timeout: float | None = None,
    ) -> list[NDArray[Any]]: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...
    @property
    def stateful(self) -> bool: ...
    @property
    def server_pid(self) -> int | None: ...
    def _open(
        self,
        model: str | Path | bytes,
        address: Address,
        device: str | None,
        timeout: float,
        connect_timeout: float,
    ) -> None: ...
    def _describe(self) -> tuple[list[_Described], list[_Described]]: ...
    def _submit(
        self, output_names: Sequence[str | int] | None, input_feed: _Feed, timeout: float
    ) -> Pending | None: ...

@final
class Pending:
    def poll(self) -> list[NDArray[Any]] | int: ...
    def close(self) -> None: ...

class Binding:
    def __new__(cls, session: Session, timing: bool) -> Self: ...
    def input(self, name: str | int, shape: Sequence[int] | None = None) -> NDArray[Any]: ...
    def output(self, name: str | int, shape: Sequence[int] | None = None) -> NDArray[Any]: ...
    def bind_cpu_input(self, name: str | int, arr_on_cpu: Any) -> None: ...
    def bind_state(self, output: str | int, input: str | int, initial: Any = None) -> None: ...
    def run(self, run_options: Any = None, *, timeout: float | None = None) -> None: ...
    def copy_output(self, name: str | int) -> NDArray[Any]: ...
    def reset(self) -> None: ...
    def _timing(self) -> tuple[float, float] | None: ...

@final
class Server:
    def __new__(cls, allowed_users: list[int], allowed_groups: list[int]) -> Self: ...
    def add(
        self,
        name: str,
        callable: Callable[..., Any],
        inputs: list[_Declared],
        outputs: list[_Declared],
        concurrent: bool,
        batch: tuple[int, float] | None,
    ) -> None: ...
    def start(self, socket: str | os.PathLike[str]) -> None: ...
    def stop(self) -> None: ...

@final
class PrivateServer:
    def __new__(cls, address: Address) -> Self: ...
    def revive(self) -> int | None: ...
