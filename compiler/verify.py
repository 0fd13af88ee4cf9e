"""Checks a finished library against the NumPy reference of the graph as it was imported."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.errors import InputError, TilewrightError
from tilewright.graph.builder import Builder, is_known
from tilewright.graph.compare import (
    TOLERANCE,
    allowed_error,
    differs,
    first_of,
    largest,
    relative_error,
)
from tilewright.graph.integer_layers import QUANTISED_TYPES
from tilewright.graph.model import Graph, Node, in_order
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import APPROXIMATED, Elementwise
from tilewright.graph.ops.layers import Layer, Pool
from tilewright.graph.rewrites.compression import keep_compressed, may_round_data
from tilewright.graph.tensor import Array, ShapeError
from tilewright.runtime.model import Model
from tilewright.runtime.random_inputs import Tensors, other_inputs, usual_inputs
from tilewright.runtime.samples import Sample

FEWEST_RUNS = 2
FINITE_SHARE = 0.99  # of each layer's and each output's values, which ends the search for inputs
ROUNDING = 1e-5  # relative noise that stands in for rounding
NOISY_RUNS = 12  # of the reference, at most, to explain a difference
MARGIN = 2  # over what such noise does to a quantised output


@dataclass(frozen=True)
class ReferenceRun:
    """One set of inputs, with the outputs that the NumPy reference gives for it."""

    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Verification:
    """What a library is checked against: a graph's reference, on the user's samples if any."""

    graph: Graph
    samples: Sequence[Sample] = ()
    max_error: float | None = None  # if the library may round more than float32 does

    def references(self) -> list[ReferenceRun]:
        if not self.samples:
            return reference_runs(self.graph)
        return list(map(self._reference, self.samples))

    def problem(self, references: Sequence[ReferenceRun], results: Sequence[Tensors]) -> str | None:
        """How a library's results differ from the references, if they do by too much."""
        if self.max_error is None:
            return first_problem(self.graph, references, results)
        for sample, reference, result in zip(self.samples, references, results, strict=True):
            # The budget is on top of what float32 rounding does, which the usual check allows.
            error = relative_error(result, reference.outputs)
            if error > self.max_error + TOLERANCE and first_problem(
                self.graph, [reference], [result]
            ):
                return f"On {sample.path} its error is {error:.2g}, which is over the budget"
        return None

    def _reference(self, sample: Sample) -> ReferenceRun:
        try:
            return ReferenceRun(sample.inputs, self.graph.evaluate(sample.inputs))
        except ShapeError:
            raise InputError(
                f"The sample {sample.path} leads the model to an index out of range. "
                "Mend it or remove it."
            ) from None


def verify_library(library: Path, verification: Verification) -> None:
    references = verification.references()
    with Model(library) as model:
        results = [model.run(reference.inputs) for reference in references]
    if problem := verification.problem(references, results):
        raise TilewrightError(
            f"The library is wrong, so it was not written. {problem}. "
            "Try without the log or with a lower -O, and report this."
        )


def reference_runs(graph: Graph) -> list[ReferenceRun]:
    """Runs of the reference in which every output and every layer has finite values.

    NaN equals NaN however it came about, so it checks nothing. Inner values count too, since a
    comparison or an ArgMax turns their NaN into a plain answer.
    """
    names = {node: f"the layer {node.name!r}" for node in graph.nodes if node.inputs}
    names |= {node: f"the output {name!r}" for name, node in graph.outputs.items()}
    outputs, types = (
        set(graph.outputs.values()),
        {k: (x.shape, x.dtype) for k, x in graph.inputs.items()},
    )
    best = dict.fromkeys(names, 0.0)  # how well any run so far checks each node
    runs: list[ReferenceRun] = []

    def try_out(feeds: Tensors, always_keep: bool) -> None:
        scores, values = {}, {}
        with suppress(ShapeError):  # an index is out of range
            for node, value in graph.trace(feeds):
                if node in best:
                    scores[node] = _coverage(value, node in outputs or isinstance(node.op, Layer))
                if node in outputs:
                    values[node] = value
            if always_keep or any(scores[node] > best[node] for node in best):
                runs.append(ReferenceRun(feeds, {k: values[n] for k, n in graph.outputs.items()}))
                best.update({node: max(best[node], scores[node]) for node in best})

    for feeds in usual_inputs(types):
        try_out(feeds, always_keep=True)
    for feeds in other_inputs(types):
        if len(runs) >= FEWEST_RUNS and min(best.values()) == 1:
            break
        try_out(feeds, always_keep=len(runs) < FEWEST_RUNS)
    if not runs:
        raise InputError(
            "Random inputs lead this model to an index out of range, so it cannot be verified. "
            "Give real ones with --samples."
        )
    if never := [node for node, score in best.items() if not score]:
        raise _unverifiable(f"{names[never[0]]} is NaN or infinite")
    return runs


def _coverage(value: Array, must_be_finite: bool) -> float:
    """How well a run checks a value, from 0 to 1.

    Unless it `must_be_finite`, a value need only not be NaN throughout.
    """
    if must_be_finite:
        return min(1, float(np.isfinite(value).mean()) / FINITE_SHARE)
    return float(not np.isnan(value).all())


def first_problem(
    graph: Graph, references: Sequence[ReferenceRun], results: Sequence[Tensors]
) -> str | None:
    """How a library's results differ from the references, if they do by more than rounding."""
    rng = np.random.default_rng(1)
    unchecked = set(graph.outputs)
    for reference, result in zip(references, results, strict=True):
        feeds = reference.inputs
        for name, expected in reference.outputs.items():
            wrong = differs(result[name], expected, allowed_error(expected))
            if wrong.any() and any(map(_quantises_at_run_time, in_order([graph.outputs[name]]))):
                wrong &= differs(
                    result[name], expected, _quantised_tolerance(graph, feeds, name, expected)
                )
            if wrong.any() and may_round_data(graph):
                rounded = keep_compressed(graph).evaluate(feeds)[name]
                wrong &= differs(result[name], rounded, _rounded_tolerance(rounded, expected))
            judged = np.ones(expected.shape, bool)
            if wrong.any():
                judged = ~_moved_by_rounding(graph, reference, name, wrong, rng)
            if problem := first_of(wrong & judged, result[name], expected):
                return f"In the output {name!r}, {problem}"
            if (judged & np.isfinite(expected)).any():
                unchecked.discard(name)
    if unchecked:
        raise _unverifiable(f"rounding alone moves all of the output {min(unchecked)!r} too far")
    return None


def _unverifiable(cause: str) -> TilewrightError:
    return TilewrightError(
        f"The library cannot be verified: on every input that was tried, {cause}. "
        "Check the model, or give it real inputs with --samples."
    )


def _quantises_at_run_time(node: Node) -> bool:
    return node.op == Elementwise("quantise", node.dtype) and not is_known(node)


def _quantised_tolerance(
    graph: Graph, feeds: Mapping[str, Array], name: str, expected: Array
) -> float:
    """The tolerance for an output that depends on floats which are quantised at run time.

    A float that differs in its last bit can round the other way, and later layers spread that. How
    far is found by running the reference with every such float a little off.
    """
    if expected.dtype.kind != "f" and expected.dtype.name not in QUANTISED_TYPES:
        return 0
    moves = [largest(expected) / 128 if expected.dtype.kind == "f" else 1]  # a step
    for factor in (1 + ROUNDING, 1 - ROUNDING):

        def nudged(node: Node, _: object, factor: float = factor) -> Node:
            if not _quantises_at_run_time(node):
                return node
            x, zero = node.inputs
            return node.reading((Builder(node.name).math("mul", x, factor), zero))

        moves.append(largest(graph.rewrite(nudged).evaluate(feeds)[name] - expected.astype(float)))
    return MARGIN * max(moves)


def _rounded_tolerance(rounded: Array, exact: Array) -> float:
    """The tolerance for an output of layers that may round their data, from the one that does.

    Once a value has rounded the other way, the later layers' rounding errors are drawn anew.
    """
    return MARGIN * largest(rounded - exact) if exact.dtype.kind == "f" else 0


def _moved_by_rounding(
    graph: Graph, reference: ReferenceRun, name: str, wrong: Array, rng: np.random.Generator
) -> Array:
    """The elements of an output that rounding alone can move too far, as beside a threshold.

    The reference is run with noise on each value that a kernel may round differently.
    """

    def with_noise(node: Node, value: Array) -> Array:
        function = getattr(node.op, "function", None)
        if node.dtype != "float32" or not node.inputs:
            return value
        if isinstance(node.op, Layer | Reduce | Pool) and function not in ("min", "max"):
            finite = np.where(np.isfinite(value), value, 0)
            scale = np.sqrt(np.mean(np.square(finite, dtype=float))) * (value != 0)
        elif function in APPROXIMATED:
            scale = np.abs(value)
        else:
            return value
        with np.errstate(all="ignore"):
            noisy = value + ROUNDING * scale * rng.standard_normal(value.shape, np.float32)
            return np.where(np.isfinite(value), noisy, value).astype(np.float32)

    expected = reference.outputs[name]
    moved = np.zeros(expected.shape, bool)
    for _ in range(NOISY_RUNS):
        result = graph.evaluate(reference.inputs, with_noise)[name]
        moved |= differs(result, expected, allowed_error(expected))
        if not (wrong & ~moved).any():
            break
    return moved
