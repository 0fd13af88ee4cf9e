"""How large a model will be once its functions are inlined, found without inlining them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import onnx

from tilewright.graph.frontends.onnx.functions import Functions, Key, all_nodes, callee, graphs_in

# The size of a function's body depends on the attributes of the call, which may be whole graphs.
# So it is a fixed amount, under the key None, and how often each attribute is copied, by its name.
Size = Counter[str | None]


@dataclass(frozen=True)
class _SizeUnit:
    """What each part of a model counts for by itself, without the nodes inside it."""

    node: Callable[[onnx.NodeProto], int]
    attribute: Callable[[onnx.AttributeProto], int]
    function: Callable[[onnx.FunctionProto], int]  # for each call


def inlined_nodes(model: onnx.ModelProto, levels: list[Functions]) -> int:
    """The number of nodes after inlining, including those in subgraphs."""
    unit = _SizeUnit(lambda node: 1, lambda attribute: 0, lambda function: 0)
    return _Measure(unit, levels).nodes(model.graph.node)[None]


def inlined_bytes(model: onnx.ModelProto, levels: list[Functions]) -> int:
    """An upper bound on the bytes of the nodes, with the constants in their attributes."""
    functions = {key for level in levels for key in level}
    nodes = all_nodes([*model.graph.node, *(node for f in model.functions for node in f.node)])
    # A call's operands replace a function's own names, so any name may become the longest.
    longest = max((len(name) for node in nodes for name in (*node.input, *node.output)), default=0)

    def node_bytes(node: onnx.NodeProto) -> int:
        names = longest * (len(node.input) + len(node.output))
        return int(node.ByteSize() - sum(a.ByteSize() for a in node.attribute) + names)

    def attribute_bytes(attribute: onnx.AttributeProto) -> int:
        inner = sum(node.ByteSize() for graph in graphs_in(attribute) for node in graph.node)
        return int(attribute.ByteSize() - inner)

    def function_bytes(function: onnx.FunctionProto) -> int:
        """The bytes of a function's declarations and of its own calls.

        Those calls are copied before they are inlined in turn.
        """
        calls = (node for node in all_nodes(function.node) if callee(node) in functions)
        return int(sum(x.ByteSize() for x in function.value_info) + sum(map(node_bytes, calls)))

    unit = _SizeUnit(node_bytes, attribute_bytes, function_bytes)
    return _Measure(unit, levels).nodes(model.graph.node)[None]


@dataclass(frozen=True)
class _Function:
    body: Size
    defaults: Mapping[str, Size]


class _Measure:
    """Computes inlined sizes in one unit, such as nodes or bytes.

    Each function is measured once, after all those that it calls.
    """

    def __init__(self, unit: _SizeUnit, levels: list[Functions]) -> None:
        self._unit = unit
        self._functions: dict[Key, _Function] = {}
        for level in reversed(levels):
            for key, function in level.items():
                body = self.nodes(function.node)
                # Inlining an empty function takes time too.
                body[None] = max(body[None] + unit.function(function), 1)
                defaults = {a.name: self._attribute(a) for a in function.attribute_proto}
                self._functions[key] = _Function(body, defaults)

    def nodes(self, nodes: Iterable[onnx.NodeProto]) -> Size:
        total = Size()
        for node in nodes:
            if function := self._functions.get(callee(node)):
                total.update(self._call(node, function))
                continue
            total[None] += self._unit.node(node)
            for attribute in node.attribute:
                total.update(self._attribute(attribute))
        return total

    def _call(self, node: onnx.NodeProto, function: _Function) -> Size:
        # An attribute that refers to one of the caller's may turn out to be absent.
        given = {a.name for a in node.attribute if not a.ref_attr_name}
        attributes = [(a.name, self._attribute(a)) for a in node.attribute]
        attributes += [(name, x) for name, x in function.defaults.items() if name not in given]
        total = Size({None: function.body[None]})
        for name, size in attributes:
            copies = max(function.body[name], 1)  # the call itself holds one for a while
            total.update({key: copies * amount for key, amount in size.items()})
        return total

    def _attribute(self, attribute: onnx.AttributeProto) -> Size:
        total = Size({None: self._unit.attribute(attribute)})
        if attribute.ref_attr_name:
            total[attribute.ref_attr_name] += 1
        for graph in graphs_in(attribute):
            total.update(self.nodes(graph.node))
        return total
