"""A cheaper, bit-exact formula for the sum of two quantised tensors.

LiteRT rescales three times, which can take as long as the convolution before it. But there are only
65,536 pairs of quantised values, so a formula with one shift can be checked on all of them.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.tflite.quantisation import HIGHEST, Quantisation, QuantisedTensor
from tilewright.graph.model import Node

NUDGES = sorted(itertools.product(range(-3, 4), repeat=2), key=lambda pair: math.hypot(*pair))
LIMIT = 2**31


def as_plane(
    g: Builder,
    exact: Callable[[QuantisedTensor, QuantisedTensor], Node],
    grid: Quantisation,
    operands: tuple[QuantisedTensor, QuantisedTensor],
    slopes: Sequence[float],
) -> Node | None:
    """Builds (a * m + b * n + offset) >> shift, with constants that reproduce `exact`.

    Returns None if no such constants are found.
    """
    every = np.meshgrid(*[np.arange(HIGHEST + 1)] * 2, sparse=True)
    pair = (
        QuantisedTensor(g.constant(own, "uint8"), x.grid)
        for own, x in zip(every, operands, strict=True)
    )
    steps = g.known(exact(*pair), "table").astype(np.int64)
    shift = min(int(math.log2(LIMIT / (np.abs(steps).max() + 2))), 30)
    # Beyond the quantised range, any result on the same side will do.
    low, high = -grid.zero, HIGHEST - grid.zero
    least = np.where(steps > low, np.minimum(steps, high) << shift, -LIMIT)
    most = np.where(steps < high, (np.maximum(steps, low) + 1 << shift) - 1, LIMIT - 1)
    for nudges in NUDGES:
        m, n = (round(slope * 2**shift) + by for slope, by in zip(slopes, nudges, strict=True))
        plane = every[0] * m + every[1] * n
        if (offset := (least - plane).max()) <= (most - plane).min():
            # The terms may wrap around, as their total does not.
            m_, n_, offset_ = (g.constant(np.int64(x).astype(np.int32)) for x in (m, n, offset))
            total = g.math("weigh", operands[0].codes, m_, operands[1].codes, n_)
            return g.math("shift_right", g.math("add", total, offset_), shift)
    return None
