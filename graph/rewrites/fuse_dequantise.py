"""Spares a microcontroller the decoded copy of a tensor, which is four times its size."""

from collections.abc import Callable

from tilewright.graph.integer_layers import BYTES
from tilewright.graph.model import Node, apply
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Pool
from tilewright.graph.prologue import Prologue
from tilewright.graph.task import Literal, Step

LONGEST = 4  # steps, which a pool repeats for each window that a value is in


def fuse_dequantise(node: Node, sole: Callable[[Node], bool]) -> Node:
    if not isinstance(node.op, Pool | Reduce):
        return node
    (x,), steps = node.inputs, list[Step]()
    while x.dtype not in BYTES:
        tensors = [own for own in x.inputs if own.value is None or own.size > 1]
        plain = len(tensors) == 1 and tensors[0].shape == x.shape and sole(x)
        if not (plain and isinstance(x.op, Elementwise) and len(steps) < LONGEST):
            return node
        steps.insert(0, Step(x.op, tuple(0 if y in tensors else _literal(y) for y in x.inputs)))
        x = tensors[0]
    return apply(node.name, Prologue(tuple(steps), node.op), x) if steps else node


def _literal(x: Node) -> Literal:
    assert x.value is not None
    return Literal(x.value.item(), x.dtype)
