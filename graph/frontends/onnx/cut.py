"""Cuts an ONNX file at named tensors, and finds the types of those that become inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx
from onnx import TensorProto, defs

from tilewright.graph.frontends.common.dataflow import Dataflow, FileNode
from tilewright.graph.frontends.onnx.declared import declared_dtype, declared_shape, dtype_name
from tilewright.graph.frontends.onnx.file import OnnxFile
from tilewright.graph.frontends.onnx.functions import DEFAULT_DOMAINS, all_nodes, subgraphs
from tilewright.graph.frontends.onnx.inference import inferred_values
from tilewright.graph.tensor import Shape

LAYER_WORDS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
LIKELY_TYPES = {"tensor(float)": TensorProto.FLOAT, "tensor(int64)": TensorProto.INT64}
LIKELY_TYPES |= {"tensor(int32)": TensorProto.INT32, "tensor(uint8)": TensorProto.UINT8}
LIKELY_TYPES |= {"tensor(bool)": TensorProto.BOOL}


def dataflow_of(file: OnnxFile) -> Dataflow:
    outputs = tuple(y.name for y in file.graph.output)
    return Dataflow(list(map(_file_node, file.graph.node)), tuple(file.input_shapes), outputs)


def _file_node(node: onnx.NodeProto) -> FileNode:
    nodes = list(all_nodes([node]))
    inner_outputs = [y.name for own in nodes for graph in subgraphs(own) for y in graph.output]
    # A subgraph's own values count as read too. No outer node makes them, so they do no harm.
    reads = (*(name for own in nodes for name in own.input), *inner_outputs)
    return FileNode(
        frozenset(str(own.name or next(filter(None, own.output), "")) for own in nodes),
        tuple(filter(None, reads)),
        tuple(filter(None, node.output)),
        layers=sum(any(word in str(own.op_type) for word in LAYER_WORDS) for own in nodes),
        reads_only_shapes=node.op_type in ("Shape", "Size"),
    )


def cut_onnx(file: OnnxFile) -> tuple[OnnxFile, list[str]]:
    """The part of a file that its options ask for, and notices of the types that were guessed."""
    flow, whole, start_at = dataflow_of(file), file.graph, file.options.start_at
    part = flow.chosen_part(file.path, file.options)
    graph, notices = onnx.GraphProto(name=whole.name), []
    graph.node.extend(whole.node[at] for at in sorted(part.nodes))
    for node in graph.node:  # one that is kept for another output must not replace a new input
        node.output[:] = [f"{x} (cut off)" if x in start_at else x for x in node.output]
    read = {*part.outputs, *(name for at in part.nodes for name in flow.nodes[at].reads)}
    graph.initializer.extend(x for x in whole.initializer if x.name in read)
    graph.value_info.extend(whole.value_info)

    values = inferred_values(file, flow.part((), start_at).nodes if start_at else ())
    for name in part.inputs:
        value = graph.input.add()
        value.CopyFrom(values.get(name, onnx.ValueInfoProto(name=name)))
        if name not in flow.inputs and declared_dtype(value) is None:
            value.type.tensor_type.elem_type = code = _likely_type(file, name, graph, values)
            notices.append(
                f"The file does not give the type of {name!r}; using {dtype_name(code)}. "
                "To choose another, declare the tensor in the file's value_info."
            )
    declared = {y.name: y for y in whole.output}
    graph.output.extend(declared.get(y, onnx.ValueInfoProto(name=y)) for y in part.outputs)
    return replace(file, graph=graph), notices


def _likely_type(
    file: OnnxFile, name: str, graph: onnx.GraphProto, values: Mapping[str, onnx.ValueInfoProto]
) -> int:
    """The type that the nodes which read a tensor need, or the most usual of those they allow."""
    known = {x.name: x.type.tensor_type.elem_type for x in values.values()}
    known |= {x.name: x.data_type for x in graph.initializer}
    likely = list(LIKELY_TYPES)
    for node in graph.node:
        if name in node.input and node.domain in DEFAULT_DOMAINS:
            with suppress(defs.SchemaError, TypeError, IndexError):
                formal = defs.get_schema(node.op_type, file.opset).inputs
                operands = [
                    (x, formal[min(at, len(formal) - 1)]) for at, x in enumerate(node.input)
                ]
                own = dict(operands)[name]
                for other, parameter in operands:
                    if parameter.type_str == own.type_str and known.get(other):
                        return int(known[other])
                likely = [kind for kind in likely if kind in own.types] or likely
    return LIKELY_TYPES[likely[0]]


def inferred_shapes(file: OnnxFile, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shapes of those outputs for which ONNX's shape inference finds every size."""
    values = inferred_values(file, range(len(file.graph.node)), inputs)
    names = [y.name for y in file.graph.output if y.name in values]
    shapes = {name: _fixed(declared_shape(values[name])) for name in names}
    return {name: shape for name, shape in shapes.items() if shape is not None}


def _fixed(shape: Sequence[object] | None) -> Shape | None:
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if shape is not None and len(sizes) == len(shape) else None
