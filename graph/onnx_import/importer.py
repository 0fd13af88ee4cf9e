"""Turns an ONNX file into a graph, or into one list of all that is unsupported."""

from collections.abc import Mapping

from tilewright.errors import InputError
from tilewright.graph.builder import Builder, check_weight_bytes
from tilewright.graph.model import Graph, Node
from tilewright.graph.onnx_import.file import AGAIN, OnnxFile, dtype_name
from tilewright.graph.onnx_import.walk import Walk
from tilewright.graph.ops import Input
from tilewright.graph.tensor import DTYPES, Shape, ShapeError, TensorType


def import_graph(file: OnnxFile, input_shapes: Mapping[str, Shape]) -> Graph:
    walk, inputs = Walk(file), {}
    for spec in file.inputs:
        dtype = dtype_name(spec.type.tensor_type.elem_type)
        if dtype in DTYPES:
            inputs[spec.name] = _input(spec.name, TensorType(input_shapes[spec.name], dtype))
        else:
            walk.unsupported[f"an input of {dtype}"].append(spec.name)

    results = walk.through(file.graph, {spec.name: inputs.get(spec.name) for spec in file.inputs})
    pairs = zip(file.graph.output, results, strict=True)
    graph = Graph(inputs, {spec.name: node for spec, node in pairs if node})
    for value in graph.nodes:
        if value.dtype not in DTYPES:
            walk.unsupported[f"{value.dtype} data"].append(value.name)
        elif value.size == 0:
            walk.unsupported["a tensor with no elements"].append(value.name)
    if walk.unsupported:
        raise InputError(_refusal(file, walk.unsupported))
    if walk.misfit:
        raise walk.misfit
    if not all(isinstance(name, str) and "\0" not in name for name in (*inputs, *graph.outputs)):
        raise InputError(f"{file.path} has an input or output name that is not text. {AGAIN}")
    check_weight_bytes(_folded_bytes(graph))
    return graph


def _folded_bytes(graph: Graph) -> int:
    """The size of the weights once constants are folded, which can be far more than the file's."""
    varying = set(graph.inputs.values())
    for node in graph.nodes:
        if varying.intersection(node.inputs):
            varying.add(node)
    kept = {x for node in varying for x in node.inputs}.union(graph.outputs.values()) - varying
    return sum(node.task.result.nbytes for node in kept)


def _input(name: str, type_: TensorType) -> Node:
    try:
        return Builder(name).apply(Input(type_))
    except ShapeError as error:
        raise type(error)(f"at the input {name!r}, {error}") from None


def _refusal(file: OnnxFile, unsupported: Mapping[str, list[str]]) -> str:
    lines = [f"{file.path} uses what Tilewright does not support:"]
    for problem, places in unsupported.items():
        more = f" and {len(places) - 1} more" if len(places) > 1 else ""
        lines.append(f"  - {problem}, at {places[0]!r}{more}")
    lines.append("Export the model without these. docs/operators.md lists what is supported.")
    return "\n".join(lines)
