"""A whole model as calls of kernels, with a place for each argument."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tilewright.codegen.llvm.emit import MachineCode
from tilewright.codegen.targets.target import Target
from tilewright.graph.signature import Signature
from tilewright.graph.sizes import Size
from tilewright.graph.tensor import Array, TensorType


@dataclass(frozen=True)
class Place:
    """Where a kernel's argument lies."""

    space: Literal["arena", "weights", "input", "output"]
    offset: int = 0  # in bytes
    index: int = 0  # among the program's inputs or outputs


@dataclass(frozen=True)
class Call:
    """One call of a kernel, with the place of each argument."""

    code: MachineCode
    arguments: tuple[Place, ...]


@dataclass(frozen=True)
class Program:
    """A whole model, or one variant of it, ready to link.

    Its inputs and outputs are those of the graph: padded, and with the state and the sizes. The
    variants of one library have the same `weights`.
    """

    target: Target
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    calls: Sequence[Call]
    weights: Sequence[Array]  # one after another, each from an aligned offset
    arena_bytes: int
    fault: Place | None = None  # in the arena; a kernel sets it to the status of a run that fails
    signature: Signature | None = None  # None if the library takes one size, and has no state
    sizes: Mapping[str, Size] = field(default_factory=dict)  # the inputs that hold sizes
    random_state: str | None = None  # the input that holds the seed and the number of the call
    computed_sizes: Sequence[Size] = ()  # those that depend on the data, which kernels compute
    in_place: frozenset[str] = frozenset()  # the state whose input and output share their memory
    # They run after a fault, and take back updates in place. Their flags follow that of `fault`.
    restores: Sequence[Call] = ()
