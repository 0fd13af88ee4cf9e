"""ONNX's operators that pick elements by their position."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilewright.graph.builder import axes_of, axis_of, is_known
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, ceil_div, replaced, require


def slice_(
    g: Scope,
    x: Node,
    starts_input: Node | None = None,
    ends_input: Node | None = None,
    axes_input: Node | None = None,
    steps_input: Node | None = None,
    *,
    starts: Shape = (),
    ends: Shape = (),
    axes: Shape = (),
) -> Node:
    if starts_input and ends_input:
        starts, ends = g.integers(starts_input, "starts"), g.integers(ends_input, "ends")
    axes = g.integers(axes_input, "axes") if axes_input else axes or tuple(range(len(starts)))
    steps = g.integers(steps_input, "steps") if steps_input else (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "its bounds differ in number")
    require(0 not in steps, "one of its steps is zero")
    bounds = zip(axes_of(x, axes), starts, ends, steps, strict=True)
    return g.sliced(x, {axis: _clamped(x.shape[axis], *rest) for axis, *rest in bounds})


def _clamped(size: int, start: int, end: int, step: int) -> range:
    """The indices that an ONNX slice takes from an axis.

    Unlike in Python, a slice that runs backwards from before the start has one element.
    """
    return range(size)[max(start, -size) : end : step]


def split(
    g: Scope,
    x: Node,
    sizes_input: Node | None = None,
    *,
    axis: int = 0,
    split: Shape = (),
    num_outputs: int | None = None,
) -> list[Node]:
    axis = axis_of(x, axis)
    total, sizes = x.shape[axis], g.integers(sizes_input, "sizes") if sizes_input else split
    if not sizes:
        each = ceil_div(total, g.outputs) if num_outputs else total // g.outputs
        last = total - each * (g.outputs - 1) if num_outputs else each
        sizes = (*[each] * (g.outputs - 1), last)
    fits = sum(sizes) == total and min(sizes) >= 0 and len(sizes) == g.outputs
    require(fits and num_outputs in (None, g.outputs), f"it cannot cut {total} into {list(sizes)}")
    cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [g.sliced(x, {axis: range(*cut)}) for cut in cuts]


def gather_elements(g: Scope, x: Node, indices: Node, *, axis: int = 0) -> Node:
    require(indices.rank == x.rank, f"its indices {list(indices.shape)} do not fit {list(x.shape)}")
    coordinates = [g.coordinates(indices, other) for other in range(x.rank)]
    coordinates[axis_of(x, axis)] = indices
    return _picked(g, x, coordinates)


def gather_nd(g: Scope, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    fits = 0 <= batch_dims < indices.rank and 0 < indices.shape[-1] <= x.rank - batch_dims
    fits = fits and indices.shape[:batch_dims] == x.shape[:batch_dims]
    require(fits, f"its indices {list(indices.shape)} do not fit {list(x.shape)}")
    last = indices.rank - 1
    columns = [g.sliced(indices, {last: range(i, i + 1)}) for i in range(indices.shape[last])]
    columns = [g.reshape(column, indices.shape[:last]) for column in columns]
    return _picked(g, x, [*(g.coordinates(columns[0], a) for a in range(batch_dims)), *columns])


def _picked(g: Scope, x: Node, coordinates: Sequence[Node]) -> Node:
    """Gathers from x by a coordinate for each leading axis, combined into one flat index.

    Where a coordinate is out of range, the index is set past the end, so that the gather fails.
    """
    count = math.prod(x.shape[: len(coordinates)])
    index, inside = g.constant(0, "int64"), g.constant(True)
    for given, size in zip(coordinates, x.shape, strict=False):
        require(given.dtype.startswith("int"), f"its indices are {given.dtype}, not integers")
        at = _from_start(g, g.cast(given, "int64"), size)
        fits = g.math("and", g.math("less_equal", 0, at), g.math("less", at, size))
        inside, index = g.math("and", inside, fits), g.math("add", g.math("mul", index, size), at)
    if is_known(inside):
        require(bool(g.known(inside, "indices").all()), f"an index lies outside {list(x.shape)}")
    rows = g.reshape(x, (count, *x.shape[len(coordinates) :]))
    return g.gather(rows, g.math("where", inside, index, count), 0)


def _from_start(g: Scope, index: Node, size: int) -> Node:
    return g.math("where", g.math("less", index, 0), g.math("add", index, size), index)


def one_hot(g: Scope, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    require((depth.size, values.shape) == (1, (2,)), "it needs one depth and two values")
    (size,) = g.integers(g.cast(depth, "int64"), "depth")
    require(size > 0, f"its depth is {size}")
    axis, at = axis_of(indices, axis, indices.rank + 1), g.cast(indices, "int64")
    at = g.reshape(at, (*at.shape[:axis], 1, *at.shape[axis:]))
    at = g.expand(_from_start(g, at, size), replaced(at.shape, axis, size))
    off, on = (g.sliced(values, {0: range(i, i + 1)}) for i in (0, 1))
    return g.math("where", g.math("equal", at, g.coordinates(at, axis)), on, off)


def triangle(g: Scope, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    require(x.rank > 1 and (not k or k.size == 1), "it needs matrices, and one diagonal")
    offsets = g.math("sub", g.coordinates(x, x.rank - 1), g.coordinates(x, x.rank - 2))
    diagonal = g.reshape(k, ()) if k else g.constant(np.int64(0))
    kept = g.math("less_equal", *((diagonal, offsets) if upper else (offsets, diagonal)))
    return g.math("where", kept, x, 0)


CONVERTERS = {
    "Gather": Converter(lambda g, x, indices, *, axis=0: g.gather(x, indices, axis_of(x, axis))),
    "GatherElements": Converter(gather_elements),
    "GatherND": Converter(gather_nd),
    "OneHot": Converter(one_hot),
    "Slice": Converter(slice_, size_operands=(1, 2)),
    "Split": Converter(split, size_operands=(1,)),
    "Trilu": Converter(triangle),
}
