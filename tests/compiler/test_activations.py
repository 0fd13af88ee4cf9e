"""The accuracy, the limits and the cost of the functions that activations are made of."""

import math
import re

import numpy as np
import pytest

from support import arm
from support.cases.instruction_sets import RUNNABLE
from support.nets import Net
from support.spaces import generic_kernel
from tilewright.codegen.llvm.emit import assembly
from tilewright.codegen.targets.target import make_target
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.task import Operand, Task

# Each function in float64, and the error that it may have in units of the last place.
FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 7),
    "Tanh": (np.tanh, 6),
    "Erf": (np.vectorize(math.erf), 7),
}
EDGES = [0, 1e-45, 1e-38, 86.2, 87, 88.72, 88.73, 103.9, 104, 1e19, 1e20, 3e38, np.inf, np.nan]


def all_functions(count):
    """A net that applies each function to the edges and to random numbers, and its input."""
    n = Net()
    sizes = [
        EDGES,
        np.geomspace(1e-37, 1, count),
        *(n.rng.uniform(0, end, count) for end in (2, 10, 110)),
    ]
    x = np.float32([1, -1])[:, None] * np.concatenate(sizes).astype("float32")
    given = n.input(values=x)
    return n.returning(*(getattr(n, name)(given) for name in FUNCTIONS)), x


@pytest.mark.parametrize("target", RUNNABLE)
def test_functions_are_right_to_a_few_last_places_and_keep_their_limits(target, tmp_path):
    net, x = all_functions(6000)
    check_results(x, net.compiled(tmp_path, target=target))


@pytest.mark.usefixtures("arm_linux")
def test_they_are_so_on_arm(tmp_path):
    net, x = all_functions(1000)
    model, likes = net.save(tmp_path / "net.onnx"), [x] * len(FUNCTIONS)
    check_results(x, arm.outputs(model, tmp_path, "cortex-a72", net.feeds, likes))


def check_results(x, results):
    for name, got in zip(FUNCTIONS, results, strict=True):
        function, places = FUNCTIONS[name]
        with np.errstate(all="ignore"):
            exact = function(x.astype(float))
            rounded = exact.astype("float32")
        finite, signed = np.isfinite(rounded), ~np.isnan(x)
        allowed = places * np.spacing(abs(rounded[finite])) + 4e-38 * (name == "Sigmoid")
        assert (abs(got[finite] - exact[finite]) <= allowed).all(), name
        limits = ~finite | (abs(x) > 1e18) | (x == 0)
        np.testing.assert_array_equal(got[limits], rounded[limits], name)
        np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(rounded[signed]), name)
        assert np.nanmin(rounded) <= np.nanmin(got) <= np.nanmax(got) <= np.nanmax(rounded)


def arithmetic(function):
    """The vector instructions of a function on AVX-512, other than moves."""
    operand, target = Operand((16,), "float32"), make_target("x86-64-v4", 1)
    task = Task(Elementwise(function, "float32"), (operand,), operand)
    text = assembly(generic_kernel(task, target), target.isa)
    return re.findall(r"^\t(v(?!mov|broadcast|pbroadcast)\w+)\t.*zmm", text, re.MULTILINE)


@pytest.mark.parametrize(("function", "most"), [("sigmoid", 12), ("tanh", 14), ("erf", 16)])
def test_a_function_has_few_instructions_and_no_comparison(function, most):
    exact = arithmetic(function)
    assert len(arithmetic(f"fast_{function}")) < len(exact) <= most
    assert not any("cmp" in name for name in exact)


@pytest.mark.parametrize("function", ["sigmoid", "tanh", "erf"])
def test_neon_limits_a_range_without_blending(function):
    operand, target = Operand((4,), "float32"), make_target("neoverse-n1", 1)
    task = Task(Elementwise(function, "float32"), (operand,), operand)
    text = assembly(generic_kernel(task, target), target.isa)
    assert set(re.findall(r"\t(fmin\w*|fmax\w*|fcm\w+)\t", text)) == {"fmin", "fmax"}


def test_the_fast_exponential_has_fewer_instructions():
    assert len(arithmetic("fast_exp")) < len(arithmetic("exp"))
