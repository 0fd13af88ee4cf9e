"""The search strategies, one to a module. Each is imported only when it is chosen."""

import random
from collections.abc import Callable

from tilewright.search_space.space import Space
from tilewright.tuner.strategies.strategy import Strategy

NAMES = ("xgb", "optuna", "random", "grid")


def strategy_maker(name: str, seed: int) -> Callable[[Space], Strategy]:
    """Makes each task's strategy for one run."""

    def rng(space: Space) -> random.Random:
        return random.Random(f"{seed} {space.task.id}")

    if name == "xgb":
        from tilewright.tuner.cost_model import CostModel
        from tilewright.tuner.strategies.guided import Guided

        model = CostModel(seed)
        return lambda space: Guided(space, rng(space), model)
    if name == "optuna":
        from tilewright.tuner.strategies.parzen import Parzen

        return lambda space: Parzen(space, rng(space))
    if name == "grid":
        from tilewright.tuner.strategies.grid import Grid

        return lambda space: Grid(space, rng(space))
    return lambda space: Strategy(space, rng(space))
