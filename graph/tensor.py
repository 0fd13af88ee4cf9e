"""Tensor types, the interface of an operator, and the limits on a model's size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any, ClassVar, Self

import ml_dtypes  # noqa: F401  (it gives NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float32", "float64")  # that arithmetic is done in
HALVES = ("float16", "bfloat16")
FLOAT8S = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
NARROW_FLOATS = (*HALVES, *FLOAT8S)  # these are only moved, and cast to or from float32
DTYPES = (*FLOATS, *NARROW_FLOATS, *INTEGERS, "bool")
MAX_ELEMENTS = 2**30
MAX_NODES = 20_000
MAX_WEIGHT_BYTES = 1900 * 2**20  # a library's code must reach its data with 32-bit offsets


class ShapeError(Exception):
    """The operands do not fit the operator. The importer adds the node's name."""

    place = ""  # that name, once it is added


class Unsupported(Exception):
    """A valid use of an operator that Tilewright cannot compile."""


@dataclass(frozen=True)
class TensorType:
    """A shape and an element type."""

    shape: Shape
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Op(ABC):
    """An operator with one result. Subclasses are frozen dataclasses of its attributes."""

    name: ClassVar[str]  # in a task's key; by default, that of the class in lower case

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    @abstractmethod
    def infer(self, *operands: TensorType) -> TensorType:
        """The type of the result, or a ShapeError."""

    @abstractmethod
    def evaluate(self, *operands: Array) -> Array:
        """The NumPy reference that generated code is checked against."""

    def attributes(self) -> dict[str, object]:
        """The fields that the operator adds to a task's key."""
        return {"attributes": asdict(self)} if is_dataclass(self) else {}

    @classmethod
    def from_attributes(cls, fields: Mapping[str, Any], operands: Sequence[TensorType]) -> Self:
        """Rebuilds the operator from a key's fields. This handles numbers, strings and tuples."""
        stored = fields.get("attributes", {}).items()
        return cls(**{name: tuple(x) if isinstance(x, list) else x for name, x in stored})

    def multiplies(self, *operands: TensorType) -> int:
        """The multiply-adds of the plain algorithm. By default, one for each result."""
        return self.infer(*operands).size

    @property
    def number_format(self) -> str:
        """For people: the format of its products or weights, if that is not its operands' type."""
        return ""

    @property
    def tolerance_factor(self) -> float:
        """How many times the usual tolerance a right kernel may be from the reference."""
        return 1

    def test_input(self, position: int, sample: Array) -> Array:
        """An operand to check kernels on, from a random sample that may be outside its domain."""
        return sample


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def require_condition(x: TensorType) -> None:
    """Refuses the condition of a branch, a loop or a check unless it is one boolean."""
    require((x.size, x.dtype) == (1, "bool"), "its condition is no boolean")


def broadcast(*shapes: Shape) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"the shapes {listed} cannot be broadcast together") from None


def permuted(values: Shape, order: Shape) -> Shape:
    return tuple(values[axis] for axis in order)


def replaced(values: Shape, axis: int, *new: int) -> Shape:
    return (*values[:axis], *new, *values[axis + 1 :])


def inverse(order: Shape) -> Shape:
    return tuple(order.index(axis) for axis in range(len(order)))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
