"""Candidates that the cost model has scored, and the order in which to try them."""

import random
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tilewright.graph.tensor import Array
from tilewright.search_space.schedule import Schedule

NOVELTY, MOST_NOVEL = 0.01, 4  # speed for each knob in which it differs from all recent trials
UNROLL_PENALTY = 2e-4  # speed for each unrolled multiply-add, since those make a build slow
MOST_KNOBS = 16  # that are compared


class CandidateQueue:
    """Scored candidates, ranked by predicted speed, novelty and code size.

    The model rates very similar schedules alike. Of those, one that is unlike earlier trials is the
    most informative, and one with little code is the cheapest to build.
    """

    def __init__(self, speeds: Mapping[Schedule, float], recent: Iterable[Array]) -> None:
        self._scored = list(speeds.items())
        sizes = np.array([s.template.unrolled_size(s.config) for s in speeds])
        self._merits = np.array(list(speeds.values())) - UNROLL_PENALTY * sizes
        self._codes = np.array(list(map(knob_code, speeds))).reshape(-1, MOST_KNOBS).T.copy()
        self._novelty = np.full(len(speeds), MOST_NOVEL)
        for code in recent:
            self.note(code)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._novelty))

    @property
    def left(self) -> dict[Schedule, float]:
        return dict(self._scored[at] for at in np.flatnonzero(self._novelty))

    def note(self, code: Array) -> None:
        """Lowers the novelty of candidates near a tried schedule, given its `knob_code`."""
        self._novelty = np.minimum(self._novelty, self._distances(code))

    def picks(self, rng: random.Random, exploration: float) -> Iterator[tuple[Schedule, float]]:
        """Yields the candidates in the order to try them, each with its predicted speed.

        `exploration` is the share of picks that are random and ignore the ranking.
        """
        novelty = self._novelty
        while len(left := np.flatnonzero(novelty)):
            at = left[(self._merits + NOVELTY * novelty)[left].argmax()]
            at = rng.choice(left.tolist()) if rng.random() < exploration else at
            yield self._scored[at]
            novelty = np.minimum(novelty, self._distances(self._codes[:, at]))

    def _distances(self, code: Array) -> Array:
        return np.asarray((self._codes != code[:, None]).sum(axis=0, dtype=np.int8))


def knob_code(schedule: Schedule) -> Array:
    """A number for each knob. Schedules of different templates differ in all of them."""
    name, *values = schedule.canonical_form
    values = [*values, *[None] * MOST_KNOBS][:MOST_KNOBS]
    return np.array([hash((name, value)) for value in values])
