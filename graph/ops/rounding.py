"""How the operands of a narrow product are rounded. Kernels do the same, step for step.

The depth of a product is cut into groups of channels. In each group, every row of the data and
every column of the weights has a scale of its own, which comes from its values alone. So nothing
is clipped, and an outlier costs accuracy only in its own row and group.
"""

from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright.graph.tensor import Array, ceil_div

LONGEST_GROUP = 1024  # channels
LEAST_SCALE = 2.0**-126  # a smaller one has no float32 reciprocal

# An int16 row is scaled to one Euclidean length, and a column to the other. Rounding adds at most
# sqrt(LONGEST_GROUP) / 2 to either, and the product of the lengths then stays below 2^31. By the
# Cauchy-Schwarz inequality, no sum overflows int32. A row's values also fit in int16 by themselves.
ROW_LENGTH, COLUMN_LENGTH = 32_750, 65_500
LARGEST_WEIGHT = {"int16": 32_767, "int8": 127}
BYTE_STEPS = 254  # between the ends of a row's range. Rounding its zero point takes the last one.
LARGEST_BFLOAT16 = (2 - 2.0**-7) * 2.0**127


class Codes(NamedTuple):
    """Rounded values [..., group, channel]. Each stands for `(code - zero) * scale`."""

    codes: Array
    scale: Array
    zero: Array | int = 0


@dataclass(frozen=True)
class Rounding:
    """The rounding of a product's `depth` channels, and how they fill 32-bit words.

    Each group is stored as its `words`, and then its `trailer`: the scale, and for int8 also what
    the zero point needs. A bfloat16 has no scale.
    """

    dtype: str  # "int16", "int8" or "bfloat16"
    depth: int
    longest_group: int = LONGEST_GROUP

    @property
    def terms(self) -> int:
        """The numbers in a word."""
        return 4 if self.dtype == "int8" else 2

    @property
    def trailer(self) -> int:
        return {"bfloat16": 0, "int16": 1, "int8": 2}[self.dtype]

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.longest_group) if self.trailer else 1

    @property
    def words(self) -> int:
        return ceil_div(self.depth, self.groups * self.terms)

    @property
    def channels(self) -> int:
        """The channels of a group. The last group is filled up with zeros."""
        return self.words * self.terms

    @property
    def pitch(self) -> int:
        """The distance between groups, in words."""
        return self.words + self.trailer

    @property
    def stored_words(self) -> int:
        return self.groups * self.pitch

    def of_data(self, data: Array) -> Codes:
        """Rounds rows of data, [..., depth]."""
        x = self._grouped(data)
        if self.dtype == "bfloat16":
            return _as_bfloat16(x)
        if self.dtype == "int16":
            return _scaled(x, _length(x) / ROW_LENGTH)
        low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
        scale = _usable(high * (1 / BYTE_STEPS) - low * (1 / BYTE_STEPS))
        zero = np.rint(-low * (1 / scale))
        return Codes(np.rint(x * (1 / scale)) + zero, scale, zero)

    def of_weights(self, weights: Array) -> Codes:
        """Rounds columns of weights, each given along the last axis: [..., depth]."""
        x = self._grouped(weights)
        if self.dtype == "bfloat16":
            return _as_bfloat16(x)
        scale = np.abs(x).max(-1, keepdims=True) * (1 / LARGEST_WEIGHT[self.dtype])
        if self.dtype == "int16":
            scale = np.maximum(scale, _length(x) / COLUMN_LENGTH)
        return _scaled(x, scale)

    def values(self, rounded: Codes) -> Array:
        """The numbers that some codes stand for, as float64 [..., depth]."""
        values = (rounded.codes.astype(np.float64) - rounded.zero) * rounded.scale
        return np.asarray(values.reshape(*values.shape[:-2], -1)[..., : self.depth])

    def _grouped(self, x: Array) -> Array:
        x = x.astype(np.float32, copy=False)
        if missing := self.groups * self.channels - self.depth:
            x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
        return x.reshape(*x.shape[:-1], self.groups, self.channels)


@dataclass(frozen=True)
class BlockRounding(Rounding):
    """The rounding of data to int8 for weights that come as integers, with a scale for each block.

    Every group is as long as `longest_group`, so that it lies within one block. It is rounded
    symmetrically, and its trailer is its scale and what the weights' zero point needs.
    """

    @property
    def words(self) -> int:
        return self.longest_group // self.terms

    def of_data(self, data: Array) -> Codes:
        return self.of_weights(data)


def _length(x: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("...k,...k->...", x, x, dtype=np.float64))[..., None])


def _usable(scale: Array) -> Array:
    """A scale in float32. An infinite one becomes NaN, which no later step can make finite."""
    scale = np.maximum(scale, LEAST_SCALE).astype(np.float32)
    return np.where(np.isfinite(scale), scale, np.nan)


def _scaled(x: Array, scale: Array) -> Codes:
    scale = _usable(scale)
    return Codes(np.rint(x * (1 / scale)), scale)


def _as_bfloat16(x: Array) -> Codes:
    """Rounds to the nearest bfloat16, but never up to infinity."""
    bounded = np.where(np.isinf(x), x, x.clip(-LARGEST_BFLOAT16, LARGEST_BFLOAT16))
    return Codes(bounded.astype(ml_dtypes.bfloat16), np.ones((*x.shape[:-1], 1), np.float32))
