"""ONNX's AffineGrid, against ONNX Runtime."""

import numpy as np
import pytest

from support.cases.ranges import RangedCase, fitting, ints, true_outputs
from support.nets import Net, assert_same
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model, load_variants


@pytest.mark.parametrize("size", [(1, 3, 7, 6), (2, 3, 1, 6), (1, 1, 3, 1, 5), (3, 1, 2, 4, 5)])
def test_a_grid_may_have_a_batch_or_a_side_of_one(size, tmp_path):
    n, axes = Net(20), len(size) - 2
    theta = n.input(size[0], axes, axes + 1)
    n.returning(*(n.AffineGrid(theta, ints(*size), align_corners=corners) for corners in (0, 1)))
    assert_same(n.compiled(tmp_path), n.expected())


def test_a_grid_of_float64_has_its_precision(tmp_path):
    n = Net(20)
    theta = n.input(values=np.eye(2, 3)[None], dtype="float64")
    (grid,) = n.returning(n.AffineGrid(theta, ints(1, 1, 1, 3))).compiled(tmp_path)
    np.testing.assert_allclose(grid[0, 0], [[-2 / 3, 0], [0, 0], [2 / 3, 0]], rtol=1e-15)


def test_a_spatial_transformer_takes_a_range_of_batches(tmp_path):
    n = Net(20)
    x, theta = n.input("b", 2, 5, 4), n.input("b", 2, 3)
    moved = n.GridSample(x, n.AffineGrid(theta, n.Shape(x)))
    case = RangedCase(n.returning(moved), {"b": range(1, 21)})
    variants = load_variants(n.save(tmp_path / "net.onnx"), case.input_shapes)
    for n.feeds in case.all_inputs():
        for variant in fitting(variants, n.feeds):
            assert_same(true_outputs(variant, n.feeds), n.expected())


@pytest.mark.parametrize(
    ("size", "message"),
    [((2, 1, 4, 4), "does not fit"), ((1, 1, 4, 4, 4), "does not fit"), ((1, 1, -4, 4), "image")],
)
def test_a_size_that_does_not_fit_is_refused(size, message, tmp_path):
    n = Net(20)
    n.returning(n.AffineGrid(n.input(1, 2, 3), ints(*size)))
    with pytest.raises(InputError, match=message):
        load_model(n.save(tmp_path / "net.onnx"))
