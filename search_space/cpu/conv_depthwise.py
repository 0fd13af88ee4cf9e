"""A depthwise convolution, vectorised along the channels.

for each band of output rows and block of channels, in parallel:
    for each tile of pixels across, and each tile of channels:
        for each plane, and input row, under the tile:  a loop, or rows unrolled: `unroll`
            for each input pixel of that row, which is loaded once:
                sums[rows, pixels] += pixel * weight, for each window that has it
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Conv
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.copying import copy_tensor
from tilewright.search_space.cpu.tiling import (
    RegisterTile,
    Tiling,
    parallel_over,
    share,
    tile_features,
    widths,
)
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
LARGEST_UNROLLED = 49  # taps of a window whose rows may be unrolled too
MOST_ROWS = 4  # of a tile

Readers = Sequence[tuple[RegisterTile, Index]]  # rows of sums, each with its row of the weights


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
        g, vectors = self.geometry, ceil_div(self.geometry.groups, self.lanes)
        unrolls = g.y.most_taps > 1 and g.y.most_taps * g.x.most_taps <= LARGEST_UNROLLED
        return {
            "rows": up_to(min(g.y.outputs, MOST_ROWS)) if unrolls else (1,),
            "unroll": ("row", "window") if unrolls else ("row",),
            "pixels": up_to(min(g.x.outputs, 14)),
            "vectors": up_to(min(vectors, 4)),
            "channel_blocks": doublings(min(vectors, 16)),
            "split": ("rows", "channels"),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        if config["rows"] * config["pixels"] * config["vectors"] + 2 > self.target.isa.registers:
            return "its tile does not fit in the registers"
        if config["rows"] > 1 and config["unroll"] == "row":
            return "several rows share their loads only if the window is unrolled"
        if config["channel_blocks"] > self._channels(config).count:
            return "it has more blocks of channels than tiles"
        return None

    def fallback(self) -> Config:
        g, knobs = self.geometry, self.knobs()
        vectors = min(len(knobs["vectors"]), self.target.isa.registers // 16)
        across = 8
        # A small window on a large image waits for memory, so a tile should use whole cache lines.
        if vectors == 1 < len(knobs["vectors"]) and g.x.most_taps <= 3 and g.x.outputs > 2 * across:
            vectors, across = 2, 4
        config = {
            "rows": 1,
            "unroll": knobs["unroll"][-1],
            "pixels": Tiling(g.x.outputs, across, even=True).lengths[0][0],
            "vectors": vectors,
            "channel_blocks": 1,
            "split": "rows",
        }
        if g.batch * g.z.outputs * g.y.outputs < self.target.threads:
            config["channel_blocks"] = at_most(
                knobs["channel_blocks"], self._channels(config).count
            )
        return {**config, "threads": self.default_threads()}

    def unrolled_size(self, config: Config) -> int:
        g = self.geometry
        taps = g.x.most_taps * (g.y.most_taps if config["unroll"] == "window" else 1)
        return int(taps * config["rows"] * config["pixels"] * config["vectors"])

    def pack_weights(self, config: Config, weights: Array) -> Array:
        return self.geometry.op.by_group(weights)

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        g, channels, blocks = self.geometry, self._channels(config), config["channel_blocks"]
        image, output = data.grouped(*g.image_axes), output.grouped(*g.image_axes)
        if self.task.operands[0].layout:
            copy = View.scratch(b, image.dtype, image.shape)
            copy_tensor(b, image, Output(copy).bounded_like(output, [0]), self.lanes)
            image = copy
        kernel = View.dense(b, weights, (*g.most_taps, g.groups))

        bands = Tiling(g.y.outputs, config["rows"])

        def tile(first: Sequence[Index], rows: int, pixels: int, count: int) -> None:
            (n, z, y, x, c), lanes = first, widths(count, self.lanes)
            sums = [RegisterTile(b, self.sum_dtype, pixels, lanes) for _ in range(rows)]
            front, top, left = (
                at * sweep.stride + sweep.starts[0]
                for at, sweep in zip((z, y, x), g.sweeps, strict=True)
            )
            with b.loop(*taps_inside(front, g.z.most_taps, g.z.step, g.z.size)) as tz:
                for input_row, readers in self._down(b, config, top, sums):
                    corner = (n, front + tz * g.z.step, input_row, left, c)
                    self._multiply_row(image, kernel, tz, corner, readers)
            for row, own in enumerate(sums):
                if not self._may_skip_padding:
                    self._multiply_padding(kernel, own, (front, top + row * g.y.stride, left, c))
                for offset, values in own.results(count):
                    output.store_rows((n, z, y + row, x, c + offset), values, across=3)

        by_rows = config["split"] == "rows"
        lines = (output.axis(0), output.axis(1), output.axis(2).tiles(bands.size))
        axes = (*lines, blocks) if by_rows else (blocks, *lines)
        with parallel_over(b, axes, self.parallel(config)) as point:
            n, z, band, block = point if by_rows else (*point[1:], point[0])
            for y, rows in bands.cases(b, band):
                for x, pixels in self._across(b, config["pixels"], output.axis(3)):
                    with b.loop(*share(channels.count, blocks, block)) as channel_tile:
                        for c, count in channels.cases(b, channel_tile):
                            tile((n, z, y, x, c), rows, pixels, count)

    def _down(
        self, b: KernelBuilder, config: Config, top: Index, sums: Sequence[RegisterTile]
    ) -> Iterator[tuple[Index, Readers]]:
        """Yields each row of the image under a tile, with the rows of sums that read it."""
        y = self.geometry.y
        if config["unroll"] == "row":
            with b.loop(*taps_inside(top, y.most_taps, y.step, y.size)) as ty:
                yield top + ty * y.step, [(sums[0], ty)]
            return
        readers = defaultdict(list)
        for row, tap in itertools.product(range(len(sums)), range(y.most_taps)):
            readers[row * y.stride + tap * y.step].append((sums[row], tap))
        last_top = (y.outputs - len(sums)) * y.stride - y.before
        for dy in sorted(readers):
            always_inside = dy >= y.before and last_top + dy < y.size
            with b.when(always_inside or ir.within(top + dy, y.size)):
                yield top + dy, readers[dy]

    def _multiply_row(
        self, image: View, kernel: View, tz: Index, corner: Sequence[Index], readers: Readers
    ) -> None:
        """Accumulates a row of the image from `corner` on. Only the weights stay in registers."""
        x, (*row, left, c), first = self.geometry.x, corner, readers[0][0]
        places = itertools.product(range(len(first.sums)), range(x.most_taps))
        uses = sorted((pixel * x.stride + tx * x.step, pixel, tx) for pixel, tx in places)
        for v, width in enumerate(first.lanes):
            at, weights = c + v * self.lanes, {}
            for dx, own in itertools.groupby(uses, key=lambda use: use[0]):
                if isinstance(left, int) and not 0 <= left + dx < x.size:
                    continue
                value = image.load((*row, left + dx, at), width)
                for (_, pixel, tx), (sums, ty) in itertools.product(own, readers):
                    if (ty, tx) not in weights:
                        weights[ty, tx] = kernel.load((tz, ty, tx, at), width)
                    sums.add(pixel, v, value, weights[ty, tx])

    def _multiply_padding(self, kernel: View, sums: RegisterTile, corner: Sequence[Index]) -> None:
        """Adds zero times each weight that lies over the padding, which may give NaN."""
        b, g, (front, top, left, c) = kernel.builder, self.geometry, corner
        with b.loop(g.z.most_taps) as tz, b.loop(g.y.most_taps) as ty, b.loop(g.x.most_taps) as tx:
            row_inside = ir.within(front + tz * g.z.step, g.z.size)
            row_inside &= ir.within(top + ty * g.y.step, g.y.size)
            for v, width in enumerate(sums.lanes):
                weight = kernel.load((tz, ty, tx, c + v * self.lanes), width)
                for pixel in range(len(sums.sums)):
                    column = left + pixel * g.x.stride + tx * g.x.step
                    inside = row_inside & ir.within(column, g.x.size)
                    sums.add(pixel, v, ir.select(inside, 0, weight), ir.constant(0, weight.type))

    @property
    def _may_skip_padding(self) -> bool:
        """Whether taps over the padding may be left out.

        They may if there is no padding, or if all weights are known to be finite.
        """
        g, weights = self.geometry, self.task.operands[1]
        finite = self.sum_dtype != "float32" or (weights.constant and not g.op.plain)
        return finite or not g.padded

    def _channels(self, config: Config) -> Tiling:
        return Tiling(self.geometry.groups, config["vectors"] * self.lanes)

    def _across(
        self, b: KernelBuilder, size: int, width: PaddedAxis
    ) -> Iterator[tuple[Index, int]]:
        """Yields (start, pixels) for each tile of an output row.

        Tiles that touch the padding are unrolled, so that they can leave its taps out.
        """
        x = self.geometry.x
        reach = (size - 1) * x.stride + (x.most_taps - 1) * x.step
        first = min(ceil_div(x.before, size * x.stride), x.outputs // size)
        end = max(first, (x.size - 1 - reach + x.before) // (size * x.stride) + 1)
        yield from ((tile * size, size) for tile in range(first))
        if end > first:
            with b.loop(first, ir.smaller(end, width.tiles(size).end())) as tile:
                yield tile * size, size
        yield from ((at, min(size, x.outputs - at)) for at in range(end * size, x.outputs, size))

    def features(self, config: Config) -> dict[str, float]:
        g, rows, pixels = self.geometry, config["rows"], config["pixels"]
        bands = ceil_div(g.y.outputs, rows)
        return {
            **tile_features(self.target, rows * pixels, config["vectors"]),
            **self.balance(config, g.batch * g.z.outputs * bands * config["channel_blocks"]),
            "tile_fill": filled(g.x.outputs, pixels)
            * filled(g.groups, self._channels(config).size),
            "loads_per_fma": g.x.stride / g.x.most_taps + 2 / pixels,
            "taps": g.product.taps,
            "columns_per_data_pass": g.groups / config["channel_blocks"],
        }
