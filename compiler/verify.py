"""Checks a finished library against the NumPy reference of the graph as it was imported."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.errors import InputError, TilewrightError
from tilewright.graph.builder import Builder, is_known
from tilewright.graph.compare import allowed_error, differs, first_of, largest
from tilewright.graph.elementwise import Elementwise
from tilewright.graph.layers import Tunable
from tilewright.graph.model import Graph, Node, in_order
from tilewright.graph.tensor import Array, ShapeError
from tilewright.runtime.model import Model
from tilewright.runtime.samples import Tensors, sample_inputs

FEWEST_RUNS = 2
ENOUGH = 0.99  # the share of finite values, in each layer and output, that ends the search
ROUNDING = 1e-5  # relative noise on the inputs, which stands in for rounding
SHAKES = 2
MARGIN = 2  # over what such noise does to a quantised output
CODES = ("int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class ReferenceRun:
    inputs: Tensors
    outputs: Tensors


def verify_library(library: Path, graph: Graph) -> None:
    references = reference_runs(graph)
    with Model(library) as model:
        results = [model.run(reference.inputs) for reference in references]
    if problem := first_problem(graph, references, results):
        raise TilewrightError(
            f"The library is wrong, so it was not written. {problem}. "
            "Try without the log or with a lower -O, and report this."
        )


def reference_runs(graph: Graph) -> list[ReferenceRun]:
    """Runs of the reference in which every output, and every layer, has finite values.

    NaN equals NaN however it came about, so it checks nothing. Layers count too, since a comparison
    or an ArgMax behind one turns its NaN into a plain answer.
    """
    outputs = {node: f"the output {name!r}" for name, node in graph.outputs.items()}
    layers = {n: f"the layer {n.name!r}" for n in graph.nodes if isinstance(n.op, Tunable)}
    finite = dict.fromkeys({**outputs, **layers}, 0.0)  # the largest share in any run so far
    runs: list[ReferenceRun] = []
    for feeds in sample_inputs({name: (x.shape, x.dtype) for name, x in graph.inputs.items()}):
        shares, values = {}, {}
        with suppress(ShapeError):  # an index is out of range
            for node, value in graph.trace(feeds):
                if node in finite:
                    shares[node] = float(np.isfinite(value).mean())
                if node in outputs:
                    values[node] = value
            if len(runs) < FEWEST_RUNS or any(shares[n] > best for n, best in finite.items()):
                runs.append(ReferenceRun(feeds, {k: values[n] for k, n in graph.outputs.items()}))
                finite = {node: max(best, shares[node]) for node, best in finite.items()}
        if len(runs) >= FEWEST_RUNS and min(finite.values()) >= ENOUGH:
            break
    if not runs:
        raise InputError(
            "Random inputs lead this model to an index out of range, so it cannot be verified. "
            "Compile it without --verify, and check it on real inputs."
        )
    for node, share in finite.items():
        if not share:
            raise _unverifiable(f"{(layers | outputs)[node]} is NaN or infinite")
    return runs


def first_problem(
    graph: Graph, references: Sequence[ReferenceRun], results: Sequence[Tensors]
) -> str | None:
    """How a library's results differ from the references, if they do by more than rounding."""
    rng = np.random.default_rng(1)
    unchecked = dict.fromkeys(graph.outputs)
    for reference, result in zip(references, results, strict=True):
        feeds = reference.inputs
        for name, expected in reference.outputs.items():
            wrong = differs(result[name], expected, allowed_error(expected))
            if wrong.any() and any(map(_rounds_to_codes, in_order([graph.outputs[name]]))):
                wrong &= differs(result[name], expected, _spread(graph, feeds, name, expected))
            judged = np.ones(expected.shape, bool)
            if wrong.any():
                judged = ~_unsteady(graph, feeds, name, expected, rng)
            if problem := first_of(wrong & judged, result[name], expected):
                return f"In the output {name!r}, {problem}"
            if (judged & np.isfinite(expected)).any():
                unchecked.pop(name, None)
    for name in unchecked:
        raise _unverifiable(f"rounding alone moves all of the output {name!r} too far")
    return None


def _unverifiable(cause: str) -> TilewrightError:
    return TilewrightError(
        f"The library cannot be verified: on every input that was tried, {cause}. "
        "Check the model, or compile it without --verify and check it on real inputs."
    )


def _rounds_to_codes(node: Node) -> bool:
    return node.op == Elementwise("quantise", node.dtype) and not is_known(node)


def _spread(graph: Graph, feeds: Mapping[str, Array], name: str, expected: Array) -> float:
    """A float that differs in its last bit can give the next code, and later layers spread that.

    How far is found by running the reference with every such float a little off.
    """
    if expected.dtype.kind != "f" and expected.dtype.name not in CODES:
        return 0
    moves = [largest(expected) / 128 if expected.dtype.kind == "f" else 1]  # a step
    for factor in (1 + ROUNDING, 1 - ROUNDING):

        def nudged(node: Node, _: object, factor: float = factor) -> Node:
            if not _rounds_to_codes(node):
                return node
            x, zero = node.inputs
            return node.reading((Builder(node.name).math("mul", x, factor), zero))

        moves.append(largest(graph.rewrite(nudged).evaluate(feeds)[name] - expected.astype(float)))
    return MARGIN * max(moves)


def _unsteady(
    graph: Graph, feeds: Mapping[str, Array], name: str, expected: Array, rng: np.random.Generator
) -> Array:
    """The outputs that rounding alone can move too far, as beside a pole or a threshold."""
    unsteady = np.zeros(expected.shape, bool)
    for _ in range(SHAKES):
        noise = {
            key: rng.normal(0, ROUNDING * np.sqrt(np.mean(np.square(x, dtype=float))), x.shape)
            for key, x in feeds.items()
            if x.dtype.kind == "f"
        }
        for sign in (1, -1):
            shaken = {
                key: np.asarray(feeds[key] + sign * n, np.float32) for key, n in noise.items()
            }
            result = graph.evaluate({**feeds, **shaken})[name]
            unsteady |= differs(result, expected, allowed_error(expected))
    return unsteady
