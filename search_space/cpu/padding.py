"""Padded copies of an image, which spare a kernel the bounds test at each tap."""

from tilewright.codegen import ir
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.tensor import Shape
from tilewright.search_space.cpu.copying import copy_plane
from tilewright.search_space.cpu.tiling import parallel_over
from tilewright.search_space.geometry import Geometry


def framed(
    b: KernelBuilder,
    g: Geometry,
    image: View,
    batch: PaddedAxis,
    size: Shape,
    lanes: int,
    threads: int,
) -> View:
    """A channels-last copy of the image, with its padding."""
    frame = View.scratch(b, image.dtype, (g.batch, *size, image.shape[-1]))
    copy_padded(b, g, image, frame, batch, lanes, threads)
    return frame


def copy_padded(
    b: KernelBuilder,
    g: Geometry,
    image: View,
    frame: View,
    batch: PaddedAxis,
    lanes: int,
    threads: int,
) -> None:
    """Emits a stage that copies an image into a zero-padded buffer with contiguous rows."""
    _, planes, height, _, channels = frame.shape
    whole = 1 + sum((size - 1) * stride for axis in frame.axes[3:] for size, stride in axis)
    output = Output.converting(frame, image.dtype)
    with parallel_over(b, (batch, planes, height), threads) as (n, plane, row):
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
                copy_plane(b, image, (n, z, y, 0, 0), output, corner, image.shape[3:], lanes)
