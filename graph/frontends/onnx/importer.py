"""Turns an ONNX file into a graph, or into one list of all that is unsupported."""

from collections.abc import Mapping

from tilewright.errors import InputError
from tilewright.graph.frontends.common.diagnostics import Diagnostics
from tilewright.graph.frontends.onnx.declared import declared_dtype, dtype_name
from tilewright.graph.frontends.onnx.file import OnnxFile
from tilewright.graph.frontends.onnx.qdq import with_integer_layers
from tilewright.graph.frontends.onnx.walk import Walk
from tilewright.graph.model import Graph
from tilewright.graph.tensor import Shape


def import_onnx(file: OnnxFile, input_shapes: Mapping[str, Shape]) -> Graph:
    diagnostics = Diagnostics(file.path)
    dtypes = {spec.name: dtype_name(spec.type.tensor_type.elem_type) for spec in file.inputs}
    inputs = {name: diagnostics.input(name, input_shapes[name], t) for name, t in dtypes.items()}
    results = Walk(file, diagnostics).through(file.graph, inputs)
    outputs = dict(zip((spec.name for spec in file.graph.output), results, strict=True))
    for spec in file.graph.output:
        if declared_dtype(spec) == "bfloat16":
            diagnostics.refuse("an output of bfloat16", spec.name)
    graph = diagnostics.graph(inputs, outputs)
    _check_output_types(file, graph)
    return with_integer_layers(graph)


def _check_output_types(file: OnnxFile, graph: Graph) -> None:
    """Checks that each output has the element type that the file declares.

    Declared shapes are not checked: as in ONNX Runtime, they are only hints, and often stale.
    """
    for spec in file.graph.output:
        y, declared = graph.outputs[spec.name], declared_dtype(spec)
        if declared not in (None, y.dtype):
            raise InputError(
                f"{file.path} declares the output {spec.name!r} as {declared}, but the node "
                f"{y.name!r} gives {y.dtype}. Correct the declaration, or add a Cast."
            )
