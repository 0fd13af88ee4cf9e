"""The function bodies by which ONNX's schemas define some operators in terms of others.

An operator that has no converter of its own is imported through its body.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from tilewright.graph.frontends.onnx.functions import DEFAULT_DOMAINS, all_graphs, all_nodes
from tilewright.graph.tensor import ShapeError

Schema = Any  # the stubs of `defs.OpSchema` lack its function bodies


@dataclass(frozen=True)
class Definition:
    """A function body as a graph that reads one node's inputs, and the opset that it is in."""

    graph: onnx.GraphProto
    opset: int


def has_body(schema: Schema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def defining_schema(node: onnx.NodeProto, opset: int) -> Schema | None:
    """The schema of a node's operator, if it has a body."""
    domain = "" if node.domain in DEFAULT_DOMAINS else node.domain
    try:
        schema = defs.get_schema(node.op_type, opset, domain)
    except (defs.SchemaError, TypeError):  # a damaged name is bytes
        return None
    return schema if has_body(schema) else None


def float_defaults(node: onnx.NodeProto, opset: int) -> dict[str, object]:
    """The defaults of a node's float attributes. They are float32, which shows in a float64."""
    attributes = defs.get_schema(node.op_type, opset).attributes
    defaults = {key: attribute.default_value for key, attribute in attributes.items()}
    return {key: own.f for key, own in defaults.items() if own.type == onnx.AttributeProto.FLOAT}


def type_proto(dtype: str, sizes: Sequence[int | None]) -> onnx.TypeProto:
    """A tensor's type as ONNX writes it. None stands for a size that has a range."""
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes)


def definition_of(
    node: onnx.NodeProto, name: str, types: Sequence[onnx.TypeProto], opset: int
) -> Definition:
    """The body of a node's operator. All of its nodes get the `name`, for messages and profiles."""
    schema = defining_schema(node, opset)
    assert schema is not None
    function = _function(schema, node, types, opset)
    graph = helper.make_graph(function.node, name, [], [])

    prefix = f"{'/'.join(node.output)}/{node.op_type}/"  # no other node has these outputs
    names = {own: prefix + own for own in _made_in(graph) if own}
    names |= dict.fromkeys(function.input, "") | dict(zip(function.input, node.input, strict=False))
    _rename(graph, names)
    for own in function.output[: len(node.output)]:
        graph.output.add(name=names.get(own, own))

    defaults = {
        key: a.default_value for key, a in schema.attributes.items() if a.default_value.type
    }
    for inner in all_nodes(graph.node):
        inner.name = name
        _bind_attributes(inner, defaults | {a.name: a for a in node.attribute})
    own_opsets = (o.version for o in function.opset_import if o.domain in DEFAULT_DOMAINS)
    return Definition(graph, max(own_opsets, default=opset))


def _function(
    schema: Schema, node: onnx.NodeProto, types: Sequence[onnx.TypeProto], opset: int
) -> onnx.FunctionProto:
    """The newest body that the opset allows. Many depend on the attributes and operands' types."""
    try:
        if schema.has_context_dependent_function:
            version = max(n for n in schema.context_dependent_function_opset_versions if n <= opset)
            content = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [x.SerializeToString() for x in types]
            )
        else:
            content = schema.get_function_with_opset_version(opset)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
        content = b""
    if not content:
        raise ShapeError("ONNX does not define it for these operands and attributes")
    function = onnx.FunctionProto()
    function.ParseFromString(content)
    return function


def _made_in(graph: onnx.GraphProto) -> Iterator[str]:
    for own in all_graphs(graph):
        yield from (value.name for value in (*own.input, *own.initializer))
        yield from (name for node in own.node for name in node.output)


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for own in all_graphs(graph):
        for value in (*own.input, *own.initializer, *own.output):
            value.name = names.get(value.name, value.name)
        for listed in (x for node in own.node for x in (node.input, node.output)):
            listed[:] = [names.get(name, name) for name in listed]


def _bind_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Fills in the attributes that refer to the caller's, and drops those that it lacks."""
    for attribute in [a for a in node.attribute if a.ref_attr_name]:
        own_name, source = attribute.name, given.get(attribute.ref_attr_name)
        if source is None:
            node.attribute.remove(attribute)
        else:
            attribute.CopyFrom(source)
            attribute.name = own_name
