"""Walks an ONNX graph, converts each node, and gathers all that is unsupported."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx

from tilewright.errors import InputError
from tilewright.graph.builder import check_weight_bytes
from tilewright.graph.model import Graph, Node
from tilewright.graph.onnx_import import arithmetic, layers, shapes
from tilewright.graph.onnx_import.converter import Scope
from tilewright.graph.onnx_import.file import AGAIN, DEFAULT_DOMAINS, OnnxFile, dtype_name
from tilewright.graph.ops import Input
from tilewright.graph.tensor import DTYPES, Shape, ShapeError, TensorType, Unsupported

CONVERTERS = {**arithmetic.CONVERTERS, **layers.CONVERTERS, **shapes.CONVERTERS}


def import_graph(file: OnnxFile, input_shapes: Mapping[str, Shape]) -> Graph:
    unsupported: dict[str, list[str]] = defaultdict(list)  # what, and where
    # None stands for a value that comes from something unsupported.
    values: dict[str, Node | None] = {
        tensor.name: Scope(tensor.name, file.opset).constant(file.array(tensor))
        for tensor in file.graph.initializer
    }
    inputs = {}
    for spec in file.inputs:
        dtype = dtype_name(spec.type.tensor_type.elem_type)
        if dtype in DTYPES:
            inputs[spec.name] = _input(file, spec.name, TensorType(input_shapes[spec.name], dtype))
        else:
            unsupported[f"an input of {dtype}"].append(spec.name)
        values[spec.name] = inputs.get(spec.name)

    nodes, read = _needed(file.graph)
    misfit = None
    for node in nodes:
        name, result = str(node.name or next(iter(node.output), "")), None
        problems = list(_problems(file, node, read))
        operands = [_look_up(file, values, x) if x else None for x in node.input]
        if not problems and all(x or not n for x, n in zip(operands, node.input, strict=True)):
            try:
                result = _convert(file, node, name, operands)
            except Unsupported as error:
                problems.append(f"{node.op_type} with {error}")
            except ShapeError as error:
                misfit = misfit or type(error)(f"at the {node.op_type} node {name!r}, {error}")
        for problem in problems:
            unsupported[problem].append(name)
        values.update(dict.fromkeys(node.output, result))

    outputs = {spec.name: _look_up(file, values, spec.name) for spec in file.graph.output}
    graph = Graph(inputs, {name: node for name, node in outputs.items() if node})
    for value in graph.nodes:
        if value.dtype not in DTYPES:
            unsupported[f"{value.dtype} data"].append(value.name)
        elif value.size == 0:
            unsupported["a tensor with no elements"].append(value.name)
    if unsupported:
        raise InputError(_refusal(file, unsupported))
    if misfit:
        raise misfit
    if not all(isinstance(name, str) and "\0" not in name for name in (*inputs, *outputs)):
        raise InputError(f"{file.path} has an input or output name that is not text. {AGAIN}")
    check_weight_bytes(_folded_bytes(graph))
    return graph


def _needed(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs depend on, and the values that are read."""
    nodes, read = [], {output.name for output in graph.output}
    for node in reversed(graph.node):
        if read.intersection(node.output):
            nodes.append(node)
            read.update(filter(None, node.input))
    return nodes[::-1], read


def _folded_bytes(graph: Graph) -> int:
    """The size of the weights once constants are folded, which can be far more than the file's."""
    varying = set(graph.inputs.values())
    for node in graph.nodes:
        if varying.intersection(node.inputs):
            varying.add(node)
    kept = {x for node in varying for x in node.inputs}.union(graph.outputs.values()) - varying
    return sum(node.task.result.nbytes for node in kept)


def _input(file: OnnxFile, name: str, type_: TensorType) -> Node:
    try:
        return Scope(name, file.opset).apply(Input(type_))
    except ShapeError as error:
        raise type(error)(f"at the input {name!r}, {error}") from None


def _look_up(file: OnnxFile, values: Mapping[str, Node | None], name: str) -> Node | None:
    if name not in values:
        raise InputError(f"{file.path} uses the value {name!r} before anything makes it. {AGAIN}")
    return values[name]


def _attribute(file: OnnxFile, attribute: onnx.AttributeProto) -> object:
    try:
        value = onnx.helper.get_attribute_value(attribute)
    except ValueError:
        raise InputError(
            f"{file.path}: the attribute {attribute.name!r} is damaged. {AGAIN}"
        ) from None
    if isinstance(value, onnx.TensorProto):
        return file.array(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(value) if isinstance(value, list) else value


def _problems(file: OnnxFile, node: onnx.NodeProto, read: set[str]) -> Iterator[str]:
    """What rules a node out, whatever its operands are."""
    if node.domain not in DEFAULT_DOMAINS:
        yield f"the operator {node.domain}.{node.op_type}"
        return
    if node.op_type not in CONVERTERS:
        yield f"the operator {node.op_type}"
        return
    converter = CONVERTERS[node.op_type]
    for attribute in node.attribute:
        if attribute.name not in converter.attributes:
            yield f"{node.op_type} with the attribute {attribute.name}"
        elif allowed := converter.only.get(attribute.name):
            value = _attribute(file, attribute)
            if not isinstance(value, str | int) or value not in allowed:
                yield f"{node.op_type} with {attribute.name}={value!r}"
    if any(name and name in read for name in node.output[1:]):
        yield f"{node.op_type} with more than one output in use"


def _convert(file: OnnxFile, node: onnx.NodeProto, name: str, operands: list[Node | None]) -> Node:
    # ONNX's own checker knows each opset's inputs, and its attributes and their types.
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": file.opset}
    node.domain = ""
    try:
        onnx.checker.check_node(node, context)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"{file.path}: the node {name!r} is not valid: {cause}. {AGAIN}") from None
    if any(x and x.size == 0 and x.value is None for x in operands):
        raise Unsupported("a tensor with no elements")
    attributes = {attribute.name: _attribute(file, attribute) for attribute in node.attribute}
    return CONVERTERS[node.op_type].convert(Scope(name, file.opset), *operands, **attributes)


def _refusal(file: OnnxFile, unsupported: Mapping[str, list[str]]) -> str:
    lines = [f"{file.path} uses what Tilewright does not support:"]
    for problem, places in unsupported.items():
        more = f" and {len(places) - 1} more" if len(places) > 1 else ""
        lines.append(f"  - {problem}, at {places[0]!r}{more}")
    lines.append("Export the model without these. docs/models.md lists what is supported.")
    return "\n".join(lines)
