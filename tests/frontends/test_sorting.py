"""TopK and sorting, against ONNX Runtime and against the operator's own reference."""

import numpy as np
import pytest

import tilewright
from support import arm, in_process
from support.nets import Net, onnxruntime_outputs

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45]


def ints(*values):
    return np.array(values, np.int64)


def with_ties(rng, shape, dtype):
    """Values that repeat, among them the ends of the type's range."""
    size = int(np.prod(shape))
    if dtype.startswith("float"):
        pool = [*rng.normal(size=size // 3 + 1), *SPECIAL]
        return rng.choice(np.array(pool, dtype), shape)
    limits = np.iinfo(dtype)
    pool = rng.integers(limits.min, limits.max, size // 3 + 2, dtype, endpoint=True)
    pool[:2] = limits.min, limits.max
    return rng.choice(pool, shape)


def assert_identical(results, expected):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("shape", "axis", "k", "dtype"),
    [
        ((5000,), 0, 300, "float32"),
        ((3, 333), 1, 333, "float32"),
        ((70, 3, 2), 0, 5, "float32"),
        ((2, 500), -1, 41, "int64"),
        ((300, 8), 1, 2, "int32"),
        ((1, 1), 1, 1, "float32"),
        ((2, 100, 3), 1, 39, "int32"),
        ((1, 700), 1, 40, "float16"),
    ],
)
@pytest.mark.quick_sample(4)
def test_top_k_has_the_order_of_onnx_runtime(shape, axis, k, dtype, tmp_path):
    n = Net()
    values = with_ties(n.rng, shape, dtype)
    x = n.input(values=np.nan_to_num(values) if dtype == "float16" else values, dtype=dtype)
    for largest in (0, 1):
        n.returning(*n.TopK(x, ints(k), axis=axis, largest=largest, count=2))
    path = n.save(tmp_path / "net.onnx")
    assert_identical(in_process.outputs(path, n.feeds), n.expected())


@pytest.mark.parametrize("dtype", ["uint64", "int8", "uint32", "uint8", "int16"])
@pytest.mark.quick_sample(1)
def test_top_k_of_other_integers(dtype, tmp_path):
    n = Net()
    values = with_ties(n.rng, (400,), dtype)
    n.returning(n.TopK(n.input(values=values, dtype=dtype), ints(60), count=2)[1])
    expected = sorted(range(400), key=lambda at: -int(values[at]))[:60]
    assert in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds)[0].tolist() == expected


@pytest.mark.parametrize("k", [3, 50])
def test_top_k_of_rows_that_are_sorted_or_all_alike(k, tmp_path):
    n, rising = Net(), np.arange(900)
    x = n.input(values=[rising, -rising, 0 * rising, 0 * rising + 2**31 - 1], dtype="int32")
    n.returning(*n.TopK(x, ints(k), count=2)).check(tmp_path, levels=(3,))


def rows_of_each_kind():
    n = Net()
    for shape, axis, k, dtype in [((2, 1100), 1, 45, "float32"), ((37, 3), 0, 37, "int64")]:
        x = n.input(values=with_ties(n.rng, shape, dtype), dtype=dtype)
        n.returning(*n.TopK(x, ints(k), axis=axis, largest=axis, count=2))
    return n


def test_top_k_on_an_emulated_gpu(tmp_path):
    n = rows_of_each_kind()
    assert_identical(n.compiled(tmp_path, target="cuda-emulated"), n.expected())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-a53"])
def test_top_k_on_arm(target, tmp_path, arm_board, arm_linux):
    arm.check(rows_of_each_kind(), tmp_path, target)


def test_k_and_the_length_may_arrive_at_run_time(tmp_path):
    n = Net()
    x, k = n.input("b", "t", name="x"), n.input(1, name="k", dtype="int64")
    n.returning(*n.TopK(x, k, count=2), *n.TopK(x, n.Shape(x, start=1), largest=0, count=2))
    path, ranges = n.save(tmp_path / "net.onnx"), "x:[2..3,9..200]"
    library = tilewright.compile(path, tmp_path / "net.so", input_shapes=ranges).library
    with tilewright.load(library) as model:
        for shape, k in [((3, 200), 200), ((2, 170), 41), ((2, 33), 1), ((3, 9), 0)]:
            feeds = {"x": with_ties(n.rng, shape, "float32"), "k": ints(k)}
            assert_identical(model.run(feeds).values(), onnxruntime_outputs(str(path), feeds))
        for k in (-1, 10):
            with pytest.raises(tilewright.TilewrightError, match="fit"):
                model.run(feeds | {"k": ints(k)})
