"""ONNX Runtime, OpenVINO and LiteRT behind one interface, with their telemetry off."""

import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tilewright.comparison.model_format import ModelFormat, format_of
from tilewright.graph.tensor import Array

# Arrays in the order of an engine's `inputs` and `outputs`. The next call may overwrite a result.
Run = Callable[[Sequence[Array]], Sequence[Array]]
OpenSizes = tuple[int | None, ...]  # a shape, with None for an open axis


class NotInstalled(Exception):
    """An engine's Python package is missing."""


@dataclass(frozen=True)
class EngineInput:
    """An input of a model, as an engine reads it from the file."""

    names: frozenset[str]  # OpenVINO may know one tensor by several
    dtype: str
    shape: OpenSizes  # empty if the rank is unknown


class PeerEngine(ABC):
    """Another runtime that has read a model file. It raises its own package's exceptions."""

    name: ClassVar[str]
    version: str
    inputs: list[EngineInput]
    outputs: list[frozenset[str]]

    @abstractmethod
    def __init__(self, model: Path, threads: int) -> None: ...

    @abstractmethod
    def prepare(self, shapes: Sequence[OpenSizes] | None = None) -> Run:
        """A function that runs the model in float32, on inputs of these shapes or the file's."""


class OnnxRuntime(PeerEngine):
    """ONNX Runtime's CPU provider. Without `rewrites`, it runs each node as the file has it."""

    name = "ONNX Runtime"

    def __init__(self, model: Path, threads: int, rewrites: bool = True) -> None:
        self._package = import_onnxruntime()
        self._model, self._options = model, self._package.SessionOptions()
        self._options.intra_op_num_threads = threads
        self._options.log_severity_level = 4  # an error is raised too, so it need not be printed
        if not rewrites:
            levels = self._package.GraphOptimizationLevel
            self._options.graph_optimization_level = levels.ORT_DISABLE_ALL
        self._session = self._new_session(str(model))
        self.version = self._package.__version__
        self.inputs = [self._input(x) for x in self._session.get_inputs()]
        self.outputs = [frozenset([y.name]) for y in self._session.get_outputs()]

    def prepare(self, shapes: Sequence[OpenSizes] | None = None) -> Run:
        names = [x.name for x in self._session.get_inputs()]
        if shapes is not None and list(shapes) != [x.shape for x in self.inputs]:
            self._session = self._reshaped(dict(zip(names, shapes, strict=True)))
        session = self._session
        return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))

    def _new_session(self, model: str | bytes) -> Any:
        providers = ["CPUExecutionProvider"]
        return self._package.InferenceSession(model, self._options, providers, enable_fallback=0)

    def _reshaped(self, shapes: dict[str, OpenSizes]) -> Any:
        """A session for a copy of the model that declares these input shapes, and no other shape.

        ONNX Runtime refuses a size that the file does not allow, and optimises more for fixed ones.
        """
        import onnx

        model = onnx.load(self._model, format="protobuf", load_external_data=False)
        for x in model.graph.input:
            if x.name in shapes:
                dtype = x.type.tensor_type.elem_type
                x.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, shapes[x.name]))
        for y in model.graph.output:
            if y.name in shapes:  # an input that is returned as it is
                y.CopyFrom(next(x for x in model.graph.input if x.name == y.name))
            elif y.type.HasField("tensor_type"):
                y.type.tensor_type.ClearField("shape")
        model.graph.ClearField("value_info")
        self._options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path",
            str(self._model.parent.resolve()),
        )
        return self._new_session(model.SerializeToString())

    @staticmethod
    def _input(declared: Any) -> EngineInput:
        dtype = declared.type.removeprefix("tensor(").removesuffix(")")
        return EngineInput(
            frozenset([declared.name]),
            {"float": "float32", "double": "float64"}.get(dtype, dtype),
            tuple(size if isinstance(size, int) and size > 0 else None for size in declared.shape),
        )


class OpenVino(PeerEngine):
    """OpenVINO's CPU device, set up for the lowest latency."""

    name = "OpenVINO"

    def __init__(self, model: Path, threads: int) -> None:
        package = import_openvino()
        self._core = package.Core()
        self._settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        # `Core.read_model` would go by the file's suffix, and print the errors of other front ends.
        framework = "tflite" if format_of(model) is ModelFormat.TFLITE else "onnx"
        self._frontend = package.frontend.FrontEndManager().load_by_framework(framework)
        self._model = self._frontend.convert(self._frontend.load(str(model)))
        self.version = package.__version__.partition("-")[0]
        self.inputs = [self._input(x) for x in self._model.inputs]
        self.outputs = [frozenset(y.names) for y in self._model.outputs]

    @property
    def default_precision(self) -> str:
        """The float type that OpenVINO computes in on this CPU, unless it is told otherwise."""
        name: str = self._core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        return {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}.get(name, name)

    def prepare(self, shapes: Sequence[OpenSizes] | None = None) -> Run:
        # By default, a layer with compressed weights also quantises its data.
        exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        return self._compiled(shapes, self._settings | exact)

    def prepare_in_default_precision(self, shapes: Sequence[OpenSizes] | None = None) -> Run:
        return self._compiled(shapes, self._settings)

    def _compiled(self, shapes: Sequence[OpenSizes] | None, settings: object) -> Run:
        if shapes is not None and list(shapes) != [x.shape for x in self.inputs]:
            sizes = ([-1 if n is None else n for n in shape] for shape in shapes)
            self._model.reshape(dict(enumerate(sizes)))
        request = self._core.compile_model(self._model, "CPU", settings).create_infer_request()
        results: Sequence[Array] = ()

        def run(arrays: Sequence[Array]) -> Sequence[Array]:
            nonlocal results
            last = set(map(id, results))  # as state, they would be overwritten while they are read
            inputs = [x.copy() if id(x) in last else x for x in arrays]
            results = tuple(request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())
            return results

        return run

    @staticmethod
    def _input(port: Any) -> EngineInput:
        axes = port.partial_shape if port.partial_shape.rank.is_static else ()
        return EngineInput(
            frozenset(port.names),
            port.element_type.to_dtype().name,
            tuple(axis.get_length() if axis.is_static else None for axis in axes),
        )


class LiteRt(PeerEngine):
    """LiteRT's interpreter, with XNNPACK unless it is to run its `reference_kernels`."""

    name = "LiteRT"

    def __init__(self, model: Path, threads: int, reference_kernels: bool = False) -> None:
        self.version = _imported("ai_edge_litert").__version__
        module = _imported("ai_edge_litert.interpreter")
        kernels = module.OpResolverType["BUILTIN_REF" if reference_kernels else "AUTO"]
        self._new_interpreter = partial(
            module.Interpreter,
            str(model),
            num_threads=threads,
            experimental_op_resolver_type=kernels,
        )
        self._interpreter = self._new_interpreter()
        self.inputs = [self._input(x) for x in self._interpreter.get_input_details()]
        self.outputs = [frozenset([y["name"]]) for y in self._interpreter.get_output_details()]

    @property
    def is_quantised(self) -> bool:
        tensors = self._interpreter.get_tensor_details()
        return any(len(x["quantization_parameters"]["scales"]) for x in tensors)

    def prepare(
        self, shapes: Sequence[OpenSizes] | None = None, keeps_lstm_state: bool = False
    ) -> Run:
        interpreter = self._new_interpreter()  # nothing else resets its resource variables
        sources = [x["index"] for x in interpreter.get_input_details()]
        results = [y["index"] for y in interpreter.get_output_details()]
        allocated: list[OpenSizes] | None = None

        def run(arrays: Sequence[Array]) -> list[Array]:
            nonlocal allocated
            if (given := [x.shape for x in arrays]) != allocated:
                for index, shape in zip(sources, given if shapes else (), strict=False):
                    interpreter.resize_tensor_input(index, shape)
                interpreter.allocate_tensors()
                allocated = list(given)
            if not keeps_lstm_state:
                interpreter.reset_all_variables()
            for index, array in zip(sources, arrays, strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in results]

        return run

    @staticmethod
    def _input(details: dict[str, Any]) -> EngineInput:
        return EngineInput(
            frozenset([details["name"]]),
            np.dtype(details["dtype"]).name,
            tuple(None if size < 0 else int(size) for size in details["shape_signature"]),
        )


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name == module:
            raise NotInstalled from None
        raise


def import_onnxruntime() -> Any:
    """The package `onnxruntime`, with its telemetry off."""
    # Only this variable stops the uploader, and the device id that it keeps in the home folder.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    package = _imported("onnxruntime")
    package.disable_telemetry_events()  # in case the caller imported it first
    return package


def import_openvino() -> Any:
    """The package `openvino`, imported while its telemetry cannot be.

    Otherwise the import itself sends an event, and writes an id to the home folder.
    """
    telemetry = "openvino_telemetry"
    modules: dict[str, Any] = sys.modules
    before = {telemetry: modules[telemetry]} if telemetry in modules else {}
    modules[telemetry] = None
    try:
        return _imported("openvino")
    finally:
        del modules[telemetry]
        modules.update(before)
