"""The peers: each in this process, on one thread, with its inputs and outputs already in place.

A peer's time is that of `Session.call` less that of `Runtime.idle`, which takes the same way through
Python and then does nothing. ONNX Runtime and OpenVINO are called through their C interfaces, and
their idle call is to a trivial C function. LiteRT's wheel does not export its interpreter's C
interface, so its idle call invokes a model with no operations.
"""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from corpus import Array, Model
from timing import Call


class PeerError(Exception):
    """A peer cannot run a model."""


@dataclass(frozen=True)
class Session:
    call: Call
    outputs: Callable[[], list[Array]]
    borrowed: object = None
    """Whatever the peer holds pointers into."""


class Runtime(ABC):
    name: ClassVar[str]
    package: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    idle: Call

    @abstractmethod
    def loader(self, model: Model) -> Callable[[], Session]:
        """Does the benchmark's own preparation. The result loads the model and runs it once."""

    def library(self, pattern: str) -> ctypes.CDLL:
        """A shared library from the peer's wheel, whose Python side is never imported."""
        site = Path(str(metadata.distribution(self.package).locate_file("")))
        return ctypes.CDLL(str(next(site.glob(pattern))))


def idle_function(arguments: int) -> Call:
    function = CFUNCTYPE(c_void_p, *[c_void_p] * arguments)(("labs", ctypes.CDLL(None)))
    return partial(function, *[c_void_p()] * arguments)


def c_dims(tensor: Array, repeats: int = 1) -> ctypes.Array[c_int64]:
    return (c_int64 * (repeats * tensor.ndim))(*np.repeat(tensor.shape, repeats).tolist())


class LiteRt(Runtime):
    """The interpreter with its default delegate, XNNPACK."""

    name, package, suffixes = "LiteRT", "ai-edge-litert", (".tflite",)

    def __init__(self) -> None:
        self.interpreter = import_module("ai_edge_litert.interpreter").Interpreter
        empty = self.interpreter(model_content=self.model_without_operations(), num_threads=1)
        empty.allocate_tensors()
        self.idle = empty.invoke

    @staticmethod
    def model_without_operations() -> bytes:
        schema = import_module("ai_edge_litert.schema_py_generated")
        graph = schema.SubGraphT(
            tensors=[schema.TensorT(shape=[1])], inputs=[0], outputs=[0], operators=[]
        )
        model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[graph], buffers=[schema.BufferT()]
        )
        builder = import_module("flatbuffers").Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def loader(self, model: Model) -> Callable[[], Session]:
        return partial(self.load, model.path, model.tensors("input"))

    def load(self, path: Path, inputs: list[Array]) -> Session:
        try:
            engine = self.interpreter(model_path=str(path), num_threads=1)
            places = list(zip(engine.get_input_details(), inputs, strict=True))
            for place, tensor in places:
                if tuple(place["shape"]) != tensor.shape:
                    engine.resize_tensor_input(place["index"], tensor.shape)
            engine.allocate_tensors()
            for place, tensor in places:
                engine.set_tensor(place["index"], tensor)
            engine.invoke()
        except (RuntimeError, ValueError) as error:
            raise PeerError(error) from error
        indices = [place["index"] for place in engine.get_output_details()]
        return Session(engine.invoke, lambda: [engine.get_tensor(index) for index in indices])


class OnnxRuntime(Runtime):
    """The CPU provider with all graph optimisations, and buffers bound once."""

    name, package, suffixes = "ONNX Runtime", "onnxruntime", (".onnx",)

    API_VERSION = 17
    LOG_ERRORS = 3
    # Places in the table `OrtApi`, which only ever grows at its end.
    FUNCTIONS: ClassVar = {
        "GetErrorMessage": 2,
        "CreateEnv": 3,
        "CreateSessionFromArray": 8,
        "CreateSessionOptions": 10,
        "SetIntraOpNumThreads": 24,
        "SetInterOpNumThreads": 25,
        "CreateTensorWithDataAsOrtValue": 49,
        "CreateCpuMemoryInfo": 69,
        "RunWithBinding": 133,
        "CreateIoBinding": 134,
        "BindInput": 136,
        "BindOutput": 137,
    }

    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.onnx = import_module("onnx")
        get_base = self.library("onnxruntime/capi/libonnxruntime.so*").OrtGetApiBase
        get_base.restype = POINTER(CFUNCTYPE(POINTER(c_void_p), ctypes.c_uint32))
        self.table = get_base()[0](self.API_VERSION)
        self.environment = self.make("CreateEnv", self.LOG_ERRORS, b"peers")
        self.memory = self.make("CreateCpuMemoryInfo", 0, 0)
        self.options = self.make("CreateSessionOptions")
        self.do("SetIntraOpNumThreads", self.options, 1)
        self.do("SetInterOpNumThreads", self.options, 1)
        self.idle = idle_function(3)

    def bind(self, name: str, *arguments: object) -> Callable[[], Any]:
        """Every argument of these functions is a pointer or an integer, so a word will do."""
        prototype = CFUNCTYPE(c_void_p, *[c_void_p] * len(arguments))
        return partial(prototype(self.table[self.FUNCTIONS[name]]), *arguments)

    def do(self, name: str, *arguments: object) -> None:
        if status := self.bind(name, *arguments)():
            raise PeerError(ctypes.string_at(self.bind("GetErrorMessage", status)()).decode())

    def make(self, name: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self.do(name, *arguments, byref(made))
        return made

    def loader(self, model: Model) -> Callable[[], Session]:
        proto = self.onnx.load(model.path)
        weights = {weight.name for weight in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in weights]
        # From version 4 of the format, a weight that is also an input is not folded as a constant.
        if proto.ir_version >= 4:
            del proto.graph.input[:]
            proto.graph.input.extend(inputs)
        outputs = [np.zeros_like(tensor) for tensor in model.tensors("output")]
        return partial(
            self.load,
            proto.SerializeToString(),
            {value.name: t for value, t in zip(inputs, model.tensors("input"), strict=True)},
            {value.name: t for value, t in zip(proto.graph.output, outputs, strict=True)},
        )

    def load(self, file: bytes, inputs: dict[str, Array], outputs: dict[str, Array]) -> Session:
        session = self.make(
            "CreateSessionFromArray", self.environment, file, len(file), self.options
        )
        binding = self.make("CreateIoBinding", session)
        for function, tensors in ("BindInput", inputs), ("BindOutput", outputs):
            for name, tensor in tensors.items():
                element = self.onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
                layout = tensor.ctypes.data, tensor.nbytes, c_dims(tensor), tensor.ndim, element
                value = self.make("CreateTensorWithDataAsOrtValue", self.memory, *layout)
                self.do(function, binding, name.encode(), value)
        run = "RunWithBinding", session, c_void_p(), binding
        self.do(*run)
        return Session(self.bind(*run), lambda: list(outputs.values()), inputs)


class OpenVino(Runtime):
    """The CPU plug-in, tuned for latency, computing floats in f32."""

    name, package, suffixes = "OpenVINO", "openvino", (".tflite", ".onnx")

    SETTINGS = (
        *(b"PERFORMANCE_HINT", b"LATENCY"),
        *(b"INFERENCE_NUM_THREADS", b"1"),
        *(b"INFERENCE_PRECISION_HINT", b"f32"),
        *(b"ENABLE_CPU_PINNING", b"NO"),
    )

    class PartialShape(ctypes.Structure):
        """The rank, and each dimension, is a pair of bounds."""

        _fields_ = (("rank", c_int64 * 2), ("dims", POINTER(c_int64)))

    def __init__(self) -> None:
        self.api = self.library("openvino/libs/libopenvino_c.so*")
        self.api.ov_get_last_err_msg.restype = c_char_p
        self.core = self.make("core_create")
        self.idle = idle_function(1)

    def do(self, name: str, *arguments: object) -> None:
        if self.api[f"ov_{name}"](*arguments) != 0:
            raise PeerError(self.api.ov_get_last_err_msg().decode())

    def make(self, name: str, *arguments: object, then: tuple[bytes, ...] = ()) -> c_void_p:
        made = c_void_p()
        self.do(name, *arguments, byref(made), *then)
        return made

    def loader(self, model: Model) -> Callable[[], Session]:
        return partial(self.load, model.path, model.tensors("input"), model.tensors("output"))

    def load(self, path: Path, inputs: list[Array], like: list[Array]) -> Session:
        graph = self.make("core_read_model", self.core, bytes(path), None)
        ports = (c_size_t * len(inputs))(*range(len(inputs)))
        shapes = [self.PartialShape((t.ndim, t.ndim), c_dims(t, 2)) for t in inputs]
        all_shapes = (self.PartialShape * len(shapes))(*shapes)
        self.do("model_reshape_by_port_indexes", graph, ports, all_shapes, c_size_t(len(ports)))
        target = self.core, graph, b"CPU", c_size_t(len(self.SETTINGS))
        compiled = self.make("core_compile_model", *target, then=self.SETTINGS)
        self.api.ov_model_free(graph)
        request = self.make("compiled_model_create_infer_request", compiled)

        def view(role: str, index: int, like: Array) -> Array:
            tensor = self.make(
                f"infer_request_get_{role}_tensor_by_index", request, c_size_t(index)
            )
            if (self.make("tensor_get_byte_size", tensor).value or 0) != like.nbytes:
                raise PeerError(f"{role} {index} is not {like.dtype}{list(like.shape)}")
            memory = ctypes.cast(self.make("tensor_data", tensor), POINTER(ctypes.c_uint8))
            return (
                np.ctypeslib.as_array(memory, (like.nbytes,)).view(like.dtype).reshape(like.shape)
            )

        for index, tensor in enumerate(inputs):
            view("input", index, tensor)[...] = tensor
        self.do("infer_request_infer", request)
        infer = CFUNCTYPE(ctypes.c_int, c_void_p)(("ov_infer_request_infer", self.api))
        return Session(
            partial(infer, request), lambda: [view("output", *o) for o in enumerate(like)]
        )


def check_outputs(session: Session, model: Model) -> None:
    """Catches a peer that is not computing the model. Its rounding is its own affair."""
    for index, (found, wanted) in enumerate(
        zip(session.outputs(), model.tensors("output"), strict=True)
    ):
        error = np.abs(found.astype(np.float64) - wanted).max(initial=0)
        allowed = 0.01 * np.abs(wanted).max(initial=1) if wanted.dtype.kind == "f" else 48
        if not error <= allowed:
            raise PeerError(f"output {index} is off by {error:.3g}")
