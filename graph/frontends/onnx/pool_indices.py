"""The positions of a max pool's results, and the operator that puts values back there."""

import itertools
import math

import numpy as np

from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad
from tilewright.graph.ops.layers import Window, WindowAxis
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.tensor import Shape, Unsupported, require

MOST_TAPS = 256


def positions_of_maxima(g: Scope, x: Node, maxima: Node, window: Window, order: str) -> Node:
    """For each window over a channels-last image, where its first maximum lies, or its first NaN.

    A position counts through the channels-first tensor, and through a plane in NumPy's `order`.
    """
    if math.prod(slide.kernel for slide in window) > MOST_TAPS:
        raise Unsupported(f"the indices of a window of more than {MOST_TAPS} elements")
    (batch, *sides, channels), counts = x.shape, maxima.shape[1:-1]
    g.check_constant(tuple(sides), "int64")
    plane = np.arange(math.prod(sides), dtype=np.int32)
    plane = plane.reshape(sides[::-1]).T if order == "F" else plane.reshape(sides)
    before = [slide.before for slide in window]
    after = [
        max((count - 1) * slide.stride + slide.reach - slide.before - side, 0)
        for slide, count, side in zip(window, counts, sides, strict=True)
    ]
    places = np.pad(plane, list(zip(before, after, strict=True)), constant_values=-1)
    if places.size > plane.size:
        x = g.apply(Pad((0, *before, 0), (0, *after, 0), 0), x)
    found = g.constant(0, "int32")
    for tap in reversed(list(itertools.product(*(range(slide.kernel) for slide in window)))):
        ranges = list(map(_reached, window, tap, counts))
        value, place = g.sliced(x, dict(enumerate(ranges, 1))), places[np.ix_(*ranges)][..., None]
        is_best = g.math("equal", value, maxima)
        is_best = g.math("where", g.math("equal", value, value), is_best, True)
        if (place < 0).any():
            is_best = g.math("and", is_best, g.constant(place >= 0))
        found = g.math("where", is_best, g.constant(place), found)
    starts = plane.size * np.arange(batch * channels).reshape(batch, *[1] * len(sides), channels)
    return g.math("add", g.cast(found, "int64"), g.constant(starts, "int64"))


def _reached(slide: WindowAxis, tap: int, count: int) -> range:
    """The coordinates in the padded image that one tap of each window has."""
    return range(tap * slide.dilation, tap * slide.dilation + count * slide.stride, slide.stride)


def max_unpool(
    g: Scope,
    x: Node,
    positions: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: Shape,
    pads: Shape = (),
    strides: Shape = (),
) -> Node:
    count = len(kernel_shape)
    strides, pads = strides or (1,) * count, pads or (0,) * 2 * count
    fits = x.rank - 2 == count == len(strides) == len(pads) / 2 and positions.shape == x.shape
    require(fits, f"its indices, kernel, strides or pads do not fit {list(x.shape)}")
    window = map(WindowAxis, kernel_shape, strides, (1,) * count, pads[:count], pads[count:])
    shape = (*x.shape[:2], *map(WindowAxis.spread, window, x.shape[2:]))
    shape = g.integers(output_shape, "output shape") if output_shape else shape
    require(len(shape) == x.rank and min(shape) > 0, f"its result would be {list(shape)}")
    size = math.prod(shape)
    listed = g.invalid_if_negative(g.reshape(positions, (x.size, 1)), size)
    zeros = g.expand(g.constant(0, x.dtype), (size,))
    return g.reshape(g.apply(Scatter((0,)), zeros, listed, g.reshape(x, (x.size,))), shape)


CONVERTERS = {"MaxUnpool": Converter(max_unpool, limits="Not on a GPU")}
