"""Inlines a model's own functions."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import defs, inliner

DEFAULT_DOMAINS = ("", "ai.onnx")


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def opset_of(model: onnx.ModelProto) -> int:
    """0 if it names none."""
    return max((o.version for o in model.opset_import if o.domain in DEFAULT_DOMAINS), default=0)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner drops the defaults of attributes, so each call is given them first.

    Callers go before what they call: only then is it known which attributes a call lacks.
    """
    waiting = {(f.domain, f.name, f.overload): f for f in model.functions}
    if len(waiting) < len(model.functions):
        raise ValueError("two functions have one name")
    while waiting:
        inner = {_callee(node) for f in waiting.values() for node in _all(f.node)}
        outer = {key: waiting.pop(key) for key in list(waiting) if key not in inner}
        if not outer:
            raise ValueError("a function calls itself")
        for node in _all(model.graph.node):
            if function := outer.get(_callee(node)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
        for function in outer.values():
            _adopt_opset(function, opset_of(model))
        del model.functions[:]
        model.functions.extend(outer.values())
        model = inliner.inline_local_functions(model)
    return model


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _all(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _all(graph.node)


def _adopt_opset(function: onnx.FunctionProto, opset: int) -> None:
    """If its operators are the same in both. Otherwise it stays, and is refused as an operator."""

    def revisions(version: int) -> list[int]:
        names = (node.op_type for node in _all(function.node) if node.domain in DEFAULT_DOMAINS)
        return [defs.has(n, version) and defs.get_schema(n, version).since_version for n in names]

    for own in function.opset_import:
        if opset and own.domain in DEFAULT_DOMAINS and revisions(own.version) == revisions(opset):
            own.version = opset
