"""A depthwise convolution, vectorised along the channels."""

from collections.abc import Iterator
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Conv
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.copying import copy_tensor
from tilewright.search_space.cpu.tiling import RegisterTile, Tiling, share, tile_features, widths
from tilewright.search_space.geometry import Geometry, taps_inside
from tilewright.search_space.layer_template import LayerTemplate
from tilewright.search_space.template import (
    Config,
    Knobs,
    at_most,
    doublings,
    filled,
    up_to,
)

WIDEST = 15  # the most taps across, and padding on a side, since each is unrolled


class Depthwise(LayerTemplate):
    """The CPU template for a convolution with one input and one output channel in each group."""

    name = "conv.depthwise"

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.task)

    def applies(self) -> bool:
        if not isinstance(self.unwrapped_op, Conv):
            return False
        g = self.geometry
        narrow = g.x.most_taps <= WIDEST and g.x.padded_size - g.x.size <= 2 * WIDEST
        return g.depthwise and narrow

    def estimated_efficiency(self) -> float:
        return filled(self.geometry.groups, self.lanes) * (1 + (self.sum_dtype == "int32"))

    def knobs(self) -> Knobs:
        vectors = ceil_div(self.geometry.groups, self.lanes)
        return {
            "pixels": up_to(min(self.geometry.x.outputs, 14)),
            "vectors": up_to(min(vectors, 4)),
            "channel_blocks": doublings(min(vectors, 16)),
            "split": ("rows", "channels"),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        if config["pixels"] * config["vectors"] + 2 > self.target.isa.registers:
            return "its tile does not fit in the registers"
        if config["channel_blocks"] > self._channels(config).count:
            return "it has more blocks of channels than tiles"
        return None

    def fallback(self) -> Config:
        g, knobs = self.geometry, self.knobs()
        vectors = min(len(knobs["vectors"]), self.target.isa.registers // 16)
        pixels = Tiling(g.x.outputs, 8, even=True).lengths[0][0]
        config = {"pixels": pixels, "vectors": vectors, "channel_blocks": 1, "split": "rows"}
        if g.batch * g.y.outputs < self.target.threads:
            config["channel_blocks"] = at_most(
                knobs["channel_blocks"], self._channels(config).count
            )
        return {**config, "threads": self.default_threads()}

    def pack_weights(self, config: Config, weights: Array) -> Array:
        return self.geometry.op.by_group(weights)

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        g, channels, blocks = self.geometry, self._channels(config), config["channel_blocks"]
        image, output = data.grouped(*g.image_axes), output.grouped(*g.image_axes)
        if self.task.operands[0].layout:
            copy = View.scratch(b, image.dtype, image.shape)
            copy_tensor(b, image, Output(copy), self.lanes)
            image = copy
        kernel = View.dense(b, weights, (g.y.most_taps, g.x.most_taps, g.groups))

        def multiply_padding(
            sums: RegisterTile, rows: tuple[Index, Index], left: Index, c: Index
        ) -> None:
            """Adds zero times each weight that lies over the padding, which may give NaN."""
            with b.loop(g.y.most_taps) as ty, b.loop(g.x.most_taps) as tx:
                row_inside = ir.within(ty - rows[0], rows[1] - rows[0])
                for v, width in enumerate(sums.lanes):
                    weight = kernel.load((ty, tx, c + v * self.lanes), width)
                    for pixel in range(len(sums.sums)):
                        column = left + pixel * g.x.stride + tx * g.x.step
                        inside = row_inside & ir.within(column, g.x.size)
                        sums.add(
                            pixel, v, ir.select(inside, 0, weight), ir.constant(0, weight.type)
                        )

        def tile(n: Index, y: Index, x: Index, pixels: int, c: Index, count: int) -> None:
            lanes = widths(count, self.lanes)
            sums = RegisterTile(b, self.sum_dtype, pixels, lanes)
            top, left = y * g.y.stride + g.y.starts[0], x * g.x.stride + g.x.starts[0]
            rows = taps_inside(top, g.y.most_taps, g.y.step, g.y.size)
            with b.loop(*rows) as ty:
                for v, width in enumerate(lanes):
                    at, loaded = c + v * self.lanes, {}
                    taps = [kernel.load((ty, tx, at), width) for tx in range(g.x.most_taps)]
                    for pixel in range(pixels):
                        for tx, weight in enumerate(taps):
                            dx = pixel * g.x.stride + tx * g.x.step
                            if isinstance(left, int) and not 0 <= left + dx < g.x.size:
                                continue
                            if dx not in loaded:
                                index = (n, top + ty * g.y.step, left + dx, at)
                                loaded[dx] = image.load(index, width)
                            sums.add(pixel, v, loaded[dx], weight)
            if not self._may_skip_padding:
                multiply_padding(sums, rows, left, c)
            for offset, values in sums.results(count):
                output.store_rows((n, y, x, c + offset), values, across=2)

        with b.parallel(g.batch * g.y.outputs * blocks, self.parallel(config)) as item:
            if config["split"] == "rows":
                n, y, block = ir.unravel(item, g.batch, g.y.outputs, blocks)
            else:
                block, n, y = ir.unravel(item, blocks, g.batch, g.y.outputs)
            for x, pixels in self._across(b, config["pixels"]):
                with b.loop(*share(channels.count, blocks, block)) as channel_tile:
                    for c, count in channels.cases(b, channel_tile):
                        tile(n, y, x, pixels, c, count)

    @property
    def _may_skip_padding(self) -> bool:
        """Whether taps over the padding may be left out.

        They may if there is no padding, or if all weights are known to be finite.
        """
        g, weights = self.geometry, self.task.operands[1]
        finite = self.sum_dtype != "float32" or (weights.constant and not g.op.plain)
        return finite or not (g.y.padded or g.x.padded)

    def _channels(self, config: Config) -> Tiling:
        return Tiling(self.geometry.groups, config["vectors"] * self.lanes)

    def _across(self, b: KernelBuilder, size: int) -> Iterator[tuple[Index, int]]:
        """Yields (start, pixels) for each tile of an output row.

        Tiles that touch the padding are unrolled, so that they can leave its taps out.
        """
        x = self.geometry.x
        reach = (size - 1) * x.stride + (x.most_taps - 1) * x.step
        first = min(ceil_div(x.before, size * x.stride), x.outputs // size)
        end = max(first, (x.size - 1 - reach + x.before) // (size * x.stride) + 1)
        yield from ((tile * size, size) for tile in range(first))
        if end > first:
            with b.loop(first, end) as tile:
                yield tile * size, size
        yield from ((at, min(size, x.outputs - at)) for at in range(end * size, x.outputs, size))

    def features(self, config: Config) -> dict[str, float]:
        g, pixels = self.geometry, config["pixels"]
        return {
            **tile_features(self.target, pixels, config["vectors"]),
            **self.balance(config, g.batch * g.y.outputs * config["channel_blocks"]),
            "tile_fill": filled(g.x.outputs, pixels)
            * filled(g.groups, self._channels(config).size),
            "loads_per_fma": g.x.stride / g.x.most_taps + 2 / pixels,
            "taps": g.y.most_taps * g.x.most_taps,
            "columns_per_data_pass": g.groups / config["channel_blocks"],
        }
