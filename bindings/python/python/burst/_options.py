"""ONNX Runtime's options, and what they mean for a private server."""

import enum
import importlib.util
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import InvalidArgument

CPU = "CPUExecutionProvider"
ONNX_RUNTIME = "onnxruntime"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
Honoured = dict[str, dict[str, str]]


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted for compatibility: Burst always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted for compatibility: Burst runs one operation at a time."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """Takes any of ONNX Runtime's settings. Only `intra_op_num_threads` has an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = 2
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Has no effect: these entries tune ONNX Runtime's own engine."""


class RunOptions:
    """Setting `terminate` ends the calls that were given this object."""

    terminate: bool = False


def get_available_providers() -> list[str]:
    """The providers that Burst's own engine stands in for."""
    return [CPU]


def honoured_providers(
    providers: Providers | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    starts_onnx_runtime: bool,
) -> Honoured:
    """Warns of each provider, and each provider's options, that will not be used."""
    if provider_options is not None and len(provider_options) != len(providers or ()):
        raise InvalidArgument("provider_options needs one entry for each provider")
    honoured: Honoured = {}
    for index, entry in enumerate(providers or ()):
        name, options = (entry, {}) if isinstance(entry, str) else entry
        options = {**options, **(provider_options[index] if provider_options else {})}
        if name == CPU:
            honoured[name] = {}
            if options:
                warnings.warn(f"the options of {name!r} will not be used", stacklevel=3)
        elif starts_onnx_runtime:
            honoured[name] = {str(key): str(value) for key, value in options.items()}
        else:
            warnings.warn(
                f"{name!r} will not be used: it needs a server that runs ONNX Runtime with it, "
                f"such as a private one with device={ONNX_RUNTIME!r}",
                stacklevel=3,
            )
    return honoured or {CPU: {}}


def server_options(sess_options: Any, device: str | None, providers: Honoured) -> list[str]:
    """What follows `burst serve --private`."""
    threads = getattr(sess_options, "intra_op_num_threads", 0)
    options = [f"--threads={threads}"] if threads > 0 else []
    if device == ONNX_RUNTIME:
        options += [f"--onnxruntime={_onnx_runtime_library()}"]
        for name, its in providers.items():
            options += [f"--provider={name}"]
            options += [f"--provider-option={name}.{key}={value}" for key, value in its.items()]
    return options


def _onnx_runtime_library() -> str | Path:
    if named := os.environ.get("BURST_ONNXRUNTIME"):
        return named
    package = importlib.util.find_spec(ONNX_RUNTIME)
    for folder in (package and package.submodule_search_locations) or ():
        for library in Path(folder).glob("capi/libonnxruntime.so*"):
            return library
    raise InvalidArgument(
        "ONNX Runtime was not found: install the onnxruntime package, or set BURST_ONNXRUNTIME"
    )
