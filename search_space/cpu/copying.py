"""Elementwise and copy loops over whole tensors, in any layout."""

from collections.abc import Callable, Sequence

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View, moved
from tilewright.graph.tensor import Shape
from tilewright.search_space.cpu.tiling import SMALL_SWEEP, Tiling, parallel_over, sweep
from tilewright.search_space.elements import as_lines, as_planes

BLOCK = 64  # the side of a square that is transposed within the first-level cache
STRIP = 8  # rows that are transposed in registers


def map_tensors(
    b: KernelBuilder, inputs: list[View], output: Output, lanes: int, compute: Callable[..., Value]
) -> None:
    inputs, output = as_lines(inputs, output)
    rows, length = output.axis(0), output.axis(1)
    for row, column, count in sweep(b, rows, length, lanes, cost=1 + len(output.epilogue)):
        output.store((row, column), compute(*(view.load((row, column), count) for view in inputs)))


def needs_copy(source: View, output: Output) -> Condition:
    """False in a run in which an output is given the memory of a source that it equals."""
    if source.axes != output.result.axes or output.epilogue:
        return True
    return ir.compare("unequal", source.pointer, output.result.pointer)


def copy_tensor(b: KernelBuilder, source: View, output: Output, lanes: int) -> None:
    """Emits a stage that copies a tensor.

    If source and output are contiguous on different axes, it transposes in small squares.
    """
    if not (arranged := as_planes(source, output)):
        map_tensors(b, [source], output, lanes, lambda value: value)
        return
    source, output = arranged
    planes, height, width = source.shape
    down, across = Tiling(height, BLOCK), Tiling(width, BLOCK)
    threads = 1 if planes * height * width < SMALL_SWEEP else 0
    # The longer side is the image's, which threads split as the layers around them do.
    order = 1 if height > width else -1
    squares = [output.axis(1).tiles(BLOCK), output.axis(2).tiles(BLOCK)]
    with parallel_over(b, [output.axis(0), *squares[::order]], threads) as (plane, *square):
        i, j = square[::order]
        for top, rows in down.cases(b, i):
            for left, columns in across.cases(b, j):
                corner = (plane, top, left)
                copy_plane(b, source, corner, output, corner, (rows, columns), lanes)


def copy_plane(
    b: KernelBuilder,
    source: View,
    start: Sequence[Index],
    output: Output,
    corner: Sequence[Index],
    size: Shape,
    lanes: int,
) -> None:
    """Copies a rectangle of the last two axes, from `start` to `corner`."""
    along = -2 if size[1] == 1 or (size[0] > 1 and source.stride(-2) == 1) else -1
    across = -3 - along
    for row, rows in b.spans(size[across], STRIP):
        for column, count in b.spans(size[along], lanes):
            origin, to = (moved(moved(at, across, row), along, column) for at in (start, corner))
            values = [source.load(moved(origin, across, r), count, along) for r in range(rows)]
            output.store_rows(to, values, across, along)
