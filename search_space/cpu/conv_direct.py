"""Any convolution, as a product of pixels by output channels. No patches are copied out."""

import math
from collections.abc import Sequence
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Convolution
from tilewright.graph.tensor import Array
from tilewright.search_space.cpu.gemm import Tile
from tilewright.search_space.cpu.gemm_template import GemmTemplate
from tilewright.search_space.cpu.padding import framed
from tilewright.search_space.geometry import Geometry, Sweep, all_of
from tilewright.search_space.matrices import Product
from tilewright.search_space.template import Config, Knobs

THIN = 32  # with fewer input channels, testing each tap for padding costs more than a copy


class Direct(GemmTemplate):
    """The CPU template that runs a convolution as an implicit GEMM."""

    name = "conv.direct"

    def applies(self) -> bool:
        return isinstance(self.unwrapped_op, Convolution)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.task)

    @cached_property
    def product(self) -> Product:
        return self.geometry.product

    def _sources(self) -> tuple[str, ...]:
        """The values of the knob `source`: read the input in place, or copy it first.

        The copy is padded and channels-last.
        """
        padded = self.geometry.padded
        if self.task.operands[0].layout:
            return ("copy",) if padded else ("in_place", "copy")
        return ("in_place", "copy") if padded else ("in_place",)

    def knobs(self) -> Knobs:
        return {**super().knobs(), "source": self._sources()}

    def fallback(self) -> Config:
        copy = self.geometry.inputs < THIN or bool(self.task.operands[0].layout)
        return {**super().fallback(), "source": self._sources()[-1 if copy else 0]}

    def pack_weights(self, config: Config, weights: Array) -> Array:
        p, by_phase = self.product, self.geometry.by_phase(weights)
        return self.blocking(config).pack(by_phase.reshape(p.batch, p.taps, p.depth, p.columns))

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        g, blocking, threads = self.geometry, self.blocking(config), self.parallel(config)
        output, depth = output.grouped(*g.image_axes), self.product.depth
        image = self._source(b, config, data.grouped(*g.image_axes), output)

        matrices = blocking.packed(b, weights, (self.product.batch,))
        for tile in blocking.tiles(b, matrices, threads, self._product_axes(output)):
            *phase, group = ir.unravel(tile.place.batch, *g.phases, g.groups)
            pixels = self._pixels(tile)
            self._multiply(tile, image, pixels, phase, group * depth + tile.first_channel)
            for column, sums in tile.results():
                channel = group * g.outputs + column
                if math.prod(g.phases) == 1:
                    tile.place.own_rows.store(output.grouped(0, 4, 1), 0, channel, sums)
                    continue
                places = [(n, *g.output_at(position, phase), channel) for n, *position in pixels]
                if not any(sweep.ragged for sweep in g.sweeps):
                    output.store_each(places, sums)
                    continue
                for place, value in zip(places, sums, strict=True):
                    with b.when(all_of(map(Sweep.has_output, g.sweeps, place[1:-1]))):
                        output.store(place, value)

    def _product_axes(self, output: Output) -> list[PaddedAxis]:
        """The product's batch, rows and columns. With phases, the rows are one phase's."""
        g, p = self.geometry, self.product
        rows = output.grouped(4, 1).axis(0)
        if math.prod(g.phases) > 1:
            sides = (output.axis(at).tiles(phases) for at, phases in enumerate(g.phases, 1))
            rows = PaddedAxis.of(output.axis(0), *sides)
        return [PaddedAxis.of(p.batch), rows, PaddedAxis.of(p.columns)]

    def _pixels(self, tile: Tile) -> list[list[Index]]:
        g = self.geometry
        return [ir.unravel(row, g.batch, *g.positions) for row in tile.rows]

    def _source(self, b: KernelBuilder, config: Config, image: View, output: Output) -> View:
        if config["source"] == "in_place":
            return image
        g, threads = self.geometry, self.parallel(config)
        return framed(b, g, image, output, g.padded_size, self.lanes, threads)

    def _multiply(
        self, tile: Tile, image: View, pixels: list[list[Index]], phase: Sequence[Index], c: Index
    ) -> None:
        b, g, framed = tile.b, self.geometry, tile.config["source"] == "copy"
        if g.pointwise:
            flat = image.grouped(4, 1)
            tile.multiply([flat.address(row, c) for row in tile.rows], image.step(4))
            return
        pz, py, px = phase
        front, top, left = (
            b.look_up(sweep.starts, own) + sweep.before * framed
            for sweep, own in zip(g.sweeps, phase, strict=True)
        )
        corners = [
            (n, front + z * g.z.stride, top + y * g.y.stride, left + x * g.x.stride)
            for n, z, y, x in pixels
        ]
        tested = [] if framed else [at for at, sweep in enumerate(g.sweeps) if sweep.padded]
        # Where a row of the window is contiguous in memory, one loop covers all of its taps.
        contiguous = image.step(3) * g.x.step == image.step(4) * tile.blocking.depth
        is_whole = (framed or not g.x.padded) and min(g.x.tap_counts) == g.x.most_taps
        run = g.x.most_taps if contiguous and is_whole else 1
        zeros = b.zeros(image.dtype, tile.blocking.depth * run)

        with (
            b.loop(b.look_up(g.z.tap_counts, pz)) as tz,
            b.loop(b.look_up(g.y.tap_counts, py)) as ty,
            b.loop(b.look_up(g.x.tap_counts, px) // run) as tx,
        ):
            shift, rows = (tz * g.z.step, ty * g.y.step, tx * g.x.step), []
            for n, *corner in corners:
                inside = all_of(
                    ir.within(corner[at] + shift[at], g.sweeps[at].size) for at in tested
                )
                address = image.address(n, *corner, c) + sum(map(image.offset, (1, 2, 3), shift))
                rows.append(ir.select(inside, address, zeros))
            tap = (tz * g.y.most_taps + ty) * g.x.most_taps + tx
            tile.multiply(rows, image.step(4), tap, run)
