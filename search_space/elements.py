"""The views that generic kernels take of their tensors, and what they compute for one result.

Each target has its own loops around that.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tilewright.codegen import ir
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.layers import Pool, WindowAxis, highest, lowest
from tilewright.search_space.geometry import taps_inside

PARTIAL_SUM = 1024  # terms; adding up in two levels keeps the rounding error of long sums small


def as_lines(inputs: list[View], output: Output) -> tuple[list[View], Output]:
    """Views all tensors as [row, column], with the longest rows that have one stride in each.

    Axes are not joined into a row if there would be padding between its valid columns.
    """

    def suits(split: tuple[int, int]) -> bool:
        is_even = all(view.grouped(*split).stride(1) is not None for view in views)
        return is_even and (split[1] <= 1 or not output.grouped(*split).axis(1).has_gaps)

    views, rank = (*inputs, *output.views), len(output.shape)
    split = next(filter(suits, [(rows, rank - rows) for rows in range(rank + 1)]))
    return [view.grouped(*split) for view in inputs], output.grouped(*split)


def as_planes(source: View, output: Output) -> tuple[View, Output] | None:
    """Views both tensors as [plane, the source's contiguous axis, the output's].

    Returns None unless each has a contiguous axis, and the two differ.
    """
    written, read = (_contiguous_axes(view) for view in (output.result, source))
    if not read or not written or read[-1] == written[-1]:
        return None
    read = read[max((i + 1 for i, axis in enumerate(read) if axis == written[-1]), default=0) :]
    written = written[max((i + 1 for i, axis in enumerate(written) if axis in read), default=0) :]
    others = [axis for axis in range(len(source.axes)) if axis not in read + written]
    order, groups = others + read + written, (len(others), len(read), len(written))
    return source.transposed(order).grouped(*groups), output.transposed(order).grouped(*groups)


def _contiguous_axes(view: View) -> list[int]:
    """The axes that together step through memory one by one, the fastest last."""
    found: list[int] = []
    by_stride = {runs[0][1]: axis for axis, runs in enumerate(view.axes) if len(runs) == 1}
    reach = 1
    while reach in by_stride:
        found.insert(0, by_stride[reach])
        reach *= view.shape[found[0]]
    return found


def reducer(function: str, dtype: str) -> tuple[Callable[[Value, Value], Value], float]:
    """A reduction's combining function and its initial value."""
    match function:
        case "max":
            return primitives.maximum, lowest(dtype)
        case "min":
            return primitives.minimum, highest(dtype)
        case "prod":
            return operator.mul, 1
    return operator.add, 0


def finished(op: Reduce, total: Value, count: int) -> Value:
    """The result, once all `count` terms are combined."""
    return total / count if op.function == "mean" else total


def as_terms(source: View, output: Output, op: Reduce) -> tuple[View, Output]:
    """Views both tensors as [row, column, term]. Neighbouring columns read neighbouring values."""
    kept = [axis for axis in range(len(source.axes)) if axis not in op.axes]
    inner = len(source.axes) - 1 - max(op.axes)
    order, split = [*kept, *op.axes], (len(kept) - inner, inner, len(op.axes))
    return source.transposed(order).grouped(*split), output.transposed(order).grouped(*split)


def reduced(
    b: KernelBuilder, op: Reduce, kind: ir.Type, count: int, term: Callable[[Index], Value]
) -> Value:
    """Emits a loop that combines `count` terms, and returns the total. A mean is left as a sum."""
    combine, start = reducer(op.function, kind.dtype)
    nothing = ir.constant(start, kind)
    total = b.variable(nothing)
    for first, size in b.spans(count, PARTIAL_SUM):
        partial = b.variable(nothing)
        with b.loop(size) as i:
            partial.set(combine(partial.get(), term(first + i)))
        total.set(combine(total.get(), partial.get()))
    return total.get()


def pooled(image: View, op: Pool, index: Sequence[Index], lanes: int) -> Value:
    """Emits the loops over one pooling window, and returns its maximum, mean or sum."""
    b, (n, *position, channel) = image.builder, index
    combine, start = reducer(op.function, image.dtype)

    def window(slide: WindowAxis, at: Index, size: int) -> tuple[Index, ...]:
        """The first coordinate, the range of taps in the image, and the number that count."""
        first = at * slide.stride - slide.before
        low, high = taps_inside(first, slide.kernel, slide.dilation, size)
        padded = taps_inside(first, slide.kernel, slide.dilation, size + slide.after)[1]
        return first, low, high, padded if op.count_padding else high - low

    windows = list(map(window, op.window, position, image.shape[1:-1]))
    total = b.variable(ir.constant(start, ir.Type(image.dtype, lanes)))
    with ExitStack() as loops:
        pixel = [
            first + loops.enter_context(b.loop(low, high)) * slide.dilation
            for slide, (first, low, high, _) in zip(op.window, windows, strict=True)
        ]
        total.set(combine(total.get(), image.load((n, *pixel, channel), lanes)))
    if op.function == "mean":
        count = functools.reduce(operator.mul, (counted for *_, counted in windows))
        return total.get() / ir.cast(ir.as_value(count), image.dtype)
    return total.get()


def picked(indices: View, i: Index, size: int) -> tuple[Value, Condition]:
    """A gather's index, counted from the start, and whether it is in range."""
    index = from_start(indices.load([i]), size)
    return index, ir.within(index, size)


def from_start(index: Value, size: int) -> Value:
    """An index that counts from the end of an axis if it is negative, counted from the start."""
    given = ir.cast(index, "int64")
    return ir.select(given < 0, given + size, given)
