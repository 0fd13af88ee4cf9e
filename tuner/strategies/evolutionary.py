"""Lets the cost model choose: from the whole of a small space, and by evolution in a large one."""

import heapq
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from tilewright.graph.tensor import Array
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import NoSuchSchedule
from tilewright.tuner.cost_model.features import Situation
from tilewright.tuner.cost_model.model import CostModel
from tilewright.tuner.cost_model.overhead import Allowance
from tilewright.tuner.strategies.base import Proposal, Strategy
from tilewright.tuner.strategies.candidate_queue import Shortlist, knob_code

SMALL_SPACE = 1000  # combinations of knobs
LEADERS = 4  # the fastest so far, which breed in every generation
PARENTS, STRANGERS = 12, 24  # the best predicted, and random draws
IMMIGRANTS = 16
GENERATIONS, CHILDREN = 3, 56
EXPLORATION = 0.08  # the share of proposals that ignore the ranking, so that the model can learn
RECENT = 128
SLOWEST = 0.01  # speed that is ever predicted


class Guided(Strategy):
    learns = True

    def __init__(
        self, situation: Situation, rng: random.Random, model: CostModel, allowance: Allowance
    ) -> None:
        super().__init__(situation.space, rng)
        self._situation, self._model, self._allowance = situation, model, allowance
        self._leaders: dict[Schedule, float] = {}
        self._shortlist = Shortlist({}, ())  # the candidates that were last scored
        self._recent: deque[Array] = deque(maxlen=RECENT)
        self._effects: set[int] = set()

    def mark(self, schedule: Schedule) -> None:
        super().mark(schedule)
        if hash(schedule.effect) not in self._effects:
            self._effects.add(hash(schedule.effect))
            self._recent.append(code := knob_code(schedule))
            self._shortlist.note(code)

    def tell(self, schedule: Schedule, slowdown: float | None) -> None:
        super().tell(schedule, slowdown)
        self._model.learn(self._situation, schedule, slowdown)
        timed = {s: t for s, t in {**self._leaders, schedule: slowdown}.items() if t}
        self._leaders = {s: timed[s] for s in sorted(timed, key=timed.__getitem__)[:LEADERS]}

    def propose(self, count: int) -> Iterator[Proposal]:
        if self._allowance.left or len(self._shortlist) < count:
            with self._allowance.spending():
                self._model.train()
                speeds = self._scored(self._whole) if self._whole else self._evolved()
                self._shortlist = Shortlist(speeds, self._recent)
        return self._picks(self._shortlist, EXPLORATION)

    def consider(self, hints: Iterable[Schedule]) -> Iterator[Proposal]:
        with self._allowance.spending():
            untried = list(filter(self.is_untried, hints))
            speeds = self._scored(untried)
        return self._picks(Shortlist(speeds, self._recent), 0) if speeds else map(Proposal, untried)

    @cached_property
    def _whole(self) -> list[Schedule]:
        return list(self.space) if self.space.is_small(SMALL_SPACE) else []

    def _evolved(self) -> dict[Schedule, float]:
        strangers = [self.space.sample(self.rng) for _ in range(STRANGERS)]
        known = [*self.space.fallbacks.values(), *self._immigrants(), *_best(self._shortlist.left)]
        speeds = self._scored([*known, *strangers])
        for _ in range(GENERATIONS if speeds else 0):
            families = [own for own in (_best(speeds), list(self._leaders)) if own]
            parents = (self.rng.choice(self.rng.choice(families)) for _ in range(CHILDREN))
            children = (self.space.neighbour(parent, self.rng) for parent in parents)
            speeds |= self._scored(child for child in children if child and child not in speeds)
        return speeds

    def _immigrants(self) -> Iterator[Schedule]:
        """The fastest schedules of other tasks, as near as this one allows."""
        fitting = [s for s in self._model.champions() if s.template.name in self.space.templates]
        for champion in self.rng.sample(fitting, min(len(fitting), IMMIGRANTS)):
            with suppress(NoSuchSchedule):
                yield self.space.nearest(champion.template.name, dict(champion.config))

    def _scored(self, schedules: Iterable[Schedule]) -> dict[Schedule, float]:
        untried = list({s.effect: s for s in schedules if self.is_untried(s)}.values())
        speeds = self._model.speeds(self._situation, untried)
        return {} if speeds is None else dict(zip(untried, speeds.tolist(), strict=True))

    def _picks(self, shortlist: Shortlist, exploration: float) -> Iterator[Proposal]:
        best = min(self._leaders.values(), default=1)
        for schedule, speed in shortlist.picks(self.rng, exploration):
            yield Proposal(schedule, best / max(speed, SLOWEST))

    def is_untried(self, schedule: Schedule) -> bool:
        return hash(schedule.effect) not in self._effects and self.is_new(schedule)


def _best(speeds: dict[Schedule, float]) -> list[Schedule]:
    return heapq.nlargest(PARENTS, speeds, key=speeds.__getitem__)
