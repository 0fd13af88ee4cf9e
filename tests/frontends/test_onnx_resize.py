"""Which pixel a nearest Resize takes, above all at ties."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnxruntime
import pytest

from support.nets import Net
from tilewright.graph.frontends.load import load_model
from tilewright.graph.frontends.onnx.axis_resize import CROP, ORIGINS, ROUNDINGS, AxisResize

HALF = Fraction(1, 2)
PAIRS = [(old, new) for old, new in itertools.product(range(1, 65), repeat=2) if old != new]
UNCROPPED = [mode for mode in ORIGINS if mode != CROP]
ROUND = {
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def exact_pixel(at, old, new, scale, mode, rounding):
    """By the formulas of ONNX's specification, in fractions."""
    if mode == "asymmetric":
        origin = at / scale
    elif mode == "align_corners":
        origin = Fraction(at * (old - 1), max(new - 1, 1))
    elif mode == "tf_half_pixel_for_nn":
        origin = (at + HALF) / scale
    elif mode == "pytorch_half_pixel" and new == 1:
        origin = 0
    else:
        origin = (at + HALF) / scale - HALF
    if mode == "half_pixel_symmetric":
        origin += old * HALF * (1 - new / (scale * old))
    return min(max(ROUND[rounding](origin), 0), old - 1)


def peer(mode, rounding, by_sizes):
    """A function that resizes 0, 1, 2, ... in ONNX Runtime, by a size or by a scale."""
    n, dtype = Net(opset=19), "int64" if by_sizes else "float32"
    operands = [n.input("old"), "", *[""] * by_sizes, n.input(1, dtype=dtype)]
    n.returning(n.Resize(*operands, coordinate_transformation_mode=mode, nearest_mode=rounding))
    session = onnxruntime.InferenceSession(n.proto().SerializeToString())
    return lambda old, amount: session.run(
        None, {"x0": np.arange(old, dtype=np.float32), "x1": np.array([amount], dtype)}
    )[0]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mode", UNCROPPED)
@pytest.mark.quick_sample(5)
def test_sizes_give_the_pixel_of_onnx_runtime_unless_that_is_not_the_exact_one(mode, rounding):
    resize = peer(mode, rounding, by_sizes=True)
    for old, new in PAIRS:
        ratio = Fraction(new, old)
        pixels = AxisResize(old, new, np.float32(new) / old, ratio).nearest(mode, rounding)
        for at in np.flatnonzero(pixels != resize(old, new)).tolist():
            assert pixels[at] == exact_pixel(at, old, new, ratio, mode, rounding), (old, new)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mode", UNCROPPED)
@pytest.mark.quick_sample(5)
def test_scales_give_the_pixel_of_onnx_runtime_unless_that_is_not_the_exact_one(mode, rounding):
    resize = peer(mode, rounding, by_sizes=False)
    for old, wanted in PAIRS[::3]:
        scale = np.float32(wanted / old)
        if (new := int(scale * old)) in (0, old):
            continue
        pixels = AxisResize(old, new, scale).nearest(mode, rounding)
        for at in np.flatnonzero(pixels != resize(old, scale)).tolist():
            for ratio in (Fraction(float(scale)), Fraction(wanted, old)):
                assert pixels[at] == exact_pixel(at, old, new, ratio, mode, rounding), (old, new)


def test_ties_with_the_default_attributes(tmp_path):
    n = Net()
    n.returning(n.Resize(n.input(1, 1, 14, 20), "", "", np.int64([1, 1, 19, 26]))).check(tmp_path)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_ties_where_the_aspect_ratio_is_kept(policy, tmp_path):
    n, old, wanted = Net(opset=19), (14, 20), (19, 26)
    x = n.input(*old)
    n.returning(n.Resize(x, "", "", np.int64(wanted), keep_aspect_ratio_policy=policy))
    (y,) = load_model(n.save(tmp_path / "net.onnx")).graph.evaluate(n.feeds).values()
    scale = (min if policy == "not_larger" else max)(map(Fraction, wanted, old))
    pixels = [
        [exact_pixel(at, a, b, scale, "half_pixel", "round_prefer_floor") for at in range(b)]
        for a, b in zip(old, n.expected()[0].shape, strict=True)
    ]
    np.testing.assert_array_equal(y, n.feeds[x][np.ix_(*pixels)])
