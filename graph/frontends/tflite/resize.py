"""TFLite's two ways to resize an image."""

import itertools

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.operator import Operator, copied
from tilewright.graph.frontends.tflite.quantisation import Quantisation, QuantisedTensor
from tilewright.graph.integer_layers import SIGN
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, replaced, require

ONE = 1 << 10  # in the fixed-point coordinates of the signed kernel


def _size(g: OnnxOpBuilder, x: Node, size: Node) -> Shape:
    wanted = g.integers(size, "size")
    fits = x.rank == 4 and len(wanted) == 2 and min(wanted) > 0
    require(fits, f"it cannot resize {list(x.shape)} to {list(wanted)}")
    g.check_size((x.shape[0], *wanted, x.shape[3]))
    return wanted


def nearest(
    g: OnnxOpBuilder, x: Node, size: Node, *, align_corners: bool, half_pixel_centers: bool
) -> Node:
    for axis, new in enumerate(_size(g, x, size), start=1):
        old, ends = x.shape[axis], int(align_corners and new > 1)
        centres = np.arange(new, dtype=np.float32) + half_pixel_centers / 2
        origins = centres * (np.float32(old - ends) / (new - ends))
        places = np.floor(origins.astype(np.float64) + align_corners / 2)
        x = g.picked(x, axis, places.clip(0, old - 1).astype(int).tolist())
    return x


def _check_alignment(align_corners: bool, half_pixel_centers: bool) -> None:
    require(not (align_corners and half_pixel_centers), "it aligns both corners and centres")


def bilinear(
    g: OnnxOpBuilder, x: Node, size: Node, *, align_corners: bool, half_pixel_centers: bool
) -> Node:
    _check_alignment(align_corners, half_pixel_centers)
    origins = "half_pixel" if half_pixel_centers else "asymmetric"
    return g.bilinear(x, _size(g, x, size), "align_corners" if align_corners else origins)


def _unsigned_bilinear(
    g: OnnxOpBuilder, codes: Node, size: Node, *, align_corners: bool, half_pixel_centers: bool
) -> Node:
    """RESIZE_BILINEAR on uint8. Returns the quantised result as int32.

    Many results are close to a tie, so each float operation here is LiteRT's, in its order.
    """
    neighbours = []  # for each axis: the places and the weights of the low one and the high one
    for axis, new in enumerate(_size(g, codes, size), start=1):
        old, ends, half = codes.shape[axis], int(align_corners and new > 1), half_pixel_centers / 2
        step = np.float32(old - ends) / (new - ends)
        origins = (np.arange(new, dtype=np.float32) + half) * step - half
        low, high = (at.clip(0, old - 1) for at in (np.floor(origins), np.ceil(origins)))
        share = (origins - low).reshape(replaced((1,) * 4, axis, new))
        neighbours.append([(low.astype(int), 1 - share), (high.astype(int), share)])
    terms = []
    for (columns, across), (rows, down) in itertools.product(*reversed(neighbours)):
        corner = g.picked(g.picked(codes, 1, rows.tolist()), 2, columns.tolist())
        weighted = g.math("mul", g.cast(corner, "float32"), g.constant(down))
        terms.append(g.math("mul", weighted, g.constant(across)))
    return g.cast(g.math("add", g.onnx("Sum", *terms), 0.5), "int32")


def _integer_bilinear(
    g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor, size: Node, **options: bool
) -> Node:
    """Quantised RESIZE_BILINEAR, which ignores the scales."""
    _check_alignment(**options)
    if not x.grid.signed:
        return g.math("sub", _unsigned_bilinear(g, x.codes, size, **options), grid.zero)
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
    "RESIZE_NEAREST_NEIGHBOR": Operator(nearest, moves=copied),
}
