"""Fuses dequantising into a pool or a reduction, which spares a microcontroller a float copy."""

from collections.abc import Callable

from tilewright.graph.integer_layers import BYTES
from tilewright.graph.model import Node, apply
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Pool
from tilewright.graph.ops.prologue import Prologue
from tilewright.graph.ops.steps import Literal, Step

LONGEST = 4  # steps, which a pool repeats for each window that a value is in


def fuse_dequantise(node: Node, sole: Callable[[Node], bool]) -> Node:
    if not isinstance(node.op, Pool | Reduce):
        return node
    (x,), chain = node.inputs, list[tuple[Elementwise, Node, Node]]()
    while x.dtype not in BYTES:
        tensors = [own for own in x.inputs if own.value is None or own.size > 1]
        plain = len(tensors) == 1 and tensors[0].shape == x.shape and sole(x)
        if not (plain and isinstance(x.op, Elementwise) and len(chain) < LONGEST):
            return node
        chain.insert(0, (x.op, x, tensors[0]))
        x = tensors[0]
    steps = tuple(
        Step(op, tuple(position if y is tensor else _literal(y) for y in link.inputs))
        for position, (op, link, tensor) in enumerate(chain)
    )
    return apply(node.name, Prologue(steps, node.op), x) if steps else node


def _literal(x: Node) -> Literal:
    assert x.value is not None
    return Literal(x.value.item(), x.dtype)
