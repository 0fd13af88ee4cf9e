"""The search strategies, one to a module. Each is imported only when it is chosen."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.cost_model.overhead import OverheadBudget
from tilewright.tuner.strategies.base import Strategy
from tilewright.tuner.strategies.grid import GridSearch
from tilewright.tuner.warm_start import Results

if TYPE_CHECKING:
    from tilewright.tuner.cost_model.prior import Prior

NAMES = ("xgb", "optuna", "random", "grid")
LEARNERS = ("xgb", "optuna")


def strategy_maker(
    name: str,
    seed: int,
    prior: Prior | None = None,
    earlier: Iterable[tuple[TuneContext, Results]] = (),
    overhead: OverheadBudget | None = None,
) -> Callable[[TuneContext], Strategy]:
    """Makes each task's strategy for one run. `earlier` is what is known of other tasks."""

    def rng(context: TuneContext) -> random.Random:
        return random.Random(f"{seed} {context.space.task.id}")

    if name not in LEARNERS:
        kind = GridSearch if name == "grid" else Strategy
        return lambda context: kind(context.space, rng(context))

    from tilewright.tuner.cost_model.model import CostModel
    from tilewright.tuner.strategies.evolutionary import EvolutionarySearch

    model = CostModel(prior, seed)
    for other, results in earlier:
        for schedule, slowdown in results.items():
            model.learn(other, schedule, slowdown)
    shared = overhead or OverheadBudget()

    def evolutionary(context: TuneContext) -> Strategy:
        return EvolutionarySearch(context, rng(context), model, shared)

    if name == "xgb":
        return evolutionary

    from tilewright.tuner.strategies.tpe import TpeSearch

    return lambda context: TpeSearch(context.space, rng(context), evolutionary(context))
