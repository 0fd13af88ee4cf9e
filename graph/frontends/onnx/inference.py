"""ONNX's own inference of types and shapes, which also knows operators that cannot be converted."""

import math
from collections.abc import Iterable, Mapping

import onnx
from onnx import helper, shape_inference

from tilewright.graph.frontends.onnx.declared import declared_shape
from tilewright.graph.frontends.onnx.file import OnnxFile
from tilewright.graph.frontends.onnx.functions import DEFAULT_DOMAINS
from tilewright.graph.tensor import Shape

LARGEST_SHOWN = 1024  # elements of a weight whose values may decide a shape
FAILURES = (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def inferred_values(
    file: OnnxFile, positions: Iterable[int], shapes: Mapping[str, Shape] | None = None
) -> dict[str, onnx.ValueInfoProto]:
    """What the file declares of each value, and what follows for the results of some nodes.

    The inputs have `shapes`, or else the file's.
    """
    whole, graph = file.graph, onnx.GraphProto(name="inference")
    graph.node.extend(whole.node[at] for at in sorted(positions) if _is_valid(file, whole.node[at]))
    graph.input.extend(file.inputs)
    declared = {x.name: x for x in (*whole.output, *whole.value_info) if x.HasField("type")}
    graph.value_info.extend(x for name, x in declared.items() if name not in file.input_shapes)
    if shapes:
        _set_sizes(graph, shapes)
    for x in whole.initializer:
        if math.prod(x.dims) <= LARGEST_SHOWN:
            graph.initializer.append(x)
        else:
            graph.input.append(helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    opsets = [helper.make_opsetid("", file.opset), helper.make_opsetid("ai.onnx.ml", 3)]
    domains = {node.domain for node in graph.node} - {"", "ai.onnx.ml"}
    try:
        opsets += [helper.make_opsetid(domain, 1) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets)
        graph = shape_inference.infer_shapes(model, data_prop=True).graph
    except FAILURES:
        pass  # what the file declares still holds
    return {x.name: x for x in (*graph.value_info, *graph.input)}


def _is_valid(file: OnnxFile, node: onnx.NodeProto) -> bool:
    """Whether the checker accepts a node. Inference may read out of bounds on any other."""
    if node.domain not in DEFAULT_DOMAINS or any(a.HasField("g") for a in node.attribute):
        return True  # the checker cannot judge these by themselves
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: file.opset}
    try:
        onnx.checker.check_node(node, context)
    except FAILURES:
        return False
    return True


def _set_sizes(graph: onnx.GraphProto, shapes: Mapping[str, Shape]) -> None:
    """Gives the inputs these shapes, and all other axes of the same names their sizes."""
    named: dict[str, int] = {}
    is_resized = False
    for x in graph.input:
        for old, new in zip(declared_shape(x) or (), shapes[x.name], strict=False):
            named |= {old: new} if isinstance(old, str) else {}
            is_resized |= isinstance(old, int) and old != new
        x.type.CopyFrom(helper.make_tensor_type_proto(x.type.tensor_type.elem_type, shapes[x.name]))
    for value in graph.value_info:
        if is_resized and value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in named:
                axis.dim_value = named[axis.dim_param]
