"""The LeakyReLU that a convolution may apply to its data."""

from tilewright.codegen import ir
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.search_space.cpu.padding import read_columns
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.geometry import Geometry


def activated(g: Geometry, x: Value) -> Value:
    """Values of a convolution's data as it multiplies them."""
    return x if g.op.leak is None else ir.select(x < 0, x * g.op.leak, x)


def activated_copy(b: KernelBuilder, g: Geometry, data: View, output: Output, lanes: int) -> View:
    """Emits a stage that activates 1-D data, for a kernel that does not do so as it reads."""
    copy = View.scratch(b, data.dtype, data.shape)
    source, target = data.grouped(2, 1), copy.grouped(2, 1)
    pixels = PaddedAxis.of(output.axis(0), read_columns(g, output.grouped(*g.image_axes)))
    for pixel, channel, count in sweep(b, pixels, data.shape[-1], lanes):
        target.store((pixel, channel), activated(g, source.load((pixel, channel), count)))
    return copy
