"""A task: all that one kernel computes, without the names and weights of any one model."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.graph.ops.basic import Gather
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Convolution, Pool, Tunable
from tilewright.graph.tensor import Array, Op, Shape, TensorType, inverse, permuted

TITLE_STEPS = 8  # of a tail, beyond which a title leaves some out


@dataclass(frozen=True)
class Operand(TensorType):
    """A tensor as the operator sees it, and how it lies in memory."""

    constant: bool = False
    layout: Shape = ()  # the axes from slowest to fastest in memory; empty if in order
    within: Shape = ()  # the stored shape of a larger tensor that it is a part of, with gaps

    @property
    def stored_shape(self) -> Shape:
        return permuted(self.shape, self.layout) if self.layout else self.shape

    @property
    def strides(self) -> Shape:
        """Of the stored axes, in elements."""
        whole = self.within or self.stored_shape
        return tuple(math.prod(whole[axis + 1 :]) for axis in range(self.rank))

    @property
    def span(self) -> int:
        """The elements from its first to its last, gaps included."""
        return 1 + sum((n - 1) * s for n, s in zip(self.stored_shape, self.strides, strict=True))

    def from_stored(self, array: Array) -> Array:
        return array.transpose(inverse(self.layout)) if self.layout else array

    def to_stored(self, array: Array) -> Array:
        return array.transpose(self.layout) if self.layout else array

    def describe(self) -> dict[str, object]:
        fields = {
            "shape": self.shape,
            "dtype": self.dtype if self.dtype != "float32" else None,
            "constant": self.constant,
            "layout": self.layout,
            "within": self.within,
        }
        return {name: value for name, value in fields.items() if value}


@dataclass(frozen=True)
class Literal:
    """A threshold that is written into the code, such as the zero of a ReLU."""

    value: float
    dtype: str


@dataclass(frozen=True)
class Step:
    """One operation of a fused tail.

    An argument is a literal or a position in the list of values, which holds the operator's
    result, then the tail's operands, then the result of each step so far.
    """

    op: Elementwise
    arguments: tuple[int | Literal, ...]

    def arguments_from(self, values: Sequence[Array]) -> list[Array]:
        return [
            values[a] if isinstance(a, int) else np.asarray(a.value, a.dtype)
            for a in self.arguments
        ]

    def describe(self) -> list[object]:
        name = f"cast_{self.op.dtype}" if self.op.function == "cast" else self.op.function
        return [name, *(a if isinstance(a, int) else repr(a.value) for a in self.arguments)]


@dataclass(frozen=True)
class Task:
    op: Op
    operands: tuple[Operand, ...]
    result: Operand
    epilogue: tuple[Step, ...] = ()
    epilogue_operands: tuple[Operand, ...] = ()

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.operands + self.epilogue_operands

    @property
    def can_fault(self) -> bool:
        """Whether its kernel takes, after the result, a flag to set for an index out of range."""
        if not isinstance(self.op, Gather) or self.operands[1].constant:
            return False
        return self.operands[1].dtype != "uint8" or self.operands[0].shape[self.op.axis] < 256

    @property
    def tunable(self) -> Tunable:
        assert isinstance(self.op, Tunable)
        return self.op

    @cached_property
    def key(self) -> str:
        """Canonical JSON. Logs are indexed by it, so what it gives for a task must never change."""
        fields = {
            "op": self.tunable.name,
            **self.tunable.attributes(),
            "operands": [operand.describe() for operand in self.operands],
            "result": self.result.describe(),
            "tail": [step.describe() for step in self.epilogue],
            "tail_operands": [operand.describe() for operand in self.epilogue_operands],
        }
        present = {name: value for name, value in fields.items() if value}
        return json.dumps(present, sort_keys=True, separators=(",", ":"))

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:12]

    @cached_property
    def without_epilogue(self) -> "Task":
        """Without its tail. Tasks that are the same bare have the same knobs, and like times."""
        plain = self.op.infer(*self.operands)
        return Task(
            self.op, self.operands, Operand(plain.shape, plain.dtype, layout=self.result.layout)
        )

    @cached_property
    def multiplies(self) -> int:
        return self.tunable.multiplies(*self.operands)

    @property
    def title(self) -> str:
        """One line for people: `conv2d 1x56x56x64 k3x3 s2x2 -> 128 +add+max`."""

        def crossed(sizes: Sequence[int]) -> str:
            return "x".join(map(str, sizes))

        name = getattr(self.op, "function", type(self.op).__name__.lower())
        words = [
            self.op.name if isinstance(self.op, Tunable) else name,
            crossed(self.operands[0].shape) or "1",
        ]
        if isinstance(self.op, Convolution | Pool):
            words.append("k" + crossed([slide.kernel for slide in self.op.window]))
            for field in ("stride", "dilation"):
                if max(values := [getattr(slide, field) for slide in self.op.window]) > 1:
                    words.append(field[0] + crossed(values))
        if isinstance(self.op, Convolution) and self.op.groups > 1:
            words.append(f"g{self.op.groups}")
        if isinstance(self.op, Convolution) and self.op.plain:
            words.append("plain")
        if isinstance(self.op, Tunable):
            words += ["->", str(self.result.shape[-1])]
        if isinstance(self.op, Tunable) and self.operands[0].dtype != "float32":
            words.append(self.operands[0].dtype)
        if self.epilogue:
            steps = [f"+{step.op.function}" for step in self.epilogue]
            shown = (
                steps
                if len(steps) <= TITLE_STEPS
                else [*steps[:3], f"+({len(steps) - 4} more)", steps[-1]]
            )
            words.append("".join(shown))
        return " ".join(words)

    def evaluate(self, stored: Sequence[Array]) -> Array:
        """The reference result, from arrays as they lie in memory."""
        arrays = list(map(Operand.from_stored, self.inputs, stored))
        count = len(self.operands)
        return self.result.to_stored(self.finish(self.op.evaluate(*arrays[:count]), arrays[count:]))

    def finish(self, result: Array, epilogue_operands: Sequence[Array]) -> Array:
        """Applies the tail to the operator's result."""
        values = [result, *epilogue_operands]
        for step in self.epilogue:
            values.append(step.op.evaluate(*step.arguments_from(values)))
        return values[-1]
