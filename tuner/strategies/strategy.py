"""The ask and tell interface, and the random search that the other strategies build on."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space

DRAWS = 200  # of known schedules in a row, before the space counts as nearly used up


@dataclass(frozen=True)
class Proposal:
    schedule: Schedule
    predicted_seconds: float | None = None


class Strategy:
    def __init__(self, space: Space, rng: random.Random) -> None:
        self.space, self.rng = space, rng
        self.known: dict[Schedule, float | None] = {}  # None: it failed, or has no time yet

    def ask(self, count: int) -> list[Proposal]:
        """Schedules that were neither asked for nor told of before. None once all have been."""
        proposals: list[Proposal] = []
        for source in (self.propose(count), self._at_random(), map(Proposal, self.space)):
            while len(proposals) < count and (proposal := next(source, None)):
                if proposal.schedule not in self.known:
                    self.known[proposal.schedule] = None
                    proposals.append(proposal)
        return proposals

    def tell(self, schedule: Schedule, seconds: float | None) -> None:
        """A result from this run or from the log. None is a failure."""
        self.known[schedule] = seconds

    def propose(self, count: int) -> Iterator[Proposal]:
        """A strategy's own ideas, best first. Random ones make up for any that it lacks."""
        return iter(())

    def _at_random(self) -> Iterator[Proposal]:
        # After a resume the same seed repeats its draws, so allow for all that are known.
        for _ in range(DRAWS + 2 * len(self.known)):
            yield Proposal(self.space.sample(self.rng))
