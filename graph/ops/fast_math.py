"""Cheaper and less exact forms of exp, sigmoid, tanh and erf, which only an error budget allows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyval

from tilewright.graph.tensor import Array


@dataclass(frozen=True)
class OddRational:
    """x P(x^2) / Q(x^2), which reaches 1 at `end` and stays there."""

    end: float
    p: tuple[float, ...]  # from the lowest power
    q: tuple[float, ...]

    def __call__(self, x: Array) -> Array:
        square = np.minimum(x * x, self.end**2)
        return np.asarray(np.clip(x * polyval(square, self.p) / polyval(square, self.q), -1, 1))


# Minimax fits, each with a relative error under 8e-5.
ERF = OddRational(
    2.8, (1.12831934, 0.191282796, 0.0296611822), (1.0, 0.502005557, 0.0957773929, 0.00340408219)
)
TANH = OddRational(
    5.25, (0.999930015, 0.101553268, 0.000644397835), (1.0, 0.434475321, 0.0125571844)
)
# 2^x from 0 to 1, to 3e-6. That is so close that the reference can be the exact function.
EXP2 = (1.0, 0.693044833, 0.241280296, 0.0522422802, 0.0134268051)

PREFIX = "fast_"  # of the name of each, before that of the exact function
FAST_MATH: Mapping[str, Callable[..., Array]] = {
    "fast_exp": np.exp,
    "fast_sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "fast_tanh": TANH,
    "fast_erf": ERF,
}
