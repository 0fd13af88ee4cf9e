"""Inlines a model's own functions."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import defs, inliner

DEFAULT_DOMAINS = ("", "ai.onnx")
MAX_CALL_DEPTH = 100  # each level takes a pass over the whole model

Key = tuple[str, str, str]  # a function's domain, name and overload
Functions = dict[Key, onnx.FunctionProto]


class TooDeep(Exception):
    """Functions call one another to more than `MAX_CALL_DEPTH` levels."""


def graphs_in(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [*([attribute.g] if attribute.HasField("g") else []), *attribute.graphs]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for attribute in node.attribute for graph in graphs_in(attribute)]


def callee(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def opset_of(model: onnx.ModelProto) -> int:
    """The model's opset for the default domain, or 0 if it names none."""
    return max((o.version for o in model.opset_import if o.domain in DEFAULT_DOMAINS), default=0)


def call_levels(model: onnx.ModelProto) -> list[Functions]:
    """The model's functions in groups, each of which calls only functions of later groups."""
    waiting = {(f.domain, f.name, f.overload): f for f in model.functions}
    if len(waiting) < len(model.functions):
        raise ValueError("two functions have one name")
    calls = {key: _calls(function) for key, function in waiting.items()}
    levels: list[Functions] = []
    while waiting:
        called = {inner for key in waiting for inner in calls[key]}
        levels.append({key: waiting.pop(key) for key in list(waiting) if key not in called})
        if not levels[-1]:
            raise ValueError("a function calls itself")
        if len(levels) > MAX_CALL_DEPTH:
            raise TooDeep
    return levels


def _calls(function: onnx.FunctionProto) -> set[Key]:
    """What a function calls, in its body or in a graph that is the default of an attribute."""
    defaults = [node for a in function.attribute_proto for g in graphs_in(a) for node in g.node]
    return set(map(callee, all_nodes([*function.node, *defaults])))


def inlined(model: onnx.ModelProto, levels: list[Functions]) -> onnx.ModelProto:
    """The model with its functions inlined, one level at a time.

    ONNX's inliner drops the defaults of attributes, so each call is given them first. Callers go
    before what they call: only then is it known which attributes a call lacks.
    """
    for outer in levels:
        for node in all_nodes(model.graph.node):
            if function := outer.get(callee(node)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
        for function in outer.values():
            _adopt_opset(function, opset_of(model))
        del model.functions[:]
        model.functions.extend(outer.values())
        model = inliner.inline_local_functions(model)
    return model


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """A graph, and its subgraphs at any depth."""
    return [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]


def _adopt_opset(function: onnx.FunctionProto, opset: int) -> None:
    """Gives a function the model's opset, if its operators are the same in both opsets.

    Otherwise the function is not inlined, and its calls are refused as an unknown operator.
    """

    def revisions(version: int) -> list[int]:
        names = (
            node.op_type for node in all_nodes(function.node) if node.domain in DEFAULT_DOMAINS
        )
        return [defs.has(n, version) and defs.get_schema(n, version).since_version for n in names]

    for own in function.opset_import:
        if opset and own.domain in DEFAULT_DOMAINS and revisions(own.version) == revisions(opset):
            own.version = opset
