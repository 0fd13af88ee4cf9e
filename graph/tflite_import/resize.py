"""TFLite's two ways to resize an image."""

import numpy as np

from tilewright.graph.integer_layers import SIGN
from tilewright.graph.model import Node
from tilewright.graph.spelling import Speller
from tilewright.graph.tensor import Shape, replaced, require
from tilewright.graph.tflite_import.codes import Coded, Grid, rounded
from tilewright.graph.tflite_import.operator import Operator

ONE = 1 << 10  # in the fixed-point coordinates of the signed kernel


def _size(g: Speller, x: Node, size: Node) -> Shape:
    wanted = g.integers(size, "size")
    fits = x.rank == 4 and len(wanted) == 2 and min(wanted) > 0
    require(fits, f"it cannot resize {list(x.shape)} to {list(wanted)}")
    g.check_size((x.shape[0], *wanted, x.shape[3]))
    return wanted


def nearest(
    g: Speller, x: Node, size: Node, *, align_corners: bool, half_pixel_centers: bool
) -> Node:
    for axis, new in enumerate(_size(g, x, size), start=1):
        old, ends = x.shape[axis], int(align_corners and new > 1)
        centres = np.arange(new, dtype=np.float32) + half_pixel_centers / 2
        origins = centres * (np.float32(old - ends) / (new - ends))
        places = np.floor(origins.astype(np.float64) + align_corners / 2)
        x = g.picked(x, axis, places.clip(0, old - 1).astype(int).tolist())
    return x


def bilinear(
    g: Speller, x: Node, size: Node, *, align_corners: bool, half_pixel_centers: bool
) -> Node:
    require(not (align_corners and half_pixel_centers), "it aligns both corners and centres")
    origins = "half_pixel" if half_pixel_centers else "asymmetric"
    return g.bilinear(x, _size(g, x, size), "align_corners" if align_corners else origins)


def _integer_bilinear(g: Speller, grid: Grid, x: Coded, size: Node, **options: bool) -> Node:
    """It takes no notice of scales."""
    if not x.grid.signed:
        y = rounded(g, bilinear(g, g.cast(x.codes, "float32"), size, **options))
        return g.math("sub", g.cast(y, "int32"), grid.zero)
    y = g.math("sub", g.cast(x.codes, "int32"), SIGN)
    for axis, new in enumerate(_size(g, y, size), start=1):
        old, ends = y.shape[axis], int(options["align_corners"] and new > 1)
        step = (ONE * (old - ends) + (new - ends) // 2) // (new - ends)
        origins = np.arange(new) * step + (step // 2 - ONE // 2) * options["half_pixel_centers"]
        low, high = (at.clip(0, old - 1) for at in (origins // ONE, -(-origins // ONE)))
        share = (origins - ONE * low).reshape(replaced((1,) * 4, axis, new))
        terms = [
            g.math("mul", g.picked(y, axis, at.tolist()), g.constant(weight, "int32"))
            for at, weight in ((low, ONE - share), (high, share))
        ]
        y = g.math("add", *terms)
    half = g.math("where", g.math("less", y, 0), ONE**2 // 2 - 1, g.number(ONE**2 // 2, "int32"))
    return g.math("add", g.math("shift_right", g.math("add", y, half), 20), SIGN - grid.zero)


OPERATORS = {
    "RESIZE_BILINEAR": Operator(bilinear, _integer_bilinear),
    "RESIZE_NEAREST_NEIGHBOR": Operator(nearest, moves=True),
}
