"""Finds attention: a softmax between two matrix products. It can run fused, or apart.

It goes by the structure of the graph, so it does not matter how an exporter wrote the heads, the
scale or the masks.
"""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.basic import Reduce, Reshape
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Dense
from tilewright.graph.ops.steps import Step
from tilewright.graph.rewrites.access import Addressed, addressed, only_moves
from tilewright.graph.rewrites.regions import Region
from tilewright.graph.task import Operand, Task
from tilewright.graph.tensor import Shape

# With fewer queries, copying the keys and values into panels takes longer than using them.
FEWEST_QUERIES = 8
LARGEST_HEAD = 512
MOST_STEPS = 12
# The functions that keep or reverse the order of scores, with the positions that a score may have.
MONOTONIC = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), (0, 1)),
    **dict.fromkeys(("div", "neg", "tanh"), (0,)),
    "where": (1, 2),
}
LARGEST_MOVED_SCALE = 2.0**10  # a scale within this factor of 1 may move from Q or K to the scores


@dataclass(frozen=True)
class _Weights:
    """The attention weights of a graph, traced back to the scores."""

    nodes: list[Node]
    scores: Node
    zeroes_nan: bool = False
    row_mask: Node | None = None  # the `where` that applies it


def attention_regions(graph: Graph) -> Iterator[Region]:
    for node in graph.nodes:
        if _is_product(node) and (region := _region(graph, node)):
            yield region


def _region(graph: Graph, result: Node) -> Region | None:
    weights = _traced_weights(result.inputs[0])
    chain = weights and _traced_scores(weights.scores)
    if not (weights and chain):
        return None
    first = chain[0][0]
    members = [*(node for node, _ in chain), *weights.nodes, result]
    (*batch, rows, keys), width = first.shape, result.shape[-1]
    size, count = first.inputs[0].shape[-1], math.prod(batch)
    fits = rows >= FEWEST_QUERIES and max(size, width) <= LARGEST_HEAD and keys > 1
    same_rows = result.inputs[0].shape[-2:] == (rows, keys) and result.size == count * rows * width
    if not (fits and same_rows and graph.shows_only_last(members)):
        return None

    def as_matrices(
        x: Node, shape: Shape, matrix: Shape, scaled: bool = False
    ) -> tuple[Addressed, list[Node]] | None:
        is_transparent = (lambda x: only_moves(x) or _is_scaling(x)) if scaled else only_moves
        return addressed(x, lambda a: a.broadcast(shape).reshaped((count, *matrix)), is_transparent)

    found = [
        as_matrices(first.inputs[0], (*batch, rows, size), (rows, size), scaled=True),
        as_matrices(first.inputs[1], (*batch, size, keys), (size, keys), scaled=True),
        as_matrices(result.inputs[1], (*result.shape[:-2], keys, width), (keys, width)),
    ]
    # Each step has the position of the score among its arguments, and its other arguments.
    scalings = [node for own in found[:2] if own for node in own[1] if _is_scaling(node)]
    steps = [
        *((node, 0) for node in scalings),
        *((x, at) for x, at in chain[1:] if isinstance(x.op, Elementwise)),
    ]
    for node, score in steps:
        shape = (1,) * (node.rank - 1) + (first.size,) if node in scalings else node.shape
        found += [
            as_matrices(x, shape, (rows, keys)) for at, x in enumerate(node.inputs) if at != score
        ]
    if mask := weights.row_mask:
        found.append(as_matrices(mask.inputs[0], (*mask.shape[:-1], 1), (rows, 1)))
    operands = [own[0] for own in found if own]
    if len(operands) < len(found) or len(steps) > MOST_STEPS:
        return None
    op = Attention(_numbered(steps, len(operands) - 3), weights.zeroes_nan, bool(mask))
    task = Task(op, tuple(x.operand for x in operands), Operand((count, rows, width), "float32"))
    return Region(
        key=json.dumps(["attention", task.id]),
        title=task.title,
        inputs=tuple(x.source for x in operands),
        results=(result,),
        alternatives=("fused", "apart"),
        rebuilds={"fused": functools.partial(_fused, result, task)},
    )


def _fused(result: Node, task: Task, inputs: Sequence[Node]) -> list[Node]:
    return [Builder(result.name).reshape(Node(result.name, task, tuple(inputs)), result.shape)]


def _numbered(steps: Sequence[tuple[Node, int]], operands: int) -> tuple[Step[Elementwise], ...]:
    """The steps, reading the score before each, and the further operands in their order."""
    numbered, following = [], iter(range(1, operands + 1))
    for done, (node, score) in enumerate(steps):
        assert isinstance(node.op, Elementwise)
        before = operands + done if done else 0
        arguments = (before if at == score else next(following) for at in range(len(node.inputs)))
        numbered.append(Step(node.op, tuple(arguments)))
    return tuple(numbered)


def _traced_weights(node: Node) -> _Weights | None:
    """Matches a softmax of the last axis, behind any reshapes and replacements by zero."""
    inner = node.inputs[-1] if node.inputs else node
    if _keeps_rows(node):
        found = _traced_weights(inner)
        return found and replace(found, nodes=[*found.nodes, node])
    if _is(node, "where") and node.inputs[1].size == 1 and node.inputs[1].value == 0:
        condition, found = node.inputs[0], _traced_weights(inner)
        if found is None or inner.shape != node.shape:
            return None
        if test := _nan_test(condition, inner):
            return replace(found, nodes=[*found.nodes, *test, node], zeroes_nan=True)
        if condition.shape[-1] == 1 and not found.row_mask:
            return replace(found, nodes=[*found.nodes, node], row_mask=node)
        return None
    if not _is(node, "div"):
        return None
    powers, total = node.inputs
    if not (_is(powers, "exp") and _reduces(total, "sum", powers) and _is(powers.inputs[0], "sub")):
        return None
    scores, top = (lowered := powers.inputs[0]).inputs
    return (
        _Weights([top, lowered, powers, total, node], scores)
        if _reduces(top, "max", scores)
        else None
    )


def _nan_test(condition: Node, x: Node) -> list[Node]:
    """The nodes of a condition that is true where x is NaN, or none if it is another."""
    if not _is(condition, "xor"):
        return []
    equal, flip = condition.inputs
    is_test = _is(equal, "equal") and equal.inputs == (x, x) and flip.size == 1 and flip.value
    return [equal, condition] if is_test else []


def _traced_scores(node: Node, budget: int = 2 * MOST_STEPS) -> list[tuple[Node, int]] | None:
    """The nodes from a matrix product to the scores, each with the position of the one before."""
    if _is_product(node):
        return [(node, 0)]
    function = node.op.function if isinstance(node.op, Elementwise) else ""
    for at in (0,) if _keeps_rows(node) else MONOTONIC.get(function, ()):
        x = node.inputs[at]
        if (
            budget
            and x.size == node.size
            and node.inputs.count(x) == 1
            and (chain := _traced_scores(x, budget - 1))
        ):
            return [*chain, (node, at)]
    return None


def _is_product(node: Node) -> bool:
    return isinstance(node.op, Dense) and node.dtype == "float32"


def _is(node: Node, function: str) -> bool:
    return isinstance(node.op, Elementwise) and node.op.function == function


def _reduces(node: Node, function: str, x: Node) -> bool:
    return node.op == Reduce(function, (x.rank - 1,)) and node.inputs == (x,)


def _keeps_rows(node: Node) -> bool:
    return isinstance(node.op, Reshape) and node.shape[-1:] == node.inputs[0].shape[-1:]


def _is_scaling(node: Node) -> bool:
    """Whether a node multiplies or divides by a modest constant."""
    if not (_is(node, "mul") or _is(node, "div")) or node.inputs[1].size > 1:
        return False
    value = node.inputs[1].value
    return value is not None and 1 / LARGEST_MOVED_SCALE <= abs(value.item()) <= LARGEST_MOVED_SCALE
