"""ONNX's Resize and Upsample: along one axis after another, a weighted sum of a few gathers."""

import functools
import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from tilewright.graph.builder import axes_of
from tilewright.graph.frontends.onnx.axis_resize import CROP, HALF, ORIGINS, ROUNDINGS, AxisResize
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.model import Node
from tilewright.graph.tensor import Array, Shape, Unsupported, replaced, require


@dataclass(frozen=True)
class Filter:
    """A linear or cubic interpolation filter."""

    cubic: float | None  # its coefficient; None is linear
    antialias: bool
    exclude_outside: bool

    def reach(self, stretch: AxisResize) -> int:
        """How many old pixels on each side go into a new one."""
        return math.ceil((1 if self.cubic is None else 2) / self._narrowing(stretch))

    def _narrowing(self, stretch: AxisResize) -> float:
        return min(float(stretch.scale), 1) if self.antialias else 1

    def taps(self, stretch: AxisResize, origins: Array) -> tuple[Array, Array]:
        """The indices and the weights, as [tap, new pixel]."""
        reach, narrowing = self.reach(stretch), self._narrowing(stretch)
        if stretch.is_cropped:  # what lies outside is replaced afterwards
            origins = origins.clip(0, stretch.before - 1)
        indices = np.floor(origins).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._weights(np.abs(indices - origins) * narrowing)
        if self.exclude_outside:
            weights *= (indices >= 0) & (indices < stretch.before)
        used = weights.any(axis=1)
        return indices[used].clip(0, stretch.before - 1), weights[used] / weights.sum(axis=0)

    def _weights(self, d: Array) -> Array:
        if (a := self.cubic) is None:
            return np.asarray(np.maximum(1 - d, 0))
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _blended(g: Scope, x: Node, axis: int, indices: Array, weights: Array) -> Node:
    only_floats(x)
    shape = replaced((1,) * x.rank, axis, -1)
    terms = [
        g.math("mul", g.gather(x, g.constant(at), axis), g.constant(w.reshape(shape), x.dtype))
        for at, w in zip(indices, weights, strict=True)
    ]
    return functools.reduce(functools.partial(g.math, "add"), terms)


def _by_scales(sizes: Shape, scales: Array) -> list[AxisResize]:
    require(scales.shape == (len(sizes),), f"its scales do not fit {len(sizes)} axes")
    require(bool(np.all((scales > 0) & (scales < 2**31))), "one of its scales is out of range")
    pairs = zip(sizes, scales.astype(np.float32), strict=True)
    return [AxisResize(size, int(scale * size), scale) for size, scale in pairs]


def _by_sizes(sizes: Shape, wanted: Shape, policy: str) -> list[AxisResize]:
    require(len(wanted) == len(sizes), f"its sizes do not fit {len(sizes)} axes")
    ratios = list(map(Fraction, wanted, sizes))
    scales = [np.float32(new) / size for new, size in zip(wanted, sizes, strict=True)]
    if policy == "stretch":
        return list(map(AxisResize, sizes, wanted, scales, ratios))
    choose = min if policy == "not_larger" else max
    scale, ratio = choose(scales), choose(ratios)
    return [AxisResize(size, int(scale * size + HALF), scale, ratio) for size in sizes]


def _cropping(g: Scope, stretches: list[AxisResize], roi: Node | None) -> list[AxisResize]:
    if not (roi and roi.size):
        return stretches
    bounds = g.known(roi, "roi")
    require(bounds.shape == (2 * len(stretches),), f"its roi does not fit {len(stretches)} axes")
    require(bool(np.all(np.abs(bounds) < 2**24)), "its roi is out of range")
    regions = map(tuple, bounds.reshape(2, -1).T.tolist())
    cropped = [replace(x, region=region) for x, region in zip(stretches, regions, strict=True)]
    if any(x.is_cropped and x.ratio is None for x in cropped):
        # The specification multiplies the size by the region's, and ONNX Runtime does not.
        raise Unsupported("a roi and scales (give sizes)")
    return cropped


def _extrapolated(g: Scope, y: Node, axis: int, stretch: AxisResize, value: float) -> Node:
    """Puts a value where a crop reaches beyond the old pixels."""
    origins = stretch.origins(CROP).reshape(replaced((1,) * y.rank, axis, -1))
    inside = (origins >= 0) & (origins <= stretch.before - 1)
    return y if inside.all() else g.math("where", g.constant(inside), y, value)


def resize(
    g: Scope,
    x: Node,
    roi: Node | None = None,
    factors: Node | None = None,
    wanted: Node | None = None,
    *,
    antialias: int = 0,
    axes: Shape = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,  # like the input `roi`, only for tf_crop_and_resize
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    scales: tuple[float, ...] = (),  # of the first Upsample
) -> Node:
    if old := g.opset < 11:
        factors = roi  # the scales were the second input then
    axes = axes_of(x, axes or range(x.rank))
    sizes = tuple(x.shape[axis] for axis in axes)
    if wanted and wanted.size:
        require(not factors or not factors.size, "it has both scales and sizes")
        stretches = _by_sizes(sizes, g.integers(wanted, "sizes"), keep_aspect_ratio_policy)
    else:
        stretches = _by_scales(sizes, g.known(factors, "scales") if factors else np.array(scales))
    if coordinate_transformation_mode == CROP:
        stretches = _cropping(g, stretches, roi)
    # As in PyTorch and ONNX Runtime, a scale that changes no size has no effect. With antialias,
    # that holds for each axis.
    if all(stretch.after == stretch.before and not stretch.is_cropped for stretch in stretches):
        return x
    # The last axis is the slowest to gather along, so it goes while there is least of the others.
    for axis, stretch in sorted(zip(axes, stretches, strict=True), key=lambda pair: -pair[0]):
        require(stretch.after > 0 or not stretch.before, f"it leaves nothing of {list(x.shape)}")
        g.check_size(replaced(x.shape, axis, stretch.after))
        keeps_size = stretch.scale == 1 or (antialias and stretch.after == stretch.before)
        if keeps_size and not stretch.is_cropped:
            continue
        origin = "asymmetric" if old else coordinate_transformation_mode
        if mode == "nearest":
            g.check_constant((stretch.after,), "int64")
            rounding = ("ceil" if stretch.scale < 1 else "floor") if old else nearest_mode
            x = g.gather(x, g.constant(stretch.nearest(origin, rounding), "int64"), axis)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            kernel = Filter(cubic, bool(antialias), bool(exclude_outside))
            taps = 2 * kernel.reach(stretch)
            g.expansion.check(more_operations=taps)
            g.check_constant((taps, stretch.after), "int64")
            x = _blended(g, x, axis, *kernel.taps(stretch, stretch.origins(origin)))
    for axis, stretch in zip(axes, stretches, strict=True):
        if stretch.is_cropped:
            x = _extrapolated(g, x, axis, stretch, extrapolation_value)
    return x


CONVERTERS = {
    "Resize": Converter(
        resize,
        {
            "mode": ("nearest", "linear", "cubic"),
            "coordinate_transformation_mode": ORIGINS,
            "nearest_mode": ROUNDINGS,
            "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
        },
        "Integers only with nearest. A `roi` needs `sizes`",
    ),
    "Upsample": Converter(resize, {"mode": ("nearest", "linear", "bilinear")}),
}
