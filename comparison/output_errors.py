"""Measures how far each output is from the reference's."""

from collections.abc import Iterable

import numpy as np

from tilewright.comparison.results import OutputError
from tilewright.graph.compare import is_float, relative_distance
from tilewright.graph.tensor import Array
from tilewright.runtime.random_inputs import Tensors


def output_errors(
    results: Iterable[Tensors], references: Iterable[Tensors]
) -> tuple[OutputError, ...]:
    """The error of each output, from the results and the reference's for each sample."""
    by_sample = [
        [_of_sample(name, got[name], own) for name, own in expected.items()]
        for got, expected in zip(results, references, strict=True)
    ]
    return tuple(map(_combined, zip(*by_sample, strict=True)))


def _of_sample(name: str, got: Array, expected: Array) -> OutputError:
    finite = np.isfinite(got) & np.isfinite(expected)
    unequal = got != expected
    if is_float(expected):
        unequal = unequal & ~finite & ~(np.isnan(got) & np.isnan(expected))
    differences = np.abs(np.subtract(got[finite], expected[finite], dtype=np.float64))
    return OutputError(
        name,
        expected.dtype.name,
        relative_distance(got, expected),
        values=expected.size,
        unequal=int(np.count_nonzero(unequal)),
        largest_difference=float(differences.max(initial=0)),
    )


def _combined(samples: tuple[OutputError, ...]) -> OutputError:
    return OutputError(
        samples[0].name,
        samples[0].dtype,
        max(own.error for own in samples),
        values=sum(own.values for own in samples),
        unequal=sum(own.unequal for own in samples),
        largest_difference=max(own.largest_difference for own in samples),
    )
