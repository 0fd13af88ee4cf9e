"""The CPU template that sorts rows, or finds the best few of each."""

from collections.abc import Sequence

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.extents import load_count
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import TargetKind
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.sort import ArgSort
from tilewright.search_space.cpu.ranking import FEW, Ranking, each_passing
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.sort_keys import as_rows, key_dtype, sort_key
from tilewright.search_space.template import Config, GenericTemplate

ELEMENT_COST = 8  # in elementwise steps


class CpuArgSort(GenericTemplate):
    """Passes over each row once, and collects the elements that beat the k-th best so far.

    For a small k they are inserted into a sorted list. Otherwise the list is sorted, and cut to k,
    whenever it has twice as many. Either way the time is linear in the row's length.
    """

    name, operators = "generic.argsort", (ArgSort,)
    target_kinds = (TargetKind.CPU, TargetKind.MICROCONTROLLER)
    op: ArgSort

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        rows, output = as_rows(inputs[0], output, self.op.axis)
        for row, _, _ in sweep(b, output.axis(0), 1, 1, cost=rows.shape[1] * ELEMENT_COST):
            counts: list[Index] = [rows.shape[1], output.shape[1]]
            for at, given in enumerate(inputs[1:]):
                counts[at] = b.as_index(load_count(b, given.pointer, counts[at]))
            length, wanted = counts[0], ir.smaller(*counts)
            ranking = self._best(rows, row, length, wanted, output.shape[1])
            with b.loop(wanted) as rank:
                output.store((row, rank), ir.cast(ranking.position(rank), "int64"))
            with b.when(len(inputs) > 1), b.loop(wanted, output.axis(1).end()) as rank:
                output.store((row, rank), ir.constant(0))

    def _best(self, rows: View, row: Index, length: Index, wanted: Index, most: int) -> Ranking:
        """A sorted list that starts with the `wanted` best of a row, which are `most` at most."""
        b, dtype, inserts = rows.builder, key_dtype(rows.dtype), most < FEW
        capacity = most + 1 if inserts else min(2 * most, rows.shape[1])
        ranking = Ranking(b, dtype, capacity, self.lanes)
        limit = b.variable(ir.constant(np.iinfo(dtype).max, ir.Type(dtype)))

        def key_of(x: Value) -> Value:
            return sort_key(x, self.op.descending)

        def cut() -> None:
            ranking.count.set(b.as_index(wanted))
            # Below the lowest key this wraps around, and then only rules out nothing.
            limit.set(ir.binary("sub", ranking.key(wanted - 1), 1))

        candidates = each_passing(rows, row, length, lambda x: key_of(x) <= limit.get(), self.lanes)
        with candidates as (position, x):
            if inserts:
                ranking.insert(key_of(x), position)
                with b.when(ranking.count.get() >= wanted):
                    cut()
            else:
                ranking.append(key_of(x), position)
                with b.when(ranking.count.get() >= ir.larger(wanted, FEW) * 2):
                    ranking.sort()
                    cut()
        if not inserts:
            ranking.sort()
        return ranking
