"""The fastest candidates of a task, kept ready for the race inside the whole model."""

from dataclasses import dataclass

from tilewright.compiler.assemble import Built
from tilewright.db.records import Trial

KEPT = 40
WITHIN = 1.25  # times the fastest; a slower one will not win among other neighbours either
DIFFERENT_KNOBS = 3


@dataclass(frozen=True, eq=False)
class Candidate:
    """A schedule that has passed its check, with that trial. Those with the same code are equal."""

    built: Built
    trial: Trial

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self.built.code.hash == other.built.code.hash

    def __hash__(self) -> int:
        return hash(self.built.code.hash)


class TopK:
    """The `KEPT` fastest candidates of a task, ranked by slowdown."""

    def __init__(self) -> None:
        self._ranked: list[tuple[float, Candidate]] = []

    def add(self, candidate: Candidate, slowdown: float) -> None:
        self.remove(candidate)
        self._ranked = sorted([*self._ranked, (slowdown, candidate)], key=lambda pair: pair[0])[
            :KEPT
        ]

    def remove(self, candidate: Candidate) -> None:
        self._ranked = [pair for pair in self._ranked if pair[1] != candidate]

    def varied(self, count: int) -> list[Candidate]:
        """Up to `count` of the fastest candidates, which differ from each other in several knobs.

        Near duplicates would perform alike in the model too.
        """
        chosen: list[Candidate] = []
        for slowdown, candidate in self._ranked:
            if slowdown <= self._ranked[0][0] * WITHIN and all(
                _differ(candidate, e) for e in chosen
            ):
                chosen.append(candidate)
        return chosen[:count]


def _differ(a: Candidate, b: Candidate) -> bool:
    first, second = a.built.schedule.config, b.built.schedule.config
    changed = sum(second.get(knob) != value for knob, value in first.items())
    return changed >= min(DIFFERENT_KNOBS, len(first) // 2) or first.get("threads") != second.get(
        "threads"
    )
