"""Seeded random inputs, for running a model without real ones."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime.dtypes import is_float
from tilewright.runtime.library import BadValues, faults_text
from tilewright.runtime.model import Model

Shape = tuple[int, ...]
Tensors = dict[str, NDArray[Any]]
Types = Mapping[str, tuple[Shape, str]]  # the shape and the dtype of each input

Bounds = tuple[float, float] | None  # None stands for the values of `sample_array`

BINARY = (0, 1)  # as a range of floats, this means zeros and ones, as in a mask
FLOAT_RANGES: tuple[Bounds, ...] = (
    *(None, BINARY, (0.05, 0.95), (1.1, 2), (5, 10), (16, 255), (1e3, 1e4)),
    *((-0.01, 0.01), (-0.95, -0.05), (-255, -16)),
)
INTEGER_RANGES: tuple[Bounds, ...] = (None, BINARY, (0, 0), (1, 3))
MIXED_KINDS = 32


@dataclass(frozen=True)
class InputKind:
    """The range of each input of a model. Inputs with none come from `sample_array`."""

    ranges: Mapping[str, Bounds]

    def draw(self, types: Types, rng: np.random.Generator, rising: bool = False) -> Tensors:
        """Inputs of this kind. With `rising`, each row is sorted, as the corners of a box are."""
        feeds = {name: _within(self.ranges.get(name), *type_, rng) for name, type_ in types.items()}
        return {name: np.sort(x) if rising and x.ndim else x for name, x in feeds.items()}


def sample_array(shape: Shape, dtype: str, rng: np.random.Generator) -> NDArray[Any]:
    """A random array of standard normal floats, or of integers that span 8 bits.

    Sums of the products of such integers fit in 32 bits.
    """
    if dtype == "float64":  # with all of its digits, so that a loss of some would show
        return np.asarray(rng.standard_normal(shape))
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    low, high = (0, 2) if dtype == "bool" else (0, 256) if dtype[0] == "u" else (-128, 128)
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)


def _within(bounds: Bounds, shape: Shape, dtype: str, rng: np.random.Generator) -> NDArray[Any]:
    if bounds is None:
        return sample_array(shape, dtype, rng)
    low, high = bounds
    if is_float(dtype) and bounds != BINARY:
        return np.asarray(rng.uniform(low, high, shape), dtype)
    return np.asarray(rng.integers(int(low), int(high) + 1, shape), dtype)


def usual_inputs(types: Types) -> Iterator[Tensors]:
    """Two draws of standard normal floats and wide integers, and then inputs that suit a mask.

    Under any other mask, a softmax picks one element whatever its scores, which hides an error.
    """
    rng, (floats, integers) = np.random.default_rng(0), _by_dtype(types)
    masks = [integers] if integers else []
    masks += [floats + integers] if floats and len(types) > 1 else []
    for names in ([], [], *masks):
        yield InputKind(dict.fromkeys(names, BINARY)).draw(types, rng)


def other_inputs(types: Types) -> Iterator[Tensors]:
    """Inputs in many ranges, for a model whose usual ones are outside its domain or its tables."""
    rng, (floats, integers) = np.random.default_rng(1), _by_dtype(types)
    ranges = [(bounds,) * len(floats) for bounds in FLOAT_RANGES]
    if len(floats) > 1:  # each may need a range of its own
        picks = rng.integers(len(FLOAT_RANGES), size=(MIXED_KINDS, len(floats)))
        ranges += [tuple(FLOAT_RANGES[pick] for pick in row) for row in picks]
    integer_ranges = INTEGER_RANGES if integers else [None]
    for float_bounds, integer_bounds in itertools.product(dict.fromkeys(ranges), integer_ranges):
        kind = InputKind(
            dict(zip(floats, float_bounds, strict=True)) | dict.fromkeys(integers, integer_bounds)
        )
        yield from (kind.draw(types, rng, rising) for rising in (False, True))


def _by_dtype(types: Types) -> tuple[list[str], list[str]]:
    """The names of the float inputs, and of the others."""
    floats = [name for name, (_, dtype) in types.items() if is_float(dtype)]
    return floats, [name for name in types if name not in floats]


def _largest_inputs(model: Model, flag: str) -> Types:
    """The inputs of a large call that a model takes after a reset."""
    sizes = model._manifest.sizes
    shapes = sizes.example if sizes else [info.shape for info in model.inputs]
    if shapes is None:
        raise InputError(
            f"No sizes were found that meet this model's conditions. Give real inputs with {flag}."
        )
    return {x.name: (shape, x.dtype) for x, shape in zip(model.inputs, shapes, strict=True)}


def run_on_samples(model: Model, flag: str = "--inputs") -> tuple[Tensors, Tensors]:
    """The inputs and outputs of the first run with no NaN, or else of the first that works.

    NaN would make a model's time unlike that on real inputs. Each run starts from a reset state.
    If none works, the error advises the `flag` that gives real inputs.
    """
    first, types, faults = None, _largest_inputs(model, flag), set()
    for feeds in itertools.chain(usual_inputs(types), other_inputs(types)):
        model.reset()
        try:
            results = model.run(feeds)
        except BadValues as error:
            faults.add(error.status)
            continue
        if not any(np.isnan(x).any() for x in results.values()):
            return feeds, results
        first = first or (feeds, results)
    if first is None:
        raise InputError(
            f"Random inputs lead this model to {faults_text(faults)}. Give real ones with {flag}."
        )
    return first
