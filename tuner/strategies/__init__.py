"""The search strategies, one to a module. Each is imported only when it is chosen."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tilewright.tuner.cost_model.features import Situation
from tilewright.tuner.cost_model.overhead import Allowance
from tilewright.tuner.strategies.base import Strategy
from tilewright.tuner.strategies.grid import Grid
from tilewright.tuner.warm_start import Results

if TYPE_CHECKING:
    from tilewright.tuner.cost_model.prior import Prior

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

    from tilewright.tuner.cost_model.model import CostModel
    from tilewright.tuner.strategies.evolutionary import Guided

    model = CostModel(prior, seed)
    for other, results in earlier:
        for schedule, slowdown in results.items():
            model.learn(other, schedule, slowdown)
    shared = allowance or Allowance()

    def guided(situation: Situation) -> Strategy:
        return Guided(situation, rng(situation), model, shared)

    if name == "xgb":
        return guided

    from tilewright.tuner.strategies.tpe import Parzen

    return lambda situation: Parzen(situation.space, rng(situation), guided(situation))
