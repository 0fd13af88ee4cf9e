"""A linear fit of log speed to log features, which the trees then refine.

Trees need many results to learn a monotonic effect, and never predict beyond the speeds that they
have seen. A linear model does both from a handful of results.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.tensor import Array

RIDGE = 0.1
DAMPING = 0.2
SLOWEST = 0.05  # speed; a failure counts as this


@dataclass(frozen=True)
class LinearCorrection:
    """A ridge regression that predicts the factor by which the prior's speed is off."""

    slopes: Array
    levels: Array  # of each group of results; the last is for a group that has none

    @staticmethod
    def fit(matrix: Array, factors: Array, weights: Array, groups: Array) -> "LinearCorrection":
        """Fits the logarithms of `factors` to the features in `matrix`.

        Only differences within a group count, since each group's speeds are relative to its own
        best.
        """
        table = np.column_stack([_terms(matrix), np.log(factors)])
        members = [groups == group for group in range(groups.max() + 1)]
        means = np.array([np.average(table[own], 0, weights[own]) for own in members])
        centred = ((table - means[groups]) * np.sqrt(weights)[:, None]).astype(np.float32)
        varies = np.flatnonzero(np.abs(centred[:, :-1]).max(axis=0) > 1e-4)
        # Not through BLAS, whose threads would go on spinning while candidates build.
        rows = np.ascontiguousarray(centred[:, [*varies, -1]].T)
        sums = np.einsum("ik,jk->ij", rows[:-1], rows)
        slopes = np.zeros(table.shape[1] - 1)
        slopes[varies] = np.linalg.solve(sums[:, :-1] + RIDGE * np.eye(len(varies)), sums[:, -1])
        levels = means[:, -1] - (means[:, :-1] * slopes).sum(axis=1)
        return LinearCorrection(slopes, np.append(levels, levels.mean()))

    def applied(self, speeds: Array, matrix: Array, groups: Array | int) -> Array:
        """Returns `speeds` with the correction applied.

        Predictions above the best measured speed are damped, since extrapolation is unreliable and
        the search would follow it.
        """
        logs = np.einsum("ik,k->i", _terms(matrix[:, : len(self.slopes) // 2]), self.slopes)
        logs += np.log(speeds) + self.levels[groups]
        return np.asarray(np.exp(np.minimum(logs, 0)) + DAMPING * np.log1p(np.maximum(logs, 0)))


def _terms(matrix: Array) -> Array:
    """The regression's terms: the logarithm of each feature, and whether it is present.

    A categorical feature has only its presence.
    """
    present = matrix >= 0
    return np.hstack([np.log(np.abs(matrix) + 0.02) * present, present], dtype=np.float32)
