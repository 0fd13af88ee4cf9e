"""The GPU template that finds the best few of each row."""

from collections.abc import Sequence

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import minimum
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder, Variable
from tilewright.codegen.targets.gpu import WARP
from tilewright.codegen.targets.target import TargetKind
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.sort import ArgSort
from tilewright.search_space.cuda.threads import ThreadGroups, powers
from tilewright.search_space.sort_keys import as_rows, key_dtype, sort_key
from tilewright.search_space.template import Config, GenericTemplate

MOST_THREADS = 512


class GpuArgSort(GenericTemplate):
    """Gives each row to a block, in which every thread holds the best that is left of its share.

    The block takes one candidate in each round, and only the thread that held it looks again.
    """

    name, operators = "cuda.generic.argsort", (ArgSort,)
    target_kinds = (TargetKind.GPU,)
    op: ArgSort

    def applies(self) -> bool:
        return len(self.task.operands) == 1

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        rows, output = as_rows(inputs[0], output, self.op.axis)
        (count, length), dtype = rows.shape, key_dtype(rows.dtype)
        threads = powers(WARP, MOST_THREADS, length)[-1]
        with ThreadGroups(count, threads, threads).launch(b) as thread:
            key = b.variable(ir.constant(np.iinfo(dtype).min, ir.Type(dtype)))
            position, taken = b.variable(b.as_index(-1)), b.variable(b.as_index(-1))
            with b.loop(output.shape[1]) as rank:
                with b.when(_equal(position.get(), taken.get())):
                    self._next_candidate(rows, thread.job, thread.rank, threads, key, position)
                best = thread.all_reduce(minimum, [key.get()])(0)
                candidate = ir.select(_equal(key.get(), best), position.get(), length)
                taken.set(thread.all_reduce(minimum, [candidate])(0))
                with b.when(thread.rank < 1):
                    output.store((thread.job, rank), ir.cast(taken.get(), "int64"))

    def _next_candidate(
        self, rows: View, row: Index, first: Index, step: int, key: Variable, position: Variable
    ) -> None:
        """Sets a key and position to the next in order. A position past the row is none."""
        b, length, last = rows.builder, rows.shape[1], (key.get(), position.get())
        key.set(ir.constant(np.iinfo(last[0].dtype).max, last[0].type))
        position.set(b.as_index(length))
        with b.loop((length + step - 1 - first) // step) as turn:
            at = b.as_index(turn * step + first)
            own = sort_key(rows.load((row, at)), self.op.descending), at
            with b.when(_precedes(last, own) & _precedes(own, (key.get(), position.get()))):
                key.set(own[0])
                position.set(at)


def _equal(a: Value, b: Value) -> Value:
    return ir.compare("equal", a, b)


def _precedes(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    """Compares two pairs of a key and a position."""
    return ir.select(_equal(a[0], b[0]), a[1] < b[1], a[0] < b[0])
