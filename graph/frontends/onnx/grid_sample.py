"""ONNX's AffineGrid, and GridSample as one gather of pixels for each corner around a point."""

import itertools
import math

import numpy as np

from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.model import Node
from tilewright.graph.tensor import replaced, require

TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}  # along each axis
CUBIC_COEFFICIENT = -0.75


def affine_grid(g: Scope, theta: Node, size: Node, *, align_corners: int = 0) -> Node:
    """The centres of an image's pixels, each moved by the matrix of its sample.

    ONNX's own definition fails for a batch of 1, and divides by zero for a side of 1.
    """
    only_floats(theta)
    shape = g.integers(size, "size")
    require(len(shape) in (4, 5) and min(shape) >= 0, f"its size {list(shape)} is no image's")
    batch, _, *sides = shape
    axes = len(sides)
    fits = theta.shape == (batch, axes, axes + 1)
    require(fits, f"its theta {list(theta.shape)} does not fit the size {list(shape)}")
    g.check_size((batch, *sides, axes))

    def column(at: int) -> Node:
        return g.reshape(g.sliced(theta, {2: range(at, at + 1)}), (batch, *[1] * axes, axes))

    grid = column(axes)
    for axis, side in enumerate(sides):
        g.check_constant((side,), "float64")
        if not align_corners:
            centres = (2 * np.arange(side) + 1 - side) / max(side, 1)
        else:  # a single pixel is in both corners, and ONNX Runtime takes the last
            centres = np.linspace(1, -1, side)[::-1]
        along = g.constant(centres.reshape(replaced((1,) * (axes + 1), axis, side)), theta.dtype)
        # The matrix names the last axis first.
        grid = g.math("add", grid, g.math("mul", column(axes - 1 - axis), along))
    return grid


def grid_sample(
    g: Scope,
    x: Node,
    grid: Node,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Node:
    only_floats(x, grid)
    grid = g.cast(grid, x.dtype)
    sizes = x.shape[2:]
    fits = grid.rank == x.rank > 2 and (grid.shape[0], grid.shape[-1]) == (x.shape[0], len(sizes))
    require(fits, f"its grid {list(grid.shape)} does not fit {list(x.shape)}")
    g.expansion.check(more_operations=len(sizes) * TAPS[mode] ** len(sizes))
    pixels = g.reshape(g.channels_last(x), (x.shape[0] * math.prod(sizes), x.shape[1]))
    margin = 0 if align_corners else 0.5  # from the outermost centres to the grid's -1 and 1

    reach = max(TAPS[mode] // 2, 1)

    def taps(axis: int) -> list[tuple[Node, Node]]:
        """The coordinates to read along one axis, with their weights."""
        size, column = sizes[axis], len(sizes) - 1 - axis  # the grid names the last axis first
        point = g.math("add", g.sliced(grid, {grid.rank - 1: range(column, column + 1)}), 1)
        point = g.math("sub", g.math("mul", point, (size - 1) / 2 + margin), margin)
        if padding_mode != "reflection":  # all that is further out reads the same, even infinity
            point = g.clamped(point, -reach - 1, size + reach - 1)
        if mode == "nearest":
            near = [(g.math("round", point), g.number(1, x.dtype))]
        elif TAPS[mode] == 4:
            near = _cubic_taps(g, point)
        else:
            below = g.math("floor", point)
            share = g.math("sub", point, below)
            near = [(below, g.math("sub", 1, share)), (g.math("add", below, 1), share)]
        return [(_padded(g, at, size, margin, padding_mode), weight) for at, weight in near]

    total = None
    for corner in itertools.product(*map(taps, range(len(sizes)))):
        index, inside = g.coordinates(grid, 0, "int32"), g.constant(True)
        weight = g.number(1, x.dtype)
        for (at, share), size in zip(corner, sizes, strict=True):
            within = g.math("and", g.math("less_equal", 0, at), g.math("less", at, size))
            place = g.cast(g.math("where", within, at, 0), "int32")
            index = g.math("add", g.math("mul", index, size), place)
            inside, weight = g.math("and", inside, within), g.math("mul", weight, share)
        read = g.gather(pixels, g.reshape(index, grid.shape[:-1]), 0)
        term = g.math("mul", g.math("where", inside, read, 0), weight)
        total = g.math("add", total, term) if total else term
    assert total
    return g.channels_first(total)


def _cubic_taps(g: Scope, point: Node) -> list[tuple[Node, Node]]:
    """The four pixels around a coordinate, with the weights of Keys's cubic filter."""
    a, below, taps = CUBIC_COEFFICIENT, g.math("floor", point), []
    share = g.math("sub", point, below)
    for offset in (-1, 0, 1, 2):
        distance = g.math("abs", g.math("sub", share, offset))
        first, *rest = (a + 2, -a - 3, 0, 1) if offset in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
        weight = g.number(first, point.dtype)
        for coefficient in rest:
            weight = g.math("add", g.math("mul", weight, distance), coefficient)
        taps.append((g.math("add", below, offset), weight))
    return taps


def _padded(g: Scope, at: Node, size: int, margin: float, mode: str) -> Node:
    """The coordinate that stands in for one outside the image. For zeros, it stays outside."""
    if mode == "reflection" and size > 1:
        span = size - 1 + 2 * margin
        at = g.math("add", at, margin)
        periods = g.math("round", g.math("div", at, 2 * span))
        at = g.math(
            "sub", g.math("abs", g.math("sub", at, g.math("mul", periods, 2 * span))), margin
        )
    return at if mode == "zeros" else g.clamped(at, 0, size - 1)


CONVERTERS = {
    "AffineGrid": Converter(affine_grid),
    "GridSample": Converter(
        grid_sample,
        {
            "mode": tuple(TAPS),
            "padding_mode": ("zeros", "border", "reflection"),
        },
    ),
}
