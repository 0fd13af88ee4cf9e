"""The results that a model is trained on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.graph.tensor import Array
from tilewright.search_space.schedule import Schedule
from tilewright.tuner.cost_model.features import TuneContext

Example = tuple[TuneContext, Schedule]

TRUSTED = 12  # results of a context, from which on they count in full
KEPT_BEST = 8  # of each context, which are never forgotten


@dataclass(frozen=True)
class TrainingSet:
    """Examples, each with its relative speed as the label and its weight in training."""

    examples: list[Example]
    speeds: Array
    weights: Array


class ReplayBuffer:
    """The results to train on, grouped by `TuneContext`.

    It keeps at most `limit`, so that neither training time nor memory grows with the length of a
    run.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._slowdowns: dict[TuneContext, dict[Schedule, float | None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._slowdowns.values()))

    def __iter__(self) -> Iterator[Example]:
        return ((context, s) for context, own in self._slowdowns.items() for s in own)

    def add(self, context: TuneContext, schedule: Schedule, slowdown: float | None) -> None:
        """Records a result, which replaces any older one of that schedule.

        A slowdown of None is a failure. Over the limit, the context with most results loses its
        oldest that is not among its best.
        """
        self._slowdowns.setdefault(context, {})[schedule] = slowdown
        if len(self) > self._limit:
            own = max(self._slowdowns.values(), key=len)
            best = sorted(own, key=lambda s: own[s] or np.inf)[: min(KEPT_BEST, len(own) - 1)]
            del own[next(schedule for schedule in own if schedule not in best)]

    def fastest_schedules(self) -> list[Schedule]:
        """The fastest schedule of each context."""
        return [min(own, key=lambda s: own[s] or np.inf) for own in self._slowdowns.values()]

    def training_set(self) -> TrainingSet:
        """The results, labelled with their speed as a share of their context's best.

        A failure has the speed 0.
        """
        speeds: list[float] = []
        trust: list[float] = []  # the best of a few results may be far from the best there is
        for own in self._slowdowns.values():
            best = min(filter(None, own.values()), default=0)
            speeds += [best / slowdown if slowdown else 0 for slowdown in own.values()]
            trust += [min(1, len(own) / TRUSTED) ** 2] * len(own)
        labels = np.array(speeds, np.float32)
        # Telling good from best matters more than telling bad from worst.
        return TrainingSet(list(self), labels, (0.2 + labels**2) * np.array(trust) / max(trust))
