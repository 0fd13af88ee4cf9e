"""TFLite's operators that run another subgraph once, if at all: IF and STABLEHLO_COMPOSITE."""

from collections.abc import Callable, Sequence

from tilewright.graph.control_flow import branch
from tilewright.graph.frontends.tflite.calls import declared
from tilewright.graph.frontends.tflite.file import OperatorCall
from tilewright.graph.frontends.tflite.quantisation import (
    Quantisation,
    QuantisedTensor,
    Value,
    in_form_of,
    node_of,
    with_node,
)
from tilewright.graph.frontends.tflite.variables import assigned_by
from tilewright.graph.frontends.tflite.walk import Handle, StatefulOperator, SubgraphWalk
from tilewright.graph.model import Node


def _if(walk: SubgraphWalk, call: OperatorCall) -> list[Value]:
    g, condition = walk.builder(walk.name_of(call, "IF")), node_of(walk.data(call.inputs[0]))
    arguments = [walk.value(at) for at in call.inputs[1:]]
    results = [walk.subgraph.tensors[at] for at in call.outputs]
    assigned = assigned_by(walk, call)
    outside = [x for x in (*arguments, *walk.variables.values()) if not isinstance(x, Handle)]

    def run(option: str) -> Callable[[Sequence[Node]], list[Node]]:
        def body(nodes: Sequence[Node]) -> list[Node]:
            inside = map(with_node, outside, nodes)
            own = [x if isinstance(x, Handle) else next(inside) for x in arguments]
            variables = dict(zip(walk.variables, inside, strict=True))
            inner = walk.entered(walk.context.file.subgraphs[call.options[option]], own, variables)
            inner.run()
            pairs = zip(inner.subgraph.outputs, results, strict=True)
            made = [declared(g, inner.data(at), result) for at, result in pairs]
            made += [in_form_of(g, variables[name], walk.variables[name]) for name in assigned]
            return list(map(node_of, made))

        return body

    bodies = run("then_subgraph_index"), run("else_subgraph_index")
    nodes = branch(g, condition, *bodies, list(map(node_of, outside)))
    for name, x in zip(assigned, nodes[len(results) :], strict=True):
        walk.variables[name] = with_node(walk.variables[name], x)
    pairs = zip(nodes, map(Quantisation.of, results), strict=False)
    return [QuantisedTensor(y, grid) if grid else y for y, grid in pairs]


def _composite(walk: SubgraphWalk, call: OperatorCall) -> list[Value]:
    """An operator that the file defines by a subgraph, which is inlined."""
    g, subgraph = walk.builder(walk.name_of(call)), walk.context.file.subgraphs[call.subgraphs[0]]
    inner = walk.entered(subgraph, [walk.value(at) for at in call.inputs], walk.variables)
    inner.run()
    pairs = zip(subgraph.outputs, call.outputs, strict=True)
    return [declared(g, inner.data(at), walk.subgraph.tensors[result]) for at, result in pairs]


OPERATORS = {
    "IF": StatefulOperator(_if, limits="Both branches give the same shapes"),
    "STABLEHLO_COMPOSITE": StatefulOperator(_composite, limits="Its decomposition is compiled"),
}
