"""A convolution with too few output channels to fill a vector, vectorised along the width.

The input is first copied into a padded frame in which each channel has its own lines, and a line
is dealt out by the stride, so that what neighbouring outputs read lies side by side.
"""

import math
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Convolution
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.padding import copy_padded
from tilewright.search_space.cpu.tiling import (
    RegisterTile,
    Tiling,
    parallel_over,
    tile_features,
    too_many_registers,
)
from tilewright.search_space.geometry import Geometry
from tilewright.search_space.layer_template import LayerTemplate
from tilewright.search_space.template import Config, Knobs, filled, up_to


class AlongWidth(LayerTemplate):
    """The CPU template whose vector lanes are neighbouring pixels of an output row."""

    name = "conv.width"

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.task)

    def applies(self) -> bool:
        return isinstance(self.unwrapped_op, Convolution) and self.geometry.outputs < self.lanes

    def estimated_efficiency(self) -> float:
        g = self.geometry
        uses = self.task.multiplies / self.task.operands[0].size  # of each value that is copied
        return 0.7 * filled(g.x.positions, self.lanes) * uses / (uses + 12)

    def knobs(self) -> Knobs:
        g = self.geometry
        return {
            "channels": up_to(min(g.outputs, 8)),
            "vectors": up_to(min(ceil_div(g.x.positions, self.lanes), 10)),
            "unroll": (1, 2, 4),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        return too_many_registers(self.target, config["channels"], config["vectors"])

    def fallback(self) -> Config:
        g = self.geometry
        channels = Tiling(g.outputs, 4, even=True).lengths[0][0]
        fitting = [v for v in up_to(8) if not too_many_registers(self.target, channels, v)]
        across = Tiling(ceil_div(g.x.positions, self.lanes), max(fitting), even=True)
        config = {"channels": channels, "vectors": across.lengths[0][0], "unroll": 2}
        return {**config, "threads": self.default_threads()}

    def pack_weights(self, config: Config, weights: Array) -> Array:
        return self.geometry.by_phase(weights)

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        g, threads = self.geometry, self.parallel(config)
        image, output = data.grouped(*g.image_axes), output.grouped(*g.image_axes)
        line = ceil_div(g.x.padded_size, g.x.stride) + self.lanes  # a last vector may hang over
        lines = (g.batch, g.z.padded_size, g.y.padded_size, image.shape[-1])
        frame = View.scratch(b, image.dtype, (*lines, g.x.stride, line))
        frame = frame.transposed((0, 1, 2, 5, 4, 3)).grouped(1, 1, 1, 2, 1)
        copy_padded(b, g, image, frame, output, self.lanes, threads)
        kernel = View.dense(b, weights, (*g.phases, g.groups, *g.most_taps, g.inputs, g.outputs))

        def tile(x: Index, count: int, first: Index, channels: int) -> None:
            plane, pz = ir.unravel(z, g.z.positions, g.z.phases)
            row, py = ir.unravel(y, g.y.positions, g.y.phases)
            front = b.look_up(g.z.starts, pz) + g.z.before + plane * g.z.stride
            top = b.look_up(g.y.starts, py) + g.y.before + row * g.y.stride
            left = b.look_up(g.x.starts, px) + g.x.before
            sums = RegisterTile(
                b, self.sum_dtype, channels, [self.lanes] * ceil_div(count, self.lanes)
            )
            with (
                b.loop(b.look_up(g.z.tap_counts, pz)) as tz,
                b.loop(b.look_up(g.y.tap_counts, py)) as ty,
                b.loop(b.look_up(g.x.tap_counts, px)) as tx,
            ):
                pixel = (n, front + tz * g.z.step, top + ty * g.y.step, left + tx * g.x.step)
                for start, steps in b.spans(g.inputs, config["unroll"]):
                    for c in (start + step for step in range(steps)):
                        scalars = kernel.address(pz, py, px, group, tz, ty, tx, c, first)
                        values = frame.address(*pixel, group * g.inputs + c) + x
                        sums.step([scalars + i for i in range(channels)], values)
            for offset, results in sums.results(count):
                index = (n, z, y, (x + offset) * g.x.phases + px, group * g.outputs + first)
                output.store_rows(index, results, across=4, along=3, step=g.x.phases)

        x_tiles = output.axis(3).tiles(config["vectors"] * self.lanes * g.x.phases)
        axes: list[int | PaddedAxis] = [*output.axes[:3], g.groups, x_tiles, g.x.phases]
        with parallel_over(b, axes, threads) as (n, z, y, group, x_tile, px):
            # The later phases may be one output short.
            for whole in b.branches(g.x.has_output((g.x.positions - 1) * g.x.phases + px)):
                across = Tiling(g.x.positions - (not whole), config["vectors"] * self.lanes)
                with b.when(x_tile < across.count):
                    for x, count in across.cases(b, x_tile):
                        for first, channels in b.spans(g.outputs, config["channels"]):
                            tile(x, count, first, channels)

    def _items(self, config: Config) -> tuple[int, ...]:
        g = self.geometry
        tiles = ceil_div(g.x.positions, config["vectors"] * self.lanes)
        return g.batch, g.z.outputs, g.y.outputs, g.groups, tiles, g.x.phases

    def features(self, config: Config) -> dict[str, float]:
        g, channels, vectors = self.geometry, config["channels"], config["vectors"]
        return {
            **tile_features(self.target, channels, vectors),
            **self.balance(config, math.prod(self._items(config))),
            "tile_fill": filled(g.outputs, channels) * filled(g.x.positions, vectors * self.lanes),
            "steps": g.product.taps * g.inputs,
        }
