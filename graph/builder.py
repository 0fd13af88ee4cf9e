"""The node builder that importers and rewrites use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tilewright.graph.model import Graph, Node, apply, in_order
from tilewright.graph.ops.basic import (
    Concat,
    Constant,
    Gather,
    Input,
    Pad,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from tilewright.graph.ops.control import Begin, Control
from tilewright.graph.ops.elementwise import COMPARISONS, Elementwise
from tilewright.graph.ops.empty import result_of_nothing
from tilewright.graph.ops.folding import fold
from tilewright.graph.ops.padded import COUNT, ComputedSize, SizeInput
from tilewright.graph.sizes import Dim, Size, depends_on_data, symbols_of
from tilewright.graph.tensor import (
    DTYPES,
    INTEGERS,
    MAX_ELEMENTS,
    MAX_WEIGHT_BYTES,
    NARROW_FLOATS,
    Array,
    Op,
    Shape,
    ShapeError,
    Unsupported,
    broadcast,
    permuted,
    replaced,
    require,
)

TO_BFLOAT16 = Elementwise("cast", "bfloat16")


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

    def named(self, name: str) -> Self:
        return replace(self, name=name)

    def apply(self, op: Op, *inputs: Node) -> Node:
        """Applies an operator. No node that it makes reads or computes an empty tensor."""
        node = apply(self.name, op, *inputs)
        self.check_size(node.shape)
        if isinstance(op, Constant):
            check_weight_bytes(op.value.nbytes)
        if not inputs:
            return node
        if (value := result_of_nothing(op, node.task.operands, node.task.result)) is not None:
            return self.constant(value)
        if isinstance(op, Concat) and not all(x.size for x in inputs):
            return self.concat([x for x in inputs if x.size], op.axis)
        return node

    def check_size(self, shape: Shape) -> None:
        if prod(shape) > MAX_ELEMENTS:
            raise TooLarge(
                f"a tensor of shape {list(shape)} is over the limit of {MAX_ELEMENTS:,} elements"
            )

    def constant(self, value: ArrayLike, dtype: str | None = None) -> Node:
        return self.apply(Constant(np.asarray(value, dtype)))

    def number(self, value: float, dtype: str) -> Node:
        if dtype in INTEGERS:
            limits = np.iinfo(dtype)
            require(limits.min <= value <= limits.max, f"{value} does not fit in {dtype}")
        return self.constant(value, dtype)

    def known(self, node: Node, role: str) -> Array:
        """The value of an operand that has to be known when compiling."""
        if not is_known(node):
            raise Unsupported(f"{role} computed at run time")
        return Graph({}, {role: node}).evaluate({})[role]

    def integers(self, node: Node, role: str) -> Shape:
        require(node.dtype.startswith("int"), f"its {role} must be integers, not {node.dtype}")
        return tuple(self.known(node, role).ravel().tolist())

    def reshape(self, x: Node, shape: Shape) -> Node:
        if x.shape != shape and isinstance(x.op, Reshape):
            x = x.inputs[0]
        return x if x.shape == shape else self._folded(Reshape(shape), x)

    def with_rank(self, x: Node, rank: int) -> Node:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Node, order: Shape) -> Node:
        return x if order == tuple(range(x.rank)) else self._folded(Transpose(order), x)

    def merged_transpose(self, x: Node, order: Shape) -> Node:
        """Transposes `x`, merging with a transpose that produced it into one or none."""
        if isinstance(x.op, Transpose):
            return self.transpose(x.inputs[0], permuted(x.op.order, order))
        return self.transpose(x, order)

    def channels_last(self, x: Node) -> Node:
        return self.transpose(x, (0, *range(2, x.rank), 1))

    def channels_first(self, x: Node) -> Node:
        return self.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))

    def sliced(self, x: Node, ranges: Mapping[int, range]) -> Node:
        """Slices `x`. `ranges` has, for some axes, the coordinates to keep."""
        kept = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        if kept == list(map(range, x.shape)):
            return x
        starts, steps = tuple(r.start for r in kept), tuple(r.step * (len(r) > 1) for r in kept)
        return self._folded(Slice(starts, steps, tuple(map(len, kept))), x)

    def expand(self, x: Node, shape: Shape) -> Node:
        shape = broadcast(x.shape, shape)
        x = self.with_rank(x, len(shape))
        steps = tuple(int(size > 1) for size in x.shape)
        return x if x.shape == shape else self._folded(Slice((0,) * x.rank, steps, shape), x)

    def gather(self, x: Node, indices: Node, axis: int) -> Node:
        op, listed = Gather(axis), self.reshape(indices, (indices.size,))
        op.infer(x.operand, listed.operand)
        if is_known(listed):
            listed = self.constant(values := self.known(listed, "indices"))
            op.check(values, x.shape)
        return self.reshape(self._folded(op, x, listed), replaced(x.shape, axis, *indices.shape))

    def padded(self, x: Node, axis: int, before: int, after: int) -> Node:
        """Pads `x` with zeros along one axis. A negative amount crops."""
        none = (0,) * x.rank
        return self.apply(Pad(replaced(none, axis, before), replaced(none, axis, after), 0), x)

    def padded_to(self, x: Node, axis: int, length: int) -> Node:
        """`x` with zeros at the end of an axis, if that is shorter than `length`."""
        return self.padded(x, axis, 0, length - x.shape[axis]) if x.shape[axis] < length else x

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else self.apply(Concat(axis), *parts)

    def folded(self, node: Node) -> Node:
        """A node as a constant if all of its operands are constants, and otherwise as it is."""
        constants = [x.op for x in node.inputs if isinstance(x.op, Constant)]
        if not constants or len(constants) < len(node.inputs) or isinstance(node.op, Control):
            return node
        check_weight_bytes(node.task.result.nbytes)
        return self.apply(fold(node.op, constants))

    def _folded(self, op: Op, *inputs: Node) -> Node:
        return self.folded(self.apply(op, *inputs))

    def reduce(self, function: str, x: Node, axes: Iterable[int]) -> Node:
        """Reduces `x` over some axes, which stay with size one."""
        axes = tuple(sorted({axis_of(x, axis) for axis in axes}))
        if function == "mean" and x.dtype in INTEGERS and x.size:  # the sum needs more bits
            total = self.reduce("sum", x if x.dtype == "uint64" else self.cast(x, "int64"), axes)
            return self.cast(self.math("div", total, x.size // total.size), x.dtype)
        if x.dtype == "bool":
            return self.cast(self.reduce(function, self.cast(x, "uint8"), axes), "bool")
        return self._folded(Reduce(function, axes), x) if axes else x

    def coordinates(self, x: Node, axis: int, dtype: str = "int64") -> Node:
        """Each element's position along an axis, in a shape that broadcasts against x."""
        shape = replaced((1,) * x.rank, axis, x.shape[axis])
        return self.constant(np.arange(x.shape[axis]).reshape(shape), dtype)

    def math(self, function: str, *operands: Node | float) -> Node:
        """An elementwise primitive with NumPy's broadcasting. Numbers take the tensors' dtype."""
        dtype = [x for x in operands if isinstance(x, Node)][-1].dtype
        nodes = [x if isinstance(x, Node) else self.number(x, dtype) for x in operands]
        rank = max(x.rank for x in nodes)
        op = Elementwise(function, "bool" if function in COMPARISONS else dtype)
        return self.apply(op, *(self.with_rank(x, rank) for x in nodes))

    def clamped(self, x: Node, low: Node | float, high: Node | float) -> Node:
        """`x` kept between two bounds. Where they cross, `high` holds."""
        return self.math("min", self.math("max", x, low), high)

    def invalid_if_negative(self, indices: Node, size: int) -> Node:
        """Indices along an axis of this size, of which a negative one fails the run.

        A gather or a scatter would otherwise count it from the end.
        """
        return self.math("where", self.math("less", indices, 0), size, indices)

    def quantise(self, x: Node, zero: Node) -> Node:
        """Quantises `x` to the type of the zero point."""
        return self.math("quantise", x, zero)

    def cast(self, x: Node, dtype: str) -> Node:
        if x.dtype == dtype:
            return x
        if {x.dtype, dtype} & {*NARROW_FLOATS} and "float32" not in (x.dtype, dtype):
            x = self.cast(x, "float32")
        # A bfloat16 is stored only for an output. Other readers take the float32 behind it.
        if x.op == TO_BFLOAT16:
            return x.inputs[0]
        if dtype == "bfloat16":
            return self.apply(TO_BFLOAT16, self.math("round_to_bfloat16", x))
        op = Elementwise("cast", dtype)
        # Not every target has float64, so constants leave it now, whatever the level.
        is_folded = x.value is not None or (x.dtype == "float64" and is_known(x))
        if not is_folded and x.dtype in DTYPES:
            return self.apply(op, x)
        return self.apply(fold(op, [Constant(self.known(x, f"{x.dtype} data"))]))

    def bitcast(self, x: Node, dtype: str) -> Node:
        """The same bits as another type of the same size."""
        sizes = {np.dtype(own).itemsize for own in (x.dtype, dtype)}
        require(len(sizes) == 1, f"{x.dtype} and {dtype} differ in size")
        if x.dtype == dtype:
            return x
        if "bool" in (x.dtype, dtype):  # a kernel holds a boolean in one bit
            byte = self.cast(x, "uint8") if x.dtype == "bool" else self.bitcast(x, "uint8")
            return self.cast(byte, "bool") if dtype == "bool" else self.bitcast(byte, dtype)
        return self._folded(Elementwise("bitcast", dtype), x)


def count_node(size: Dim, holding: Callable[[Dim], Node]) -> Node:
    """A node that holds a size: a constant, or a new input that is named after the size.

    One that depends on the data is computed from its symbols, whose nodes `holding` gives.
    """
    if isinstance(size, int):
        return Builder("size").constant([size], COUNT.dtype)
    if depends_on_data(size):
        symbols = (holding(Size.of(symbol)) for symbol in symbols_of(size))
        return Builder(f"size {size}").apply(ComputedSize(size), *symbols)
    op = SizeInput(COUNT, size)
    return Builder(op.input_name).apply(op)


def is_known(node: Node) -> bool:
    """Whether a node's value is fixed when compiling."""
    return not any(isinstance(x.op, Input | Begin) for x in in_order([node]))


def axis_of(x: Node, axis: int, rank: int | None = None) -> int:
    """Resolves an axis that may count from the end."""
    rank = x.rank if rank is None else rank
    require(-rank <= axis < rank, f"axis {axis} does not exist in {list(x.shape)}")
    return axis % rank


def axes_of(x: Node, axes: Iterable[int], rank: int | None = None) -> Shape:
    resolved = tuple(axis_of(x, axis, rank) for axis in axes)
    require(len(set(resolved)) == len(resolved), f"it names one of its axes {list(resolved)} twice")
    return resolved
