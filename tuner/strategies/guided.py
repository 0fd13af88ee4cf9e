"""Lets the cost model rank random schedules and the neighbours of the fastest."""

import random
from collections.abc import Iterator

from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space
from tilewright.tuner.cost_model import CostModel
from tilewright.tuner.strategies.strategy import Proposal, Strategy

LEADERS = 6
NEIGHBOURS, STRANGERS = 96, 64  # ranked for each batch
EXPLORATION = 0.12  # the share of proposals that ignore the ranking, so that the model can learn


class Guided(Strategy):
    def __init__(self, space: Space, rng: random.Random, model: CostModel) -> None:
        super().__init__(space, rng)
        self._model = model

    def tell(self, schedule: Schedule, seconds: float | None) -> None:
        super().tell(schedule, seconds)
        self._model.learn(schedule, seconds)

    def propose(self, count: int) -> Iterator[Proposal]:
        timed = {schedule: seconds for schedule, seconds in self.known.items() if seconds}
        leaders = sorted(timed, key=timed.__getitem__)[:LEADERS] or [self.space.fallback]
        drawn = [
            self.space.neighbour(self.rng.choice(leaders), self.rng) for _ in range(NEIGHBOURS)
        ]
        drawn += [self.space.sample(self.rng) for _ in range(STRANGERS)]
        fresh = [s for s in dict.fromkeys(drawn) if s and s not in self.known]
        proposals = list(map(Proposal, fresh, self._model.predict(fresh)))
        proposals.sort(key=lambda proposal: proposal.predicted_seconds or 0)
        while proposals:
            explore = self.rng.random() < EXPLORATION
            yield proposals.pop(self.rng.randrange(len(proposals)) if explore else 0)
