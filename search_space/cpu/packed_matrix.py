"""A run-time matrix that a kernel packs into panels in its own scratch, and then multiplies by."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View, moved
from tilewright.graph.ops.rounding import Rounding
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.copying import copy_plane
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.rounded_operands import Rounder
from tilewright.search_space.cpu.scaled_tile import float_tile
from tilewright.search_space.cpu.tiling import Tiling


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix [depth, columns] in panels of some vectors: as floats, or rounded into words."""

    b: KernelBuilder
    target: Target
    depth: int
    columns: int
    vectors: int
    rounding: Rounding | None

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
        with self.b.loop(ceil_div(self.columns, self.target.lanes)) as vector:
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
            if count < lanes:  # a tile reads whole vectors
                with b.loop(self.depth) as k:
                    floats.store((k, 0), ir.constant(0, ir.Type("float32", lanes)))
            first = moved(corner, -1, column)
            copy_plane(b, source, first, Output(floats), (0, 0), (self.depth, count), lanes)
        if self.rounding:
            Rounder(b, self.rounding, self.target).columns(
                lambda k: floats.load((k, 0), lanes), lambda word: lines.address(word, 0)
            )

    def multiply(
        self, rows: Sequence[Value], packed: Value, unroll: int
    ) -> Iterator[tuple[Index, int, list[Value]]]:
        """Multiplies some rows by the matrix, a panel at a time.

        For each vector of columns it yields the first column, their number, and the sums of each
        row, as whole vectors.
        """
        b, lanes, panels = self.b, self.target.lanes, self._panels
        with b.loop(panels.count) as panel:
            weights = Panel(packed + panel * (self.steps * panels.size), panels.size, self.steps)
            for column, count in panels.cases(b, panel):
                tile = float_tile(b, len(rows), [lanes] * ceil_div(count, lanes), self.rounding)
                weights.multiply(b, {"unroll": unroll, "prefetch": "none"}, tile, rows)
                for offset, sums in tile.results(sum(tile.lanes)):
                    yield column + offset, min(lanes, count - offset), sums
