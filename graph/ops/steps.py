"""Steps: the representation of a kernel's prologue, row-wise body and epilogue.

A list of steps works on a list of values. That starts as the inputs, and each step appends its
result. An argument of a step is a position in the list, or a literal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.tensor import Array, TensorType

Operation = TypeVar("Operation", bound=Elementwise | Reduce, covariant=True)
Value = TypeVar("Value")


@dataclass(frozen=True)
class Literal:
    """A number that is written into the code, such as the zero of a ReLU."""

    value: float
    dtype: str

    def as_array(self) -> Array:
        return np.asarray(self.value, self.dtype)


@dataclass(frozen=True)
class Step(Generic[Operation]):
    """One operation on earlier values: elementwise, or a reduction of each row."""

    op: Operation
    arguments: tuple[int | Literal, ...]

    def arguments_from(
        self, value_at: Callable[[int], Value], value_of: Callable[[Literal], Value]
    ) -> list[Value]:
        """The arguments, with positions resolved by `value_at` and literals by `value_of`."""
        return [value_at(a) if isinstance(a, int) else value_of(a) for a in self.arguments]

    def arrays_from(self, values: Sequence[Array]) -> list[Array]:
        return self.arguments_from(values.__getitem__, Literal.as_array)

    def describe(self) -> list[object]:
        """The step as it stands in a task's key."""
        name = self.op.function
        if isinstance(self.op, Elementwise) and name in ("cast", "bitcast"):
            name = f"{name}_{self.op.dtype}"
        return [name, *(a if isinstance(a, int) else repr(a.value) for a in self.arguments)]


ElementwiseSteps = tuple[Step[Elementwise], ...]
Steps = tuple[Step[Elementwise | Reduce], ...]


def evaluate_steps(steps: Steps, inputs: Sequence[Array]) -> Array:
    """Evaluates steps in NumPy, and returns the last value."""
    values = list(inputs)
    for step in steps:
        values.append(step.op.evaluate(*step.arrays_from(values)))
    return values[-1]


def infer_steps(steps: Steps, inputs: Sequence[TensorType]) -> list[TensorType]:
    """The types of the inputs, and then of each step's result."""
    types, ones = list(inputs), (1,) * inputs[0].rank
    for step in steps:
        arguments = step.arguments_from(types.__getitem__, lambda x: TensorType(ones, x.dtype))
        types.append(step.op.infer(*arguments))
    return types
