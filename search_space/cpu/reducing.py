"""Kernels that combine many values into one: reductions and pooling."""

import math
import operator
from collections.abc import Callable

from tilewright.codegen import functions, ir
from tilewright.codegen.builder import KernelBuilder
from tilewright.codegen.ir import Value
from tilewright.codegen.view import Output, View
from tilewright.graph.layers import Pool, Slide, highest, lowest
from tilewright.graph.ops import Reduce
from tilewright.search_space.cpu.geometry import taps_inside
from tilewright.search_space.cpu.tiling import sweep

CHAINS = 4  # vectors reduced side by side, since each addition waits for the one before
PARTIAL_SUM = 1024  # terms; adding up in two levels keeps the rounding error of long sums small


def reducer(function: str, dtype: str) -> tuple[Callable[[Value, Value], Value], float]:
    """How two values combine, and the value to start from."""
    match function:
        case "max":
            return functions.maximum, lowest(dtype)
        case "min":
            return functions.minimum, highest(dtype)
        case "prod":
            return operator.mul, 1
    return operator.add, 0


def emit_reduce(b: KernelBuilder, source: View, output: Output, lanes: int, op: Reduce) -> None:
    width = lanes * CHAINS
    combine, start = reducer(op.function, source.dtype)
    kept = [axis for axis in range(len(source.axes)) if axis not in op.axes]
    order = [*kept, *op.axes]
    # Neighbouring results make a vector if they read neighbouring values.
    inner = len(source.axes) - 1 - max(op.axes)
    split = (len(kept) - inner, inner, len(op.axes))
    source, output = (
        source.transposed(order).grouped(*split),
        output.transposed(order).grouped(*split),
    )
    rows, length, terms = source.shape

    def reduced(count: int, lanes: int, term: Callable[[ir.Index], Value]) -> Value:
        nothing = ir.constant(start, ir.Type(source.dtype, lanes))
        total = b.variable(nothing)
        for first, size in b.spans(count, PARTIAL_SUM):
            partial = b.variable(nothing)
            with b.loop(size) as i:
                partial.set(combine(partial.get(), term(first + i)))
            total.set(combine(total.get(), partial.get()))
        return total.get()

    def side_by_side(row: ir.Index, column: ir.Index, lanes: int) -> Value:
        return reduced(terms, lanes, lambda i: source.load((row, column, i), lanes, along=1))

    def one(row: ir.Index) -> Value:
        lanes = min(width, terms)
        vector = reduced(terms // lanes, lanes, lambda i: source.load((row, 0, i * lanes), lanes))
        total = functions.across_lanes(combine, vector)
        if rest := terms % lanes:
            last = functions.across_lanes(combine, source.load((row, 0, terms - rest), rest))
            total = combine(total, last)
        return total

    for row, column, lanes in sweep(b, rows, length, width, cost=terms):
        value = side_by_side(row, column, lanes) if length > 1 else one(row)
        output.store((row, column, 0), value / terms if op.function == "mean" else value, along=1)


def emit_pool(b: KernelBuilder, source: View, output: Output, lanes: int, op: Pool) -> None:
    width = lanes * CHAINS
    combine, start = reducer(op.function, source.dtype)
    axes = (1, len(op.window) - 1, 1, 1)
    image, output = source.grouped(*axes), output.grouped(*axes)
    down, across = (Slide(), *op.window)[-2:]
    *pixels, channels = output.shape

    def window(slide: Slide, position: ir.Index, size: int) -> tuple[ir.Index, ...]:
        """The first coordinate, the range of taps in the image, and the number that count."""
        first = position * slide.stride - slide.before
        low, high = taps_inside(first, slide.kernel, slide.dilation, size)
        padded = taps_inside(first, slide.kernel, slide.dilation, size + slide.after)[1]
        return first, low, high, padded if op.count_padding else high - low

    cost = down.kernel * across.kernel
    for pixel, channel, lanes in sweep(b, math.prod(pixels), channels, width, cost):
        n, y, x = ir.unravel(pixel, *pixels)
        top, first_y, end_y, rows = window(down, y, image.shape[1])
        left, first_x, end_x, columns = window(across, x, image.shape[2])
        total = b.variable(ir.constant(start, ir.Type(image.dtype, lanes)))
        with b.loop(first_y, end_y) as ty, b.loop(first_x, end_x) as tx:
            at = (n, top + ty * down.dilation, left + tx * across.dilation, channel)
            total.set(combine(total.get(), image.load(at, lanes)))
        value = total.get()
        if op.function == "mean":
            value /= ir.cast(ir.as_value(rows * columns), "float32")
        output.store((n, y, x, channel), value)
