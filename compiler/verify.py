"""Checks a finished library against the NumPy reference of the graph as it was imported."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.graph.builder import is_known
from tilewright.graph.compare import allowed_error, differs, first_of, largest
from tilewright.graph.elementwise import Elementwise
from tilewright.graph.model import Graph, Node, in_order
from tilewright.graph.tensor import Array
from tilewright.runtime.model import Model
from tilewright.runtime.samples import run_on_samples

ROUNDING = 1e-5  # noise on the inputs that stands in for it
SHAKES = 2
STEPS, CODES = 2, ("int8", "uint8", "int16", "uint16")


def verify_library(library: Path, graph: Graph) -> None:
    rng = np.random.default_rng(0)
    with Model(library) as model:
        for _ in range(2):
            feeds, results = run_on_samples(model, rng)
            for name, expected in graph.evaluate(feeds).items():
                allowed = max(allowed_error(expected), _steps(graph.outputs[name], expected))
                wrong = differs(results[name], expected, allowed)
                if wrong.any():
                    wrong &= ~_unsteady(graph, feeds, name, expected, rng)
                if problem := first_of(wrong, results[name], expected):
                    raise TilewrightError(
                        f"The library is wrong, so it was not written. In the output {name!r}, "
                        f"{problem}. Try without the log or with a lower -O, and report this."
                    )


def _steps(output: Node, expected: Array) -> float:
    """Where floats are quantised, one that differs in its last bit can give the next code."""
    if all(is_known(x) for x in in_order([output]) if x.op == Elementwise("quantise", x.dtype)):
        return 0
    if expected.dtype.kind == "f":
        return STEPS / 128 * largest(expected)
    return STEPS if expected.dtype.name in CODES else 0


def _unsteady(
    graph: Graph, feeds: Mapping[str, Array], name: str, expected: Array, rng: np.random.Generator
) -> Array:
    """The outputs that rounding alone can move too far, as beside a pole or a threshold."""
    unsteady = np.zeros(expected.shape, bool)
    for _ in range(SHAKES):
        noise = {
            key: rng.normal(0, ROUNDING, x.shape) for key, x in feeds.items() if x.dtype.kind == "f"
        }
        for sign in (1, -1):
            shaken = {
                key: np.asarray(feeds[key] + sign * n, np.float32) for key, n in noise.items()
            }
            result = graph.evaluate({**feeds, **shaken})[name]
            unsteady |= differs(result, expected, allowed_error(expected))
    return unsteady
