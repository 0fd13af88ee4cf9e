"""The three stages of a Winograd convolution, fused for each block of tiles."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tilewright.codegen import ir
from tilewright.codegen.extents import Digit, PaddedAxis
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.winograd import Filtering
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.activation import activated
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.rounded_operands import Rounder
from tilewright.search_space.cpu.row_tiles import block_count, block_range
from tilewright.search_space.cpu.scaled_tile import float_tile
from tilewright.search_space.cpu.tiling import Tiling, parallel_over, share
from tilewright.search_space.cpu.toom_cook import both_ways, input_transform, output_transform
from tilewright.search_space.cpu.winograd_guard import DirectOutput, GuardTables, TileEnergy, unless
from tilewright.search_space.cpu.winograd_plan import Plan, pitch
from tilewright.search_space.cpu.winograd_prefetch import next_block, shares_of
from tilewright.search_space.geometry import Sweep


@dataclass(frozen=True)
class TransformedWeights:
    """The source of a kernel's panels and of its guard's tables. These were packed beforehand."""

    b: KernelBuilder
    plan: Plan
    pointer: Value

    @property
    def tables(self) -> GuardTables:
        return GuardTables.at(self.b, self.pointer, self.plan.geometry, self.plan.target.lanes)

    def panels(
        self, batch: Sequence[Index], chunk: Index, tiles: Index, row_tiles: tuple[Index, Index]
    ) -> Iterator[tuple[Index, Index, Index, Panel]]:
        """Opens the loops of a chunk of `tiles` column tiles, in one phase and group.

        Yields the point, the column tile within the chunk, the row tile, and their panel.
        """
        b, plan = self.b, self.plan
        first = self.pointer + GuardTables.size(plan.geometry, plan.target.lanes)
        first = ir.reinterpret(first, "int32" if plan.rounding else "float32")
        packed = View.dense(b, first, plan.packed_shape)
        with b.loop(plan.points) as point, b.loop(tiles) as j, b.loop(*row_tiles) as i:
            start, turn = packed.address(*batch, chunk, point, j, 0, 0), i - row_tiles[0]
            yield point, j, i, Panel(start, plan.columns.size, plan.steps, turn, plan.turns)


def emit_winograd(
    b: KernelBuilder,
    plan: Plan,
    image: View,
    weights: TransformedWeights,
    output: Output,
    threads: int,
) -> None:
    def scratch(*shape: int, dtype: str = "float32") -> View:
        return View.dense(b, b.local(dtype, math.prod(shape)), shape)

    g, lanes = plan.geometry, plan.target.lanes
    tables = weights.tables
    dtype = "int32" if plan.rounding else "float32"
    spread, products = scratch(*plan.spread_shape, dtype=dtype), scratch(*plan.products_shape)
    energies = scratch(plan.spread_shape[0], 2)
    # Values that are to be rounded are transformed into scratch for a single tile first.
    unrounded = [scratch(1, plan.points, pitch(plan.depth))] if plan.rounding else []
    chunks = Tiling(g.outputs, plan.chunk * plan.columns.size)

    used = _UsedTiles.of(plan, output)
    blocks = PaddedAxis.of(Digit(plan.row_blocks, used.row_blocks if used.axis.is_padded else None))
    axes: list[int | PaddedAxis] = [plan.column_parts, blocks, *plan.batch]
    with parallel_over(b, axes, threads) as (part, row_block, pz, py, px, group):
        row_tiles = block_range(used.row_tiles(), used.row_blocks(), row_block)
        own_chunks = share(plan.chunks, plan.column_parts, part)
        first, end = map(plan.rows.start, row_tiles)
        end = ir.smaller(end, used.axis.valid().count) if used.axis.is_padded else end
        block = _TileBlock(b, plan, tables, used.axis, pz, py, px, group, first, end)
        with block.each_tile(spread, energies, *unrounded) as (inside, tile, views):
            inside.transform_input(image, tile, *views)
        with b.loop(*own_chunks) as chunk:
            following = next_block(plan, image, output.result, used.axis, first)
            block.multiply(weights, chunk, row_tiles, spread, products, following)
            for start, count in chunks.cases(b, chunk):
                with block.each_tile(products, start) as (inside, tile, (view, channel)):
                    inside.transform_output(output, tile, view, channel, count)
        vectors = [
            ir.as_value(ir.smaller(at * (chunks.size // lanes), ceil_div(g.outputs, lanes)))
            for at in own_chunks
        ]
        with (
            b.when(b.load(tables.enabled) >= 1),
            block.each_tile(energies, *vectors) as (inside, tile, passed),
        ):
            inside.replace_weak_outputs(image, output, tile, *passed)


@dataclass(frozen=True)
class _UsedTiles:
    """The tiles that have a valid output. Its methods emit code if there is padding."""

    plan: Plan
    axis: PaddedAxis

    @staticmethod
    def of(plan: Plan, output: Output) -> "_UsedTiles":
        g, (images, planes, height, width, _) = plan.geometry, output.axes
        down, across = plan.y.outputs * g.y.phases, plan.x.outputs * g.x.phases * g.x.step
        tiles = (planes.tiles(g.z.phases), height.tiles(down), width.tiles(across))
        return _UsedTiles(plan, PaddedAxis.of(images, *tiles, g.x.step))

    def row_tiles(self) -> Index:
        """The number of register tiles that hold them."""
        rows = self.plan.rows
        if not self.axis.is_padded:
            return rows.count
        (short, longer), end = divmod(rows.extent, rows.count), self.axis.valid().count
        rest = ir.larger(end - longer * (short + 1), 0)
        return ir.smaller((end + short) // (short + 1), longer) + (rest + (short - 1)) // short

    def row_blocks(self) -> Index:
        plan = self.plan
        if not self.axis.is_padded:
            return plan.row_blocks
        return block_count(self.row_tiles(), plan.turns, plan.sharing, plan.row_blocks)


@dataclass(frozen=True)
class _TileBlock:
    """Emits the code for one block of tiles, of one phase and group.

    Its scratch is `spread` [tile, point, input channel], `products` [tile, point, output channel]
    and `energies` [tile, 2], which holds what `TileEnergy.results` gives.
    """

    b: KernelBuilder
    plan: Plan
    tables: GuardTables
    grid: PaddedAxis  # all tiles
    pz: Index
    py: Index
    px: Index
    group: Index
    first: Index  # its position among the tiles that are no padding
    end: Index

    @property
    def phase_and_group(self) -> tuple[Index, ...]:
        return self.pz, self.py, self.px, self.group

    @contextmanager
    def each_tile(self, *passed: View | Index) -> Iterator[tuple["_TileBlock", Index, list[Any]]]:
        """Emits a loop over the block's tiles, in a routine of its own.

        The routine is separate because the transforms are slow to build, and few knobs change them.

        Yields the block, the tile and `passed`, as the routine sees them.
        """
        own = (*self.phase_and_group, ir.as_value(self.first), ir.as_value(self.end))
        values = [x.pointer if isinstance(x, View) else x for x in passed]
        with self.b.routine(*own, *values) as inside:
            block = _TileBlock(self.b, self.plan, self.tables, self.grid, *inside[: len(own)])
            seen = [
                replace(x, pointer=value) if isinstance(x, View) else value
                for x, value in zip(passed, inside[len(own) :], strict=True)
            ]
            with self.b.loop(block.first, block.end) as tile:
                yield block, tile, seen

    def transform_input(
        self, image: View, tile: Index, spread: View, energies: View, unrounded: View | None = None
    ) -> None:
        floats = unrounded or spread
        b, plan, g, framed = self.b, self.plan, self.plan.geometry, self.plan.framed
        n, plane, ty, tx = self._coordinates(tile)
        # In a padded copy, the pixels that a stride folds together are adjacent, like more
        # channels.
        folded = g.x.stride if framed and g.groups == 1 else 1
        channels = folded * g.inputs
        zeros, energy = b.zeros("float32", channels), TileEnergy(b, plan, channels)
        front = b.look_up(g.z.starts, self.pz) + g.z.before * framed + plane * g.z.stride
        own_taps = b.look_up(g.z.tap_counts, self.pz)

        def places(
            sweep: Sweep, f: Filtering, phase: Index, first: Index, fold: Index
        ) -> list[tuple[Index, Condition]]:
            start = b.look_up(sweep.starts, phase) + sweep.before * framed + fold
            found = [start + (first + i * sweep.step) * sweep.stride for i in range(f.products)]
            return [(place, framed or ir.within(place, sweep.size)) for place in found]

        with (
            b.loop(g.z.most_taps) as tz,
            b.loop(plan.segments) as segment,
            b.loop(g.y.stride) as fy,
            b.loop(g.x.stride // folded) as fx,
        ):
            z = front + tz * g.z.step
            # A plane for which this phase has no tap is not in the window, and is not read.
            has_plane = min(g.z.tap_counts) == g.z.most_taps or ir.within(tz, own_taps)
            has_plane &= framed or not g.z.padded or ir.within(z, g.z.size)
            rows = [
                (image.address(n, z, y, 0, self.group * g.inputs), has_plane & inside)
                for y, inside in places(g.y, plan.y, self.py, ty * plan.y.outputs, fy)
            ]
            left = plan.first_position(tx) + segment * (plan.x.taps * g.x.step)
            across = [
                (image.offset(3, x), inside) for x, inside in places(g.x, plan.x, self.px, left, fx)
            ]
            columns = [
                [ir.select(y_inside & x_inside, row + x, zeros) for row, y_inside in rows]
                for x, x_inside in across
            ]
            depth = (fy * g.x.stride + fx) * g.inputs
            target = floats.address(tile - self.first, 0, (tz + segment) * plan.plane_depth + depth)
            for channel, lanes in b.spans(channels, plan.target.lanes):
                data = [
                    [activated(g, b.load(pixel + channel, lanes)) for pixel in column]
                    for column in columns
                ]
                energy.add(data, self.tables.gains.load((self.group, depth + channel), lanes))
                results, at = both_ways(input_transform, plan.y, plan.x, data), target + channel
                for point, value in enumerate(value for row in results for value in row):
                    b.store(at + floats.offset(1, point), value)
        for slot, value in enumerate(energy.results()):
            energies.store((tile - self.first, slot), value)
        if plan.rounding:
            with b.loop(plan.points) as at_point:
                Rounder(b, plan.rounding, plan.target).row(
                    lambda channel, lanes: floats.load((0, at_point, channel), lanes),
                    spread.address(tile - self.first, at_point, 0),
                )

    def multiply(
        self,
        weights: TransformedWeights,
        chunk: Index,
        row_tiles: tuple[Index, Index],
        spread: View,
        products: View,
        following: Sequence[tuple[Value, int]],
    ) -> None:
        """Emits the products of one chunk, each of which prefetches a share of `following`."""
        b, plan, lanes = self.b, self.plan, self.plan.target.lanes
        before = chunk * plan.chunk
        tiles = (
            ir.smaller(plan.chunk, plan.columns.count - before)
            if plan.columns.count % plan.chunk
            else plan.chunk
        )
        for point, j, i, panel in weights.panels(self.phase_and_group, chunk, tiles, row_tiles):
            streams = shares_of(plan, following, (chunk, point, j, i - row_tiles[0]))
            for row, count in plan.rows.cases(b, i):
                rows = [row - self.first + r for r in range(count)]
                for _, columns in plan.columns.cases(b, before + j):
                    sums = float_tile(b, count, [lanes] * ceil_div(columns, lanes), plan.rounding)
                    replace(panel, streams=streams).multiply(
                        b, plan.config, sums, [spread.address(r, point, 0) for r in rows]
                    )
                    for offset, values in sums.results(sum(sums.lanes)):
                        products.store_rows(
                            (rows[0], point, j * plan.columns.size + offset), values, 0
                        )

    def transform_output(
        self, output: Output, tile: Index, products: View, start: Index, count: int
    ) -> None:
        b, plan, g = self.b, self.plan, self.plan.geometry
        n, plane, ty, tx = self._coordinates(tile)
        z = plane * g.z.phases + self.pz
        top = ty * plan.y.outputs * g.y.phases + self.py
        left = plan.first_position(tx) * g.x.phases + self.px
        points = [range(x, plan.points, plan.x.products) for x in range(plan.x.products)]
        for channel, lanes in b.spans(count, plan.target.lanes):
            source = products.address(tile - self.first, 0, channel)
            data = [[b.load(source + products.offset(1, p), lanes) for p in own] for own in points]
            at = self.group * g.outputs + start + channel
            for i, row in enumerate(both_ways(output_transform, plan.y, plan.x, data)):
                y = top + i * g.y.phases
                with b.when(g.z.has_output(z) & _exists(g.y, plan.y, y, i)):
                    self._store_row(output, (n, z, y, left, at), row)

    def replace_weak_outputs(
        self, image: View, output: Output, tile: Index, energies: View, first: Index, end: Index
    ) -> None:
        """Checks each window of a tile that has a weak anchor. `first` and `end` count vectors."""
        b, plan, which = self.b, self.plan, self.phase_and_group
        n, plane, ty, tx = self._coordinates(tile)
        needed, weakest = (energies.load((tile - self.first, at)) for at in (0, 1))
        with unless(b, weakest > needed), b.loop(plan.y.outputs) as i, b.loop(plan.x.outputs) as j:
            x = plan.first_position(tx) + j * plan.geometry.x.step
            position = (n, plane, ty * plan.y.outputs + i, x)
            direct = DirectOutput(b, plan, self.tables, image, which, position)
            direct.replace_if_weak(output, needed, (first, end))

    def _coordinates(self, tile: Index) -> list[Index]:
        return ir.unravel(self.grid.valid().at(tile), *self.plan.grid)

    def _store_row(self, output: Output, index: tuple[Index, ...], row: list[Value]) -> None:
        """Stores one row of a tile's outputs, leaving out any beyond the image's edge."""
        b, sweep, (*line, left, at) = self.b, self.plan.geometry.x, index
        apart = sweep.phases * sweep.step
        last = sweep.positions % len(row) if sweep.step == 1 else 0  # the outputs of the last tile
        inside = [_exists(sweep, self.plan.x, left + j * apart, j) for j in range(len(row))]
        for whole in b.branches(inside[-1]):
            if whole:
                output.store_rows(index, row, 3, row_step=apart)
                continue
            for j, value in enumerate(row[: last or len(row) - 1]):
                with b.when(inside[j]):
                    output.store((*line, left + j * apart, at), value)


def _exists(sweep: Sweep, f: Filtering, coordinate: Index, place: int) -> Condition:
    """Whether a tile's output lies in the image. For most places in a tile, it always does."""
    last_tile = (ceil_div(sweep.positions, f.outputs * sweep.step) - 1) * f.outputs
    always = (last_tile + place + 1) * sweep.step * sweep.phases <= sweep.outputs
    return always or coordinate < sweep.outputs
