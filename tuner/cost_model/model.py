"""One XGBoost model for all the tasks of a run.

It predicts a schedule's speed as a share of its task's best, which means the same for every task,
so what is learnt on one layer guides the search on the others. The prior gives a first guess, and
a linear correction and trees trained on this machine's results refine it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xgboost

from tilewright.graph.tensor import Array
from tilewright.search_space.schedule import Schedule
from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.cost_model.linear_correction import SLOWEST, LinearCorrection
from tilewright.tuner.cost_model.prior import ABSENT, Prior
from tilewright.tuner.cost_model.replay_buffer import Example, ReplayBuffer

FEWEST_RESULTS, MOST_RESULTS = 4, 2000
GROWTH = 0.04  # of the results, before the model is trained again
REMEMBERED_ROWS = 2000  # besides those of the results
TREES = 24
PARAMETERS = {
    "max_depth": 5,
    "eta": 0.2,
    "min_child_weight": 1,
    "colsample_bytree": 0.4,
    "max_bin": 32,
    "nthread": 1,
    "verbosity": 0,
}


@dataclass(frozen=True)
class _Row:
    values: Array  # one for each column that was known when it was made
    guess: float  # the prior's


class CostModel:
    """Predicts the relative speed of schedules, and is retrained as results come in."""

    def __init__(self, prior: Prior | None, seed: int) -> None:
        self._prior, self._seed = prior, seed % 2**31
        self._examples, self._new_results = ReplayBuffer(MOST_RESULTS), 0
        self._columns = {name: at for at, name in enumerate(prior.columns if prior else ())}
        self._rows: dict[Example, _Row] = {}
        self._booster: xgboost.Booster | None = None
        self._correction: LinearCorrection | None = None
        self._groups: dict[TuneContext, int] = {}  # their numbers in the linear correction

    def learn(self, context: TuneContext, schedule: Schedule, slowdown: float | None) -> None:
        """Records a result for the next training. A slowdown of None is a failure."""
        self._examples.add(context, schedule, slowdown)
        self._new_results += 1

    def fastest_schedules(self) -> list[Schedule]:
        return self._examples.fastest_schedules()

    def train(self) -> None:
        """Retrains on the recorded results, if enough of them are new."""
        count = len(self._examples)
        if count < FEWEST_RESULTS or self._new_results <= GROWTH * count:
            return
        training_set = self._examples.training_set()
        matrix, guesses = self._encoded(training_set.examples)
        self._groups = {
            s: at for at, s in enumerate(dict.fromkeys(s for s, _ in training_set.examples))
        }
        groups = np.array([self._groups[context] for context, _ in training_set.examples])
        errors = np.maximum(training_set.speeds, SLOWEST) / guesses
        self._correction = LinearCorrection.fit(matrix, errors, training_set.weights, groups)
        start = self._correction.applied(guesses, matrix, groups)
        data = xgboost.DMatrix(
            matrix, training_set.speeds, weight=training_set.weights, base_margin=start, nthread=1
        )
        self._seed, self._new_results = (self._seed + 1) % 2**31, 0
        self._booster = xgboost.train({**PARAMETERS, "seed": self._seed}, data, TREES)

    def speeds(self, context: TuneContext, schedules: Sequence[Schedule]) -> Array | None:
        """Predicts each schedule's speed, as a share of its task's best.

        Returns None if there are no schedules, or if it has no prior and is not trained yet.
        """
        if not schedules or not (self._prior or self._booster):
            return None
        matrix, guesses = self._encoded([(context, schedule) for schedule in schedules])
        if self._booster is None or self._correction is None:
            return guesses
        start = self._correction.applied(guesses, matrix, self._groups.get(context, -1))
        known = matrix[:, : self._booster.num_features()]
        return np.asarray(self._booster.inplace_predict(known, base_margin=start))

    def _encoded(self, examples: Sequence[Example]) -> tuple[Array, Array]:
        if len(self._rows) > MOST_RESULTS + REMEMBERED_ROWS:
            self._rows = {e: self._rows[e] for e in self._examples if e in self._rows}
        if fresh := [example for example in examples if example not in self._rows]:
            self._rows |= zip(fresh, self._new_rows(fresh), strict=True)
        rows = [self._rows[example] for example in examples]
        matrix = np.full((len(rows), len(self._columns)), ABSENT, np.float32)
        for line, row in zip(matrix, rows, strict=True):
            line[: len(row.values)] = row.values
        return matrix, np.array([row.guess for row in rows], np.float32)

    def _new_rows(self, examples: Sequence[Example]) -> list[_Row]:
        described = [context.features(schedule) for context, schedule in examples]
        for name in sorted(set().union(*described) - self._columns.keys()):
            self._columns[name] = len(self._columns)
        matrix = np.full((len(described), len(self._columns)), ABSENT, np.float32)
        for line, features in zip(matrix, described, strict=True):
            line[list(map(self._columns.__getitem__, features))] = list(features.values())
        guesses = self._prior.speeds(matrix).clip(SLOWEST) if self._prior else np.ones(len(matrix))
        return [_Row(line.copy(), guess) for line, guess in zip(matrix, guesses, strict=True)]
