"""Computes a value before it is repeated, and not after.

Exporters expand a padding mask to [queries, keys] first, and then invert and scale it. Repeated
last, it stays small, and fused attention reads it without repeating it at all.
"""

from collections.abc import Callable

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Slice
from tilewright.graph.ops.elementwise import Elementwise


def sink_broadcast(node: Node, sole: Callable[[Node], bool]) -> Node:
    """Shrinks an elementwise node on the axes along which none of its operands varies."""
    if not isinstance(node.op, Elementwise):
        return node
    # Constants come last, since looking at one takes a pass over it.
    operands = sorted(node.inputs, key=lambda x: x.value is not None)
    repeated = {
        axis: range(1)
        for axis, size in enumerate(node.shape)
        if size > 1 and all(_repeats(x, axis) for x in operands)
    }
    if not repeated:
        return node
    g = Builder(node.name)
    return g.expand(g.apply(node.op, *(_first_of(g, x, repeated) for x in node.inputs)), node.shape)


def _repeats(x: Node, axis: int) -> bool:
    """Whether x is known to be the same all along an axis."""
    if x.value is None:
        return x.shape[axis] == 1 or (isinstance(x.op, Slice) and x.op.steps[axis] == 0)
    bits = x.value.view(f"u{x.value.itemsize}")  # since 0 equals -0, and NaN nothing
    return bool((bits == bits.take([0], axis)).all())


def _first_of(g: Builder, x: Node, axes: dict[int, range]) -> Node:
    """x with some axes cut to their first element."""
    if not isinstance(x.op, Slice):
        return g.sliced(x, axes)
    (source,), shape = x.inputs, [1 if at in axes else size for at, size in enumerate(x.shape)]
    whole = tuple(shape) == source.shape and all(
        step == 1 or size == 1 for step, size in zip(x.op.steps, shape, strict=True)
    )
    return source if whole else g.apply(Slice(x.op.starts, x.op.steps, tuple(shape)), source)
