"""A whole model as calls of kernels, with a place for each argument."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.codegen.llvm.emit import MachineCode
from tilewright.codegen.targets.target import Target
from tilewright.graph.tensor import Array, TensorType


@dataclass(frozen=True)
class Place:
    """Where a kernel's argument lies."""

    space: Literal["arena", "weights", "input", "output"]
    offset: int = 0  # in bytes
    index: int = 0  # of the caller's input or output


@dataclass(frozen=True)
class Call:
    """One call of a kernel, with the place of each argument."""

    code: MachineCode
    arguments: tuple[Place, ...]


@dataclass(frozen=True)
class Program:
    """A whole model, ready to link."""

    target: Target
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    calls: Sequence[Call]
    weights: Sequence[Array]  # one after another, each from an aligned offset
    arena_bytes: int
    fault: Place | None = None  # in the arena; a kernel sets it for an index out of range
