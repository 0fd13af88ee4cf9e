"""A whole model as calls of kernels, with a place for each argument."""

import itertools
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


INDEX_ARGUMENT = 2  # of a call that can jump: the index of its block, which it has just written


@dataclass(frozen=True)
class Jump:
    """Where a run may go on after a call, by an int64 index that is negative if a block is over.

    A jump forwards is taken if it is over, and one backwards if it is not.
    """

    target: int  # among the calls
    is_counted: bool  # no data decides it

    def is_taken(self, position: int, index: int) -> bool:
        return (index < 0) == (self.target > position)


@dataclass(frozen=True)
class Call:
    """One call of a kernel, with the place of each argument."""

    code: MachineCode
    arguments: tuple[Place, ...]
    jump: Jump | None = None


def stage_jumps(calls: Sequence[Call]) -> list[int]:
    """For each stage of some calls, how many stages away its jump leads. 0 stands for none."""
    starts = list(itertools.accumulate((len(call.code.launches) for call in calls), initial=0))
    jumps = [0] * starts[-1]
    for call, end in zip(calls, starts[1:], strict=True):
        if call.jump:
            jumps[end - 1] = starts[call.jump.target] - end
    return jumps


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
