"""Padded copies of an image, which spare a kernel the bounds test at each tap."""

from tilewright.codegen import ir
from tilewright.codegen.extents import Digit, PaddedAxis
from tilewright.codegen.ir import Index
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.padded import OVERHANG
from tilewright.graph.tensor import Shape, ceil_div
from tilewright.search_space.cpu.copying import copy_plane
from tilewright.search_space.cpu.tiling import ITEM_ELEMENTS, Tiling, parallel_over
from tilewright.search_space.geometry import Geometry


def framed(
    b: KernelBuilder,
    g: Geometry,
    image: View,
    output: Output,
    size: Shape,
    lanes: int,
    threads: int,
) -> View:
    """A channels-last copy of the image, with its padding."""
    frame = View.scratch(b, image.dtype, (g.batch, *size, image.shape[-1]))
    copy_padded(b, g, image, frame, output, lanes, threads)
    return frame


def copy_padded(
    b: KernelBuilder,
    g: Geometry,
    image: View,
    frame: View,
    output: Output,
    lanes: int,
    threads: int,
) -> None:
    """Emits a stage that copies an image into a zero-padded buffer with contiguous rows.

    It leaves out what only the padding of the convolution's `output` would read.
    """
    if g.is_line and output.axis(3).is_padded:
        _copy_line(b, g, image, frame, output, lanes, threads)
        return
    _, planes, height, _, channels = frame.shape
    whole = 1 + sum((size - 1) * stride for axis in frame.axes[3:] for size, stride in axis)
    copy = Output.converting(frame, image.dtype)
    with parallel_over(b, (output.axis(0), planes, height), threads) as (n, plane, row):
        z, y = plane - g.z.before, row - g.y.before
        for inside in b.branches(ir.within(z, g.z.size) & ir.within(y, g.y.size)):
            margins = [(0, whole)]
            if inside and frame.stride(3) == channels:  # whole pixels, so only the two ends
                end = (g.x.before + g.x.size) * channels
                margins = [(0, g.x.before * channels), (end, whole - end)]
            for first, length in margins:
                for start, count in b.spans(length, lanes):
                    zeros = ir.constant(0, ir.Type(frame.dtype, count))
                    b.store(frame.address(n, plane, row, 0, 0) + first + start, zeros)
            if inside:
                corner = (n, plane, row, g.x.before, 0)
                copy_plane(b, image, (n, z, y, 0, 0), copy, corner, image.shape[3:], lanes)


def read_columns(g: Geometry, output: Output) -> PaddedAxis:
    """The x axis of a convolution's input, as far as the tiles of true outputs read it."""
    x, positions = g.x, output.axis(3).tiles(g.x.phases)
    reach = max(0, *x.starts) + (x.most_taps + OVERHANG * x.stride) * x.step

    def count() -> Index:
        return ir.smaller(positions.end() * x.stride + reach, x.size)

    return PaddedAxis.of(Digit(x.size, count if positions.is_padded else None))


def _copy_line(
    b: KernelBuilder,
    g: Geometry,
    image: View,
    frame: View,
    output: Output,
    lanes: int,
    threads: int,
) -> None:
    """Emits the padded copy of a 1-D image, in pieces, as far as the true outputs read."""
    (*_, width, channels), x = frame.shape, g.x
    pieces = Tiling(x.size, lanes * ceil_div(ITEM_ELEMENTS, lanes * channels))
    copy = Output.converting(frame, image.dtype)
    axes = (output.axis(0), read_columns(g, output).tiles(pieces.size))
    with parallel_over(b, axes, threads) as (n, piece):
        margins = [(0, 0, x.before), (pieces.count - 1, x.before + x.size, width)]
        for beside, first, end in margins:
            with b.when(ir.compare("equal", piece, beside)), b.loop(first, end) as at:
                for channel, count in b.spans(channels, lanes):
                    frame.store((n, 0, 0, at, channel), ir.constant(0, ir.Type(frame.dtype, count)))
        for start, count in pieces.cases(b, piece):
            corner = (n, 0, 0, x.before + start, 0)
            copy_plane(b, image, (n, 0, 0, start, 0), copy, corner, (count, channels), lanes)
