"""Seeded stand-ins for real inputs."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime.model import BadIndex, Model

Shape = tuple[int, ...]
Tensors = dict[str, NDArray[Any]]

# The bounds of uniform inputs. None stands for those of `sample_array`.
FLOAT_RANGES = (None, (0.05, 0.95), (1.1, 2), (-0.95, -0.05), (-0.01, 0.01), (16, 255), (-255, -16))
INTEGER_RANGES = (None, (0, 2), (0, 1), (1, 4))  # the upper bound is left out
MIXED_KINDS = 24


def sample_array(shape: Shape, dtype: str, rng: np.random.Generator) -> NDArray[Any]:
    """Floats are standard normal. Integers span 8 bits, so sums of their products fit in 32."""
    if dtype.startswith("float"):
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    low, high = (0, 2) if dtype == "bool" else (0, 256) if dtype[0] == "u" else (-128, 128)
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)


def sample_inputs(types: Mapping[str, tuple[Shape, str]]) -> Iterator[Tensors]:
    """Inputs for a model with these shapes and dtypes: two of each kind, the plainest first.

    Standard normal floats can lie outside a function's domain, and integers may be indices.
    """
    rng = np.random.default_rng(0)
    floats = [name for name, (_, dtype) in types.items() if dtype.startswith("float")]
    integers = [name for name, (_, dtype) in types.items() if "int" in dtype]
    ranges = [(own,) * len(floats) for own in FLOAT_RANGES]
    if len(floats) > 1:  # each may need a range of its own
        picks = rng.integers(len(FLOAT_RANGES), size=(MIXED_KINDS, len(floats)))
        ranges += [tuple(FLOAT_RANGES[pick] for pick in row) for row in picks]
    kinds = itertools.product(dict.fromkeys(ranges), INTEGER_RANGES if integers else [None])
    for (float_ranges, integer_range), _ in itertools.product(kinds, range(2)):
        feeds = {name: sample_array(*type_, rng) for name, type_ in types.items()}
        for name, bounds in zip(floats, float_ranges, strict=True):
            if bounds:
                (low, high), (shape, dtype) = bounds, types[name]
                feeds[name] = np.asarray(rng.uniform(low, high, shape), dtype)
        if integer_range:
            for name in integers:
                (low, high), (shape, dtype) = integer_range, types[name]
                feeds[name] = np.asarray(rng.integers(low, high, shape), dtype)
        yield feeds


def run_on_samples(model: Model) -> tuple[Tensors, Tensors]:
    """The inputs and outputs of the first run with no NaN, or else of the first that works.

    NaN would make a model's time unlike that on real inputs.
    """
    first = None
    for feeds in sample_inputs({info.name: (info.shape, info.dtype) for info in model.inputs}):
        with suppress(BadIndex):
            results = model.run(feeds)
            if not any(np.isnan(x).any() for x in results.values()):
                return feeds, results
            first = first or (feeds, results)
    if first is None:
        raise InputError(
            "Random inputs lead this model to an index out of range. Give real ones with --inputs."
        )
    return first
