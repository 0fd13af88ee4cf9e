"""The search strategies, one to a module. Each is imported only when it is chosen."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tilewright.tuner.history import Results
from tilewright.tuner.learning.allowance import Allowance
from tilewright.tuner.learning.features import Situation
from tilewright.tuner.strategies.grid import Grid
from tilewright.tuner.strategies.strategy import Strategy

if TYPE_CHECKING:
    from tilewright.tuner.learning.prior import Prior

NAMES = ("xgb", "optuna", "random", "grid")
LEARNERS = ("xgb", "optuna")


def strategy_maker(
    name: str,
    seed: int,
    prior: Prior | None = None,
    earlier: Iterable[tuple[Situation, Results]] = (),
    allowance: Allowance | None = None,
) -> Callable[[Situation], Strategy]:
    """Makes each task's strategy for one run. `earlier` is what is known of other tasks."""

    def rng(situation: Situation) -> random.Random:
        return random.Random(f"{seed} {situation.space.task.id}")

    if name not in LEARNERS:
        kind = Grid if name == "grid" else Strategy
        return lambda situation: kind(situation.space, rng(situation))

    from tilewright.tuner.learning.cost_model import CostModel
    from tilewright.tuner.strategies.guided import Guided

    model = CostModel(prior, seed)
    for other, results in earlier:
        for schedule, slowdown in results.items():
            model.learn(other, schedule, slowdown)
    shared = allowance or Allowance()

    def guided(situation: Situation) -> Strategy:
        return Guided(situation, rng(situation), model, shared)

    if name == "xgb":
        return guided

    from tilewright.tuner.strategies.parzen import Parzen

    return lambda situation: Parzen(situation.space, rng(situation), guided(situation))
