"""The sources of a graph, and the operators that move or reduce data."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tilewright.graph.ops.encoded import Encoded
from tilewright.graph.tensor import Array, Op, Shape, TensorType, permuted, replaced, require


@dataclass(frozen=True)
class Input(Op):
    """An input of the graph, whose value arrives at run time."""

    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, *operands: Array) -> Array:
        raise LookupError("an input has no value of its own")


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A value that is known when compiling."""

    value: Array
    encoded: Encoded | None = None  # the same value, as compact as the file has it
    widened: bool = False  # it was computed from a compact constant, and has no such form itself

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.value.shape, self.value.dtype.name)

    def evaluate(self, *operands: Array) -> Array:
        return self.value


@dataclass(frozen=True)
class Reshape(Op):
    """Gives a tensor another shape, with its elements in the same order."""

    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(
            min(self.shape, default=0) >= 0 and math.prod(self.shape) == x.size,
            f"it cannot reshape {list(x.shape)} into {list(self.shape)}",
        )
        return replace(x, shape=self.shape)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    """Permutes the axes of a tensor."""

    order: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(
            sorted(self.order) == list(range(x.rank)),
            f"{list(self.order)} is not an order of the axes of {list(x.shape)}",
        )
        return replace(x, shape=permuted(x.shape, self.order))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].transpose(self.order)


@dataclass(frozen=True)
class Copy(Op):
    """Stores the elements that its operand's strided access addresses, side by side."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, operands[0].dtype)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]


@dataclass(frozen=True)
class Slice(Op):
    """Evenly spaced elements along each axis. A step may be negative, or zero to repeat one."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return replace(operands[0], shape=self.shape)

    def evaluate(self, *operands: Array) -> Array:
        axes = zip(self.starts, self.steps, self.shape, strict=True)
        places = [start + step * np.arange(size) for start, step, size in axes]
        return np.asarray(operands[0][np.ix_(*places)])


@dataclass(frozen=True)
class Gather(Op):
    """Picks along one axis by a list of indices. A negative one counts from the end."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        x, indices = operands
        whole = indices.dtype.startswith("int") or indices.dtype == "uint8"
        require(whole, f"its indices are {indices.dtype}, not integers")
        return replace(x, shape=replaced(x.shape, self.axis, indices.size))

    def evaluate(self, *operands: Array) -> Array:
        x, indices = operands
        self.check(indices, x.shape)
        return np.take(x, indices, self.axis)

    def check(self, indices: Array, shape: Shape) -> None:
        size = shape[self.axis]
        inside = (indices >= np.int64(-size)) & (indices < np.int64(size))
        require(bool(inside.all()), f"an index lies outside {list(shape)}")


@dataclass(frozen=True)
class Concat(Op):
    """Joins tensors along one axis."""

    axis: int
    in_place: tuple[bool, ...] = ()  # the operands that their producers write into the result

    def infer(self, *operands: TensorType) -> TensorType:
        first, axis = operands[0], self.axis
        rests = {(x.dtype, x.rank, x.shape[:axis], x.shape[axis + 1 :]) for x in operands}
        require(len(rests) == 1, f"it cannot join {', '.join(map(str, operands))} on axis {axis}")
        total = sum(x.shape[axis] for x in operands)
        return replace(first, shape=replaced(first.shape, axis, total))

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds a tensor with a constant. A negative amount crops."""

    before: Shape
    after: Shape
    value: float

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        shape = tuple(map(sum, zip(x.shape, self.before, self.after, strict=True)))
        require(min(shape, default=0) >= 0, f"it crops more than all of {list(x.shape)} away")
        return replace(x, shape=shape)

    def keeps_nothing(self, shape: Shape) -> bool:
        """Whether the result holds only the constant. The builder then makes no node."""
        sides = zip(shape, self.before, self.after, strict=True)
        return any(size + min(a, 0) + min(b, 0) <= 0 for size, a, b in sides)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        sides = list(zip(x.shape, self.before, self.after, strict=True))
        kept = x[tuple(slice(max(-a, 0), size + min(b, 0)) for size, a, b in sides)]
        widths = [(max(a, 0), max(b, 0)) for _, a, b in sides]
        return np.pad(kept, widths, constant_values=self.value)


@dataclass(frozen=True)
class Reduce(Op):
    """The sum, mean, prod, min or max over some axes, which stay with size one."""

    function: str
    axes: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return replace(x, shape=tuple(1 if a in self.axes else n for a, n in enumerate(x.shape)))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        wide = x.astype(np.float64) if x.dtype.kind == "f" else x
        with np.errstate(all="ignore"):
            result = getattr(wide, self.function)(axis=self.axes, keepdims=True)
            return np.asarray(result).astype(x.dtype)
