"""A run-time matrix that a kernel packs into panels in its own scratch, and then multiplies by."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import extended, first_lanes
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View, moved
from tilewright.graph.ops.rounding import Rounding
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.copying import copy_plane
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.rounded_operands import Load, Rounder
from tilewright.search_space.cpu.scaled_tile import float_tile
from tilewright.search_space.cpu.tiling import Tiling, tile_count


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix [depth, columns] in panels of some vectors: as floats, or rounded into words.

    If only its first lines or columns are true, the work is in proportion to those, and the rest of
    the source may hold anything. With a `true_depth`, the depth must be whole groups of its
    rounding, or else whole vectors, and the rows to multiply must fill up the last with zeros.
    """

    b: KernelBuilder
    target: Target
    depth: int
    columns: int
    vectors: int
    rounding: Rounding | None
    true_depth: Value | None = None
    true_columns: Value | None = None

    @property
    def dtype(self) -> str:
        return "int32" if self.rounding else "float32"

    @property
    def steps(self) -> int:
        """The lines of a panel, which is also the length of a row to multiply by it."""
        return self.rounding.stored_words if self.rounding else self.depth

    @property
    def _panels(self) -> Tiling:
        return Tiling(self.columns, self.vectors * self.target.lanes)

    @property
    def size(self) -> int:
        """The floats or words that it takes."""
        return self._panels.count * self.steps * self._panels.size

    def pack(self, source: View, corner: Sequence[Index], packed: Value) -> None:
        """Packs the matrix that starts at a corner of the last two axes of `source`."""
        vectors: Index = ceil_div(self.columns, self.target.lanes)
        if self.true_columns is not None:
            vectors = ir.smaller(self._true_panels * self.vectors, vectors)
        with self.b.loop(vectors) as vector:
            self.pack_vector(source, corner, packed, vector)

    def pack_vector(
        self, source: View, corner: Sequence[Index], packed: Value, vector: Index
    ) -> None:
        """Packs one vector of the columns, as `pack` does."""
        b, lanes = self.b, self.target.lanes
        panels = View.dense(b, packed, (self._panels.count, self.steps, self.vectors, lanes))
        start = panels.address(vector // self.vectors, 0, vector % self.vectors, 0)
        lines = floats = View(b, start, (panels.axes[1], panels.axes[3]))
        if self.rounding:
            floats = View.dense(b, b.local("float32", self.depth * lanes), (self.depth, lanes))
        for column, count in Tiling(self.columns, lanes).cases(b, vector):
            self._copy_vector(source, moved(corner, -1, column), floats, column, count)
        for rounder, first, word in self._rounders():
            rounder.columns(
                _shifted(lambda k: floats.load((k, 0), lanes), first),
                _shifted(lambda at: lines.address(at, 0), word),
            )

    def round_row(self, load: Load, words: Value) -> None:
        """Rounds a row that is to be multiplied by the matrix, and stores it from `words` on."""
        for rounder, first, word in self._rounders():
            rounder.row(_shifted(load, first), words + word)

    def multiply(
        self, rows: Sequence[Value], packed: Value, unroll: int
    ) -> Iterator[tuple[Index, int, list[Value]]]:
        """Multiplies some rows by the matrix, a panel at a time.

        For each vector of columns it yields the first column, their number, and the sums of each
        row, as whole vectors.
        """
        b, lanes, panels = self.b, self.target.lanes, self._panels
        with b.loop(self._true_panels) as panel:
            start = packed + panel * (self.steps * panels.size)
            for column, count in panels.cases(b, panel):
                tile = float_tile(b, len(rows), [lanes] * ceil_div(count, lanes), self.rounding)
                for first, steps in self._runs(unroll):
                    lines = Panel(start + first * panels.size, panels.size, steps)
                    own = [row + first for row in rows]
                    lines.multiply(b, {"unroll": unroll, "prefetch": "none"}, tile, own)
                for offset, sums in tile.results(sum(tile.lanes)):
                    yield column + offset, min(lanes, count - offset), sums

    @property
    def _true_panels(self) -> Index:
        columns = self.columns if self.true_columns is None else self.true_columns
        return tile_count(columns, self._panels.size)

    def _copy_vector(
        self, source: View, corner: Sequence[Index], floats: View, column: Index, count: int
    ) -> None:
        """Copies `count` columns into whole vectors, with zeros for all that is not true."""
        b, lanes = self.b, self.target.lanes

        def clear(start: Index, stop: Index) -> None:
            with b.loop(start, stop) as k:
                floats.store((k, 0), ir.constant(0, ir.Type("float32", lanes)))

        if self.true_depth is not None:
            with b.loop(self.true_depth) as k:
                floats.store((k, 0), extended(source.load(moved(corner, -2, k), count), lanes))
            granule = self.rounding.channels if self.rounding else lanes
            clear(self.true_depth, tile_count(self.true_depth, granule) * granule)
            return
        if count < lanes:
            clear(0, self.depth)
        left = None if self.true_columns is None else self.true_columns - column
        with b.when(left is None or left > 0):
            copy_plane(b, source, corner, Output(floats), (0, 0), (self.depth, count), lanes)
        if left is not None:  # padding may hold denormal numbers, which are slow to multiply
            with b.when(left < lanes), b.loop(self.depth) as k:
                floats.store((k, 0), first_lanes(floats.load((k, 0), lanes), left))

    def _rounders(self) -> Iterator[tuple[Rounder, Index, Index]]:
        """Covers the true depth, if it is rounded. Yields (rounder, first line, first word)."""
        if not (rounding := self.rounding):
            return
        if self.true_depth is None:
            yield Rounder(self.b, rounding, self.target), 0, 0
            return
        rounder = Rounder(self.b, replace(rounding, depth=rounding.channels), self.target)
        with self.b.loop(tile_count(self.true_depth, rounding.channels)) as group:
            yield rounder, group * rounding.channels, group * rounding.pitch

    def _runs(self, unroll: int) -> Iterator[tuple[Index, int]]:
        """Covers the steps of the true depth with (first step, steps)."""
        if self.true_depth is None:
            yield 0, self.steps
            return
        rounding = self.rounding
        depth, steps = (rounding.channels, rounding.pitch) if rounding else (unroll, unroll)
        with self.b.loop(tile_count(self.true_depth, depth)) as run:
            yield run * steps, steps


def _shifted(function: Callable[..., Value], start: Index) -> Callable[..., Value]:
    """A function whose first argument counts from `start`."""
    return lambda index, *others: function(start + index, *others)
