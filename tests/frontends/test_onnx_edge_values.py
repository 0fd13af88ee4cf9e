"""Infinities, signed zeros and lengths out of range, as ONNX Runtime treats them."""

import numpy as np
import pytest

from support.lite import Lite
from support.nets import Net
from tilewright.errors import InputError

EDGES = [-np.inf, -2, -0.0, 0, 4, np.inf, np.nan]


def assert_identical(n, folder):
    expected = n.expected()
    for level in (0, 3):
        for got, want in zip(n.compiled(folder, opt_level=level), expected, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_power_of_one_half_is_no_square_root_at_minus_infinity_and_minus_zero(tmp_path):
    n = Net()
    root = n.Pow(n.input(values=EDGES), 0.5)
    assert_identical(n.returning(root, n.Reciprocal(root)), tmp_path)


@pytest.mark.parametrize(("opset", "dtype"), [(9, "float32"), (11, "float32"), (13, "float16")])
def test_a_bound_that_clip_leaves_out_is_the_largest_finite_number(opset, dtype, tmp_path):
    n = Net(opset)
    x, one = n.input(values=EDGES, dtype=dtype), np.ones((), dtype)
    if opset < 11:
        n.returning(n.Clip(x), n.Clip(x, min=1.0), n.Clip(x, max=1.0))
    else:
        n.returning(n.Clip(x), n.Clip(x, one), n.Clip(x, "", one))
    assert_identical(n, tmp_path)


def test_a_relu_of_another_format_keeps_infinity(tmp_path):
    m = Lite()
    m.returning(m.RELU(m.input(values=np.float32([-np.inf, np.inf]))))
    assert m.compiled(tmp_path)[0].tolist() == [0, np.inf]


@pytest.mark.parametrize("length", [-1, 3])
def test_a_sequence_length_out_of_range_makes_the_run_fail(length, tmp_path):
    n = Net()
    x, lengths = n.input(2, 1, 4), n.input(values=[length], dtype="int32")
    n.returning(n.RNN(x, n.weights(1, 3, 4), n.weights(1, 3, 3), "", lengths, hidden_size=3))
    with pytest.raises(InputError, match="lies outside"):
        n.compiled(tmp_path)
