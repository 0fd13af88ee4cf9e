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
from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.cost_model.model import CostModel
from tilewright.tuner.cost_model.overhead import OverheadBudget
from tilewright.tuner.strategies.base import Proposal, Strategy
from tilewright.tuner.strategies.candidate_queue import CandidateQueue, knob_code

SMALL_SPACE = 1000  # combinations of knobs
LEADERS = 4  # the fastest so far, which are parents in every generation
PARENTS, RANDOM_DRAWS = 12, 24  # the best predicted, and random draws
TRANSFERRED = 16
GENERATIONS, CHILDREN = 3, 56
EXPLORATION = 0.08  # the share of proposals that ignore the ranking, so that the model can learn
RECENT = 128
SLOWEST = 0.01  # speed that is ever predicted


class EvolutionarySearch(Strategy):
    """Proposes the schedules that the cost model rates best.

    A small space is scored whole. In a large one, candidates come from mutating the best predicted
    and the fastest measured schedules.
    """

    learns = True

    def __init__(
        self, context: TuneContext, rng: random.Random, model: CostModel, overhead: OverheadBudget
    ) -> None:
        super().__init__(context.space, rng)
        self._context, self._model, self._overhead = context, model, overhead
        self._leaders: dict[Schedule, float] = {}
        self._queue = CandidateQueue({}, ())  # the candidates that were last scored
        self._recent: deque[Array] = deque(maxlen=RECENT)
        self._effects: set[int] = set()

    def mark(self, schedule: Schedule) -> None:
        super().mark(schedule)
        if hash(schedule.canonical_form) not in self._effects:
            self._effects.add(hash(schedule.canonical_form))
            self._recent.append(code := knob_code(schedule))
            self._queue.note(code)

    def tell(self, schedule: Schedule, slowdown: float | None) -> None:
        super().tell(schedule, slowdown)
        self._model.learn(self._context, schedule, slowdown)
        timed = {s: t for s, t in {**self._leaders, schedule: slowdown}.items() if t}
        self._leaders = {s: timed[s] for s in sorted(timed, key=timed.__getitem__)[:LEADERS]}

    def propose(self, count: int) -> Iterator[Proposal]:
        if self._overhead.left or len(self._queue) < count:
            with self._overhead.spending():
                self._model.train()
                speeds = self._scored(self._whole) if self._whole else self._evolved()
                self._queue = CandidateQueue(speeds, self._recent)
        return self._picks(self._queue, EXPLORATION)

    def consider(self, hints: Iterable[Schedule]) -> Iterator[Proposal]:
        with self._overhead.spending():
            untried = list(filter(self.is_untried, hints))
            speeds = self._scored(untried)
        return (
            self._picks(CandidateQueue(speeds, self._recent), 0)
            if speeds
            else map(Proposal, untried)
        )

    @cached_property
    def _whole(self) -> list[Schedule]:
        return list(self.space) if self.space.is_small(SMALL_SPACE) else []

    def _evolved(self) -> dict[Schedule, float]:
        unknown = [self.space.sample(self.rng) for _ in range(RANDOM_DRAWS)]
        known = [*self.space.fallbacks.values(), *self._transferred(), *_best(self._queue.left)]
        speeds = self._scored([*known, *unknown])
        for _ in range(GENERATIONS if speeds else 0):
            families = [own for own in (_best(speeds), list(self._leaders)) if own]
            parents = (self.rng.choice(self.rng.choice(families)) for _ in range(CHILDREN))
            children = (self.space.neighbour(parent, self.rng) for parent in parents)
            speeds |= self._scored(child for child in children if child and child not in speeds)
        return speeds

    def _transferred(self) -> Iterator[Schedule]:
        """The fastest schedules of other tasks, each moved to the nearest in this space."""
        fitting = [
            s for s in self._model.fastest_schedules() if s.template.name in self.space.templates
        ]
        for fastest in self.rng.sample(fitting, min(len(fitting), TRANSFERRED)):
            with suppress(NoSuchSchedule):
                yield self.space.nearest(fastest.template.name, dict(fastest.config))

    def _scored(self, schedules: Iterable[Schedule]) -> dict[Schedule, float]:
        untried = list({s.canonical_form: s for s in schedules if self.is_untried(s)}.values())
        speeds = self._model.speeds(self._context, untried)
        return {} if speeds is None else dict(zip(untried, speeds.tolist(), strict=True))

    def _picks(self, queue: CandidateQueue, exploration: float) -> Iterator[Proposal]:
        best = min(self._leaders.values(), default=1)
        for schedule, speed in queue.picks(self.rng, exploration):
            yield Proposal(schedule, best / max(speed, SLOWEST))

    def is_untried(self, schedule: Schedule) -> bool:
        return hash(schedule.canonical_form) not in self._effects and self.is_new(schedule)


def _best(speeds: dict[Schedule, float]) -> list[Schedule]:
    return heapq.nlargest(PARENTS, speeds, key=speeds.__getitem__)
