"""What importers and rewrites build nodes with."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tilewright.graph.elementwise import COMPARISONS, Elementwise
from tilewright.graph.model import Graph, Node, apply, in_order
from tilewright.graph.ops import Constant, Input, Reshape, Transpose
from tilewright.graph.tensor import (
    DTYPES,
    MAX_ELEMENTS,
    MAX_WEIGHT_BYTES,
    Array,
    Op,
    Shape,
    ShapeError,
    Unsupported,
    permuted,
    require,
)


class TooLarge(ShapeError):
    """A tensor is over the limit on size."""


def check_weight_bytes(count: int) -> None:
    if count > MAX_WEIGHT_BYTES:
        raise TooLarge(
            f"{count >> 20:,} MiB of constants are over the limit of {MAX_WEIGHT_BYTES >> 20:,} MiB"
        )


@dataclass(frozen=True)
class Builder:
    """Makes the nodes of one layer of a model, all under that layer's name."""

    name: str

    def apply(self, op: Op, *inputs: Node) -> Node:
        node = apply(self.name, op, *inputs)
        if node.size > MAX_ELEMENTS:
            raise TooLarge(
                f"a tensor of shape {list(node.shape)} is over the limit of "
                f"{MAX_ELEMENTS:,} elements"
            )
        if isinstance(op, Constant):
            check_weight_bytes(op.value.nbytes)
        return node

    def constant(self, value: ArrayLike, dtype: str | None = None) -> Node:
        return self.apply(Constant(np.asarray(value, dtype)))

    def known(self, node: Node, role: str) -> Array:
        """The value of an operand that has to be known when compiling."""
        if any(isinstance(x.op, Input) for x in in_order([node])):
            raise Unsupported(f"{role} computed at run time")
        return Graph({}, {role: node}).evaluate({})[role]

    def integers(self, node: Node, role: str) -> Shape:
        require(node.dtype.startswith("int"), f"its {role} must be integers, not {node.dtype}")
        return tuple(self.known(node, role).ravel().tolist())

    def reshape(self, x: Node, shape: Shape) -> Node:
        if isinstance(x.op, Reshape):
            x = x.inputs[0]
        if x.shape == shape:
            return x
        node = self.apply(Reshape(shape), x)
        return node if x.value is None else self.constant(x.value.reshape(shape))

    def with_rank(self, x: Node, rank: int) -> Node:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Node, order: Shape) -> Node:
        if order == tuple(range(x.rank)):
            return x
        node = self.apply(Transpose(order), x)
        return node if x.value is None else self.constant(x.value.transpose(order))

    def merged_transpose(self, x: Node, order: Shape) -> Node:
        """Like `transpose`, but two in a row become one or none."""
        if isinstance(x.op, Transpose):
            return self.transpose(x.inputs[0], permuted(x.op.order, order))
        return self.transpose(x, order)

    def channels_last(self, x: Node) -> Node:
        return self.transpose(x, (0, *range(2, x.rank), 1))

    def channels_first(self, x: Node) -> Node:
        return self.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))

    def math(self, function: str, *operands: Node | float) -> Node:
        """An elementwise primitive with NumPy's broadcasting. Numbers take the tensors' dtype."""
        dtype = [x for x in operands if isinstance(x, Node)][-1].dtype
        nodes = [x if isinstance(x, Node) else self.constant(x, dtype) for x in operands]
        rank = max(x.rank for x in nodes)
        op = Elementwise(function, "bool" if function in COMPARISONS else dtype)
        return self.apply(op, *(self.with_rank(x, rank) for x in nodes))

    def cast(self, x: Node, dtype: str) -> Node:
        if x.dtype == dtype:
            return x
        op = Elementwise("cast", dtype)
        if x.value is None and x.dtype in DTYPES:
            return self.apply(op, x)
        return self.constant(op.evaluate(self.known(x, f"{x.dtype} data")))


def axis_of(x: Node, axis: int, rank: int | None = None) -> int:
    """Resolves an axis that may count from the end."""
    rank = x.rank if rank is None else rank
    require(-rank <= axis < rank, f"axis {axis} does not exist in {list(x.shape)}")
    return axis % rank
