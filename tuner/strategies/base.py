"""The ask and tell interface, and the random search that the other strategies build on."""

import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space

DRAWS = 200  # of tried schedules, before the space counts as nearly used up


@dataclass(frozen=True)
class Proposal:
    schedule: Schedule
    predicted_slowdown: float | None = None


class Strategy:
    """Results are slowdowns: a schedule's time over the fallback's, or None for a failure."""

    learns: ClassVar[bool] = False  # one that does also takes hints

    def __init__(self, space: Space, rng: random.Random) -> None:
        self.space, self.rng = space, rng
        self._tried: set[int] = set()  # only hashes, since a run may go on for days

    def is_new(self, schedule: Schedule) -> bool:
        return hash((schedule.template.name, schedule.knobs_json)) not in self._tried

    def is_untried(self, schedule: Schedule) -> bool:
        """Like `is_new`, but a strategy may know that other knobs gave the same kernel."""
        return self.is_new(schedule)

    def resume(
        self, tried: Iterable[tuple[str, str]], results: Mapping[Schedule, float | None]
    ) -> None:
        """All that the log has tried, as template and knobs, and some of what came of it."""
        self._tried.update(map(hash, tried))
        self.rng.seed(f"{self.rng.random()} {len(self._tried)}")  # or it would repeat its draws
        for schedule, slowdown in results.items():
            self.tell(schedule, slowdown)

    def ask(self, count: int) -> list[Proposal]:
        """Schedules that were neither asked for nor told of before. None once all have been."""
        drawn = (Proposal(self.space.sample(self.rng)) for _ in range(DRAWS + count))
        return self._take(count, self.propose(count), drawn, map(Proposal, self.space))

    def follow(self, hints: Iterable[Schedule], count: int) -> list[Proposal]:
        """Like `ask`, but from among the hints. A strategy that does not learn takes none."""
        return self._take(count, self.consider(hints)) if self.learns else []

    def tell(self, schedule: Schedule, slowdown: float | None) -> None:
        self.mark(schedule)

    def mark(self, schedule: Schedule) -> None:
        """It will not be offered again."""
        self._tried.add(hash((schedule.template.name, schedule.knobs_json)))

    def propose(self, count: int) -> Iterator[Proposal]:
        """A strategy's own ideas, best first. Random ones make up for any that it lacks."""
        return iter(())

    def consider(self, hints: Iterable[Schedule]) -> Iterator[Proposal]:
        """The hints, best first."""
        return map(Proposal, hints)

    def _take(self, count: int, *sources: Iterator[Proposal]) -> list[Proposal]:
        proposals: list[Proposal] = []
        for source in sources:
            while len(proposals) < count and (proposal := next(source, None)):
                if self.is_new(proposal.schedule):
                    self.mark(proposal.schedule)
                    proposals.append(proposal)
        return proposals
