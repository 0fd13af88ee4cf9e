"""A reduction over all the pixels of a channels-last image, as in squeeze-and-excite.

    for each band of pixels, in parallel:
        partial[band, channels] = the reduction of its pixels
    result[channels] = the reduction of the bands

The layer before it gives each thread a range of pixels. Split in the same way, and not by channels,
a thread reads what is still in its own cache.
"""

import math
from collections.abc import Sequence

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.tiling import SMALL_SWEEP, Tiling, parallel_over, sweep
from tilewright.search_space.elements import as_terms, finished, reduced
from tilewright.search_space.template import Config, GenericTemplate, at_most, doublings

VECTORS = 8  # that are reduced side by side, since each addition waits for the one before
MOST_BANDS = 64  # of an image, which keeps the second stage short
LEAST_PIXELS_PER_CHANNEL = 4  # with fewer, one stage that is split by channels is as fast


class GlobalPool(GenericTemplate):
    """The CPU template that reduces leading axes in two stages, with vectors along the last."""

    name, operators = "generic.global_pool", (Reduce,)
    op: Reduce

    def applies(self) -> bool:
        (image,), (pixels, channels) = self.task.operands, self._sizes
        in_order = not (image.layout or image.access)
        is_long = pixels >= LEAST_PIXELS_PER_CHANNEL * channels and self._bands.count > 1
        return in_order and is_long and channels >= self.lanes

    def estimated_efficiency(self) -> float:
        return 2  # wherever it applies, it is ahead of the reduction in one stage

    @property
    def _sizes(self) -> tuple[int, int]:
        """The number of pixels in an image, and of channels."""
        shape, axes = self.task.operands[0].shape, self.op.axes
        return math.prod(shape[axis] for axis in axes), math.prod(shape[max(axes) + 1 :])

    @property
    def _bands(self) -> Tiling:
        """The division of an image's pixels, into a number that 2, 4 or 8 threads can share."""
        pixels, channels = self._sizes
        count = at_most(doublings(MOST_BANDS), pixels * channels // SMALL_SWEEP)
        return Tiling(pixels, ceil_div(pixels, count), even=True)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        source, output = as_terms(inputs[0], output, self.op)
        (images, channels, pixels), bands = source.shape, self._bands
        partial = View.scratch(b, source.dtype, (images, bands.count, channels))
        width = VECTORS * self.lanes

        def total(view: View, n: Index, c: Index, lanes: int, first: Index, count: int) -> Value:
            kind = ir.Type(view.dtype, lanes)
            return reduced(b, self.op, kind, count, lambda i: view.load((n, first + i, c), lanes))

        with parallel_over(b, (output.axis(0), bands.count), threads=0) as (n, band):
            for first, count in bands.cases(b, band):
                for c, lanes in b.spans(channels, width):
                    value = total(source.transposed((0, 2, 1)), n, c, lanes, first, count)
                    partial.store((n, band, c), value)
        for n, c, lanes in sweep(b, output.axis(0), channels, width, cost=bands.count):
            value = finished(self.op, total(partial, n, c, lanes, 0, bands.count), pixels)
            output.store((n, c, 0), value, along=1)
