"""Maps work to GPU threads: one result for each thread, or one job for each group of them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.gpu import VECTOR_BYTES, WARP
from tilewright.codegen.view import View
from tilewright.graph.tensor import Shape, ceil_div
from tilewright.search_space.cuda.guards import inside, only_inside

BLOCK = 128  # threads, where nothing speaks for another number
WIDEST = VECTOR_BYTES // 4  # floats in one access
FAN_IN = 8  # values that one thread combines between two barriers


def widest(*views: View, along: int = -1) -> int:
    """The widest vector, in lanes, that all the views can access aligned along an axis.

    That holds for an access at any multiple of the width.
    """
    if any(view.dtype != "float32" for view in views):
        return 1
    multiples = [WIDEST, views[0].shape[along]]
    for view in views:
        if view.stride(along) == 1:  # any other is taken a lane at a time
            others = [axis for at, axis in enumerate(view.axes) if at != along % len(view.axes)]
            multiples += [stride for axis in others for _, stride in axis]
            multiples += [start.detail for start in view.pointer.args[1:]]
    return math.gcd(*multiples)


@contextmanager
def each(
    b: KernelBuilder, shape: Shape, lanes: int = 1, block: int = BLOCK
) -> Iterator[list[Index]]:
    """Emits a stage with a thread for each `lanes` elements, and yields their coordinates."""
    count = math.prod(shape) // lanes
    block = min(block, ceil_div(count, WARP) * WARP)
    with (
        b.grid(ceil_div(count, block), block) as (number, thread),
        only_inside(b, number * block + thread, count) as item,
    ):
        *outer, last = ir.unravel(item, *shape[:-1], shape[-1] // lanes)
        yield [*outer, last * lanes]


@dataclass(frozen=True)
class GroupThread:
    """One thread of a thread group. It must reach every barrier, even if its group has no job."""

    b: KernelBuilder
    groups: "ThreadGroups"
    thread: Value
    job: Index
    rank: Index
    has_job: Condition

    def all_reduce(
        self, combine: Callable[[Value, Value], Value], values: Sequence[Value]
    ) -> Callable[[int], Value]:
        """Combines each value over the group, through shared memory.

        Returns a function that gives any member the total of the value at a position.
        """
        b, size, block, dtype = self.b, self.groups.size, self.groups.block, values[0].dtype
        if size == 1:
            return values.__getitem__
        kept = dtype if np.dtype(dtype).itemsize >= 4 else "int32"  # a bank to each thread
        memory = b.local(kept, len(values) * block)
        apart = block // size if self.groups.spread else 1

        def total(which: int, first: Index, count: int, step: int) -> Value:
            parts = [b.load(memory + first + which * block + i * step) for i in range(count)]
            return functools.reduce(combine, parts)

        for which, value in enumerate(values):
            b.store(memory + self.thread + which * block, ir.cast(value, kept))
        b.barrier()
        while size > FAN_IN:
            size //= FAN_IN
            with b.when(inside(self.rank, size)):
                for which in range(len(values)):
                    partial = total(which, self.thread, FAN_IN, size * apart)
                    b.store(memory + self.thread + which * block, partial)
            b.barrier()
        leader = self.thread - self.rank * apart
        return lambda which: ir.cast(total(which, leader, size, apart), dtype)


@dataclass(frozen=True)
class ThreadGroups:
    """A launch with `size` threads for each of `jobs`. `size` and `block` are powers of two."""

    jobs: int
    size: int
    block: int
    spread: bool = False  # neighbouring threads then have neighbouring jobs, not the same one

    @property
    def blocks(self) -> int:
        return ceil_div(self.jobs, self.block // self.size)

    @contextmanager
    def launch(self, b: KernelBuilder) -> Iterator[GroupThread]:
        count = self.block // self.size
        with b.grid(self.blocks, self.block) as (number, thread):
            if self.spread:
                rank, team = ir.unravel(thread, self.size, count)
            else:
                team, rank = ir.unravel(thread, count, self.size)
            job = number * count + team
            yield GroupThread(b, self, thread, job, rank, inside(job, self.jobs))


def powers(least: int, most: int, enough: float = math.inf) -> tuple[int, ...]:
    """Powers of two from `least`, up to the first that reaches `most` or `enough`."""
    values = [least]
    while values[-1] < min(most, enough):
        values.append(2 * values[-1])
    return tuple(values)
