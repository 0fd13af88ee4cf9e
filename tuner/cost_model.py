"""One XGBoost model for all the tasks of a run.

It predicts a schedule's speed as a share of its task's best, which means the same for every task,
so what is learnt on one layer guides the search on the others.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.search_space.schedule import Schedule

if TYPE_CHECKING:
    import xgboost

FEWEST_RESULTS = 8
MOST_RESULTS = 4000  # the newest; training stays short however long the log is
GROWTH = 0.06  # of the results, before the model is trained again
TREES = 50
PARAMETERS = {"max_depth": 6, "eta": 0.2, "min_child_weight": 1, "nthread": 1, "verbosity": 0}


def features(schedule: Schedule) -> dict[str, float]:
    template, task = schedule.template, schedule.template.task
    found = {f"template={template.name}": 1.0, "multiplies": math.log2(task.multiplies)}
    for role, operand in zip(("data", "weights"), task.operands, strict=True):
        found[f"{role}_over_l2"] = operand.nbytes / template.target.machine.l2
    for knob, value in schedule.config.items():
        found |= {f"{knob}={value}": 1.0} if isinstance(value, str) else {knob: value}
    return found | template.features(schedule.config)


class CostModel:
    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**31
        self._results: list[tuple[Schedule, float | None]] = []
        self._features: dict[Schedule, dict[str, float]] = {}
        self._best: dict[str, float] = {}
        self._columns: list[str] = []
        self._booster: xgboost.Booster | None = None
        self._trained_on = 0

    def learn(self, schedule: Schedule, seconds: float | None) -> None:
        self._results.append((schedule, seconds))
        if seconds:
            task = schedule.template.task.id
            self._best[task] = min(seconds, self._best.get(task, math.inf))

    def predict(self, schedules: Sequence[Schedule]) -> list[float | None]:
        """Seconds for schedules of one task, or None for each while too little is known."""
        if len(self._results) >= max(FEWEST_RESULTS, self._trained_on * (1 + GROWTH)):
            self._train()
        best = self._best.get(schedules[0].template.task.id) if schedules else None
        if self._booster is None or best is None:
            return [None] * len(schedules)
        speeds = self._booster.inplace_predict(self._matrix([features(s) for s in schedules]))
        return [best / max(float(speed), 1e-3) for speed in speeds]

    def _train(self) -> None:
        import xgboost  # slow to import, and a very short run never gets here

        results = self._results[-MOST_RESULTS:]
        self._features = {s: self._features.get(s) or features(s) for s, _ in results}
        rows = [self._features[schedule] for schedule, _ in results]
        speeds = np.array([self._best[s.template.task.id] / t if t else 0 for s, t in results])
        self._columns = sorted({name for row in rows for name in row})
        # Telling good from best matters more than telling bad from worst.
        data = xgboost.DMatrix(self._matrix(rows), speeds, weight=0.2 + speeds**2, nthread=1)
        self._booster = xgboost.train({**PARAMETERS, "seed": self._seed}, data, TREES)
        self._trained_on = len(self._results)

    def _matrix(self, rows: Sequence[dict[str, float]]) -> np.typing.NDArray[np.float32]:
        return np.array([[row.get(name, -1) for name in self._columns] for row in rows], np.float32)
