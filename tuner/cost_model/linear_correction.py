"""A linear fit of log speed to log features, which the trees then refine.

Trees need many results to learn that more of a good thing is better, and never expect more than
they have seen. A line does both from a handful.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.tensor import Array

RIDGE = 0.1
DAMPING = 0.2
SLOWEST = 0.05  # speed; a failure counts as this


@dataclass(frozen=True)
class LinearCorrection:
    slopes: Array
    levels: Array  # of each group of results; the last is for a group that has none

    @staticmethod
    def fit(matrix: Array, factors: Array, weights: Array, groups: Array) -> "LinearCorrection":
        """Only differences within a group count, since each is relative to a best of its own."""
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
        """A search would chase a line's every whim, so beyond the best it is damped."""
        logs = np.einsum("ik,k->i", _terms(matrix[:, : len(self.slopes) // 2]), self.slopes)
        logs += np.log(speeds) + self.levels[groups]
        return np.asarray(np.exp(np.minimum(logs, 0)) + DAMPING * np.log1p(np.maximum(logs, 0)))


def _terms(matrix: Array) -> Array:
    """For each feature: its logarithm, and whether it is there, which is all that a word has."""
    present = matrix >= 0
    return np.hstack([np.log(np.abs(matrix) + 0.02) * present, present], dtype=np.float32)
