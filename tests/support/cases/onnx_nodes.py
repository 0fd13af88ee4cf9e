"""The node tests that ship with the onnx package."""

import functools
import warnings

import numpy as np
from onnx.backend.test.loader import load_node_model_tests

from support.backend import TilewrightBackend, as_array
from support.paths import FIXTURES
from tilewright.errors import InputError
from tilewright.graph.compare import as_computed, is_float
from tilewright.graph.frontends.onnx.random import CONVERTERS as RANDOM

PASSING = FIXTURES / "snapshot/onnx-node-tests.txt"
# The error allowed besides a test's own, as a share of the largest value. The expected values of 16
# bits were rounded after each operation, and ours once, so they get two steps.
SHARES = {"float64": 1e-14, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def outcome(case, **flags):
    for inputs, expected in case.data_sets:
        try:
            results = TilewrightBackend.run_model(case.model, inputs, **flags)
        except InputError as error:
            return "refused", str(error)
        for got, want in zip(results, map(as_array, expected), strict=True):
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return "wrong", f"{got.dtype}{got.shape} in place of {want.dtype}{want.shape}"
            if any(node.op_type in RANDOM for node in case.model.graph.node):
                return "drawn", "it expects one generator's numbers, so only the types are checked"
            if not is_float(want):
                right = np.array_equal(got, want)
            else:
                share = SHARES.get(want.dtype.name, 0)
                got, want = as_computed(got), as_computed(want)
                floor = share * float(np.abs(want[np.isfinite(want)]).max(initial=0))
                right = np.allclose(got, want, case.rtol, max(case.atol, floor), equal_nan=True)
            if not right:
                return "wrong", f"{got.ravel()[:8]} in place of {want.ravel()[:8]}"
    return "passed", ""


@functools.cache
def node_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return load_node_model_tests()


def passing_names():
    return set(PASSING.read_text().split())


if __name__ == "__main__":
    names = sorted(case.name for case in node_cases() if outcome(case)[0] == "passed")
    PASSING.write_text("".join(f"{name}\n" for name in names))
