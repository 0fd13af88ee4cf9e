"""The functions that a GPU has no C library for, over all sizes of float32."""

import itertools

import numpy as np
import pytest

from support.emulated import TARGET, run
from support.spaces import generic_kernel
from tilewright.graph.ops.elementwise import FROM_LIBM, Elementwise
from tilewright.graph.task import Operand, Task

SPECIAL = [0, 1e-45, 1e-38, 0.5, 1, 2, 3, 63, 64, 65, 89.2, 2**24 + 2, 3e38, np.inf, np.nan]
SPECIAL += [np.pi / 4, np.pi / 2, np.pi, 7.729179e28]  # the last is all but a multiple of pi / 2


def computed(function, *arguments):
    arrays = [np.array(x, np.float32) for x in arguments]
    operand = Operand(arrays[0].shape, "float32")
    task = Task(Elementwise(function, "float32"), (operand,) * len(arrays), operand)
    return run(generic_kernel(task, TARGET), *arrays, np.zeros_like(arrays[0]))[-1]


@pytest.mark.parametrize("function", FROM_LIBM)
def test_it_matches_numpy_in_double_precision(function):
    rng, count = np.random.default_rng(0), FROM_LIBM[function].nin
    special = np.float32(list(itertools.product([*SPECIAL, *np.negative(SPECIAL)], repeat=count))).T
    any_bits = rng.integers(2**32, size=(count, 50_000), dtype=np.uint32).view(np.float32)
    usual = [rng.normal(0, spread, (count, 20_000)).astype(np.float32) for spread in (0.5, 4, 40)]
    arguments = np.hstack([special, any_bits, *usual, usual[1].round(), usual[2].round()])
    with np.errstate(all="ignore"):
        expected = FROM_LIBM[function](*arguments.astype(np.float64)).astype(np.float32)
    tolerance = {"fmod": 0, "pow": 3e-5}.get(function, 1e-6)
    floor = 0 if function == "fmod" else 1e-42
    np.testing.assert_allclose(computed(function, *arguments), expected, tolerance, floor)


def test_small_powers_of_integers_are_exact():
    assert computed("pow", [2, -3, 10, 2], [23, 5, 7, -3]).tolist() == [2**23, -243, 1e7, 0.125]
