"""Interleaved races. Two contenders take turns, so that drift in the machine hits both alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

TURN_SECONDS, MOST_RUNS = 0.0002, 15  # of one turn

MARGIN = 0.01  # the least gain that is worth a change
CHANCE = 0.015  # how often an equal may win a race, however long it goes on
BETTER = 0.75  # the share of rounds that a better contender is expected to take
HOPELESS = 0.1  # odds at which a challenger gives up
FEWEST_ROUNDS = math.ceil(math.log(1 / CHANCE, 2 * BETTER))  # of a race that is won
MOST_ROUNDS, LONGEST_SECONDS = 99, 1.5  # end a race that noise keeps from settling

CLEARLY_SLOWER = 1.25  # in every round; timing such a candidate any further is wasted
PRECISION = 0.01  # the standard error that is enough, unless it is surely slower before that
TRIAL_ROUNDS, TRIAL_SECONDS = 31, 0.011  # end a comparison likewise

Contender = Callable[[], float]


@dataclass(frozen=True)
class Race:
    """The times of each round."""

    incumbent: tuple[float, ...]
    challenger: tuple[float, ...]
    disturbed: bool = False  # by other programs

    @property
    def rounds(self) -> dict[str, tuple[float, ...]]:
        """As the log keeps them."""
        return {"incumbent": self.incumbent, "challenger": self.challenger}

    @property
    def ratios(self) -> list[float]:
        return [b / a for a, b in zip(self.incumbent, self.challenger, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def error(self) -> float:
        """About the standard error of `ratio`, as a share of it. One wild round is ignored."""
        ratio = self.ratio
        misses = sorted(abs(math.log(each / ratio)) for each in self.ratios)
        kept = misses[:-1] if len(misses) > 3 else misses
        return 2 * statistics.fmean(kept) / math.sqrt(len(kept))

    @property
    def odds(self) -> float:
        """How much likelier its wins and losses are for a better challenger than for an equal.

        This is Wald's sequential test on the signs: it assumes nothing about the noise, one lucky
        time cannot sway it, and it may be looked at after every round.
        """
        return math.prod(2 * (BETTER if ratio < 1 else 1 - BETTER) for ratio in self.ratios)

    @property
    def won(self) -> bool:
        return self.odds >= 1 / CHANCE and self.ratio < 1 - MARGIN


def turn(run: Contender) -> Contender:
    """The shorter the turns, the better drift cancels. Only a very short run is repeated, and
    then the first, which gets its data back into the caches, does not count.
    """

    def take() -> float:
        first = run()
        if first > TURN_SECONDS:
            return first
        return statistics.median(
            run() for _ in range(min(MOST_RUNS, int(TURN_SECONDS / first / 2) + 1))
        )

    return take


def longest_race(seconds: float) -> float:
    """About how long two contenders can race, if a run takes `seconds`."""
    each_round = 2 * (seconds + TURN_SECONDS)
    return min(MOST_ROUNDS * each_round, max(FEWEST_ROUNDS * each_round, LONGEST_SECONDS))


def run_race(incumbent: Contender, challenger: Contender) -> Race:
    """Goes on until the challenger is clearly better, or clearly not."""
    for race, seconds in _rounds(incumbent, challenger):
        rounds = len(race.incumbent)
        spent = rounds == MOST_ROUNDS or (rounds >= FEWEST_ROUNDS and seconds > LONGEST_SECONDS)
        if spent or not HOPELESS < race.odds < 1 / CHANCE:
            break
    return race


def fixed_race(incumbent: Contender, challenger: Contender, rounds: int) -> Race:
    """For when a loss has to be as certain as a win."""
    return next(race for race, _ in _rounds(incumbent, challenger) if len(race.incumbent) == rounds)


def compare(rival: Contender, candidate: Contender) -> Race:
    """A trial's timing. It goes on until the candidate's place beside its rival is settled."""
    for race, seconds in _rounds(rival, candidate):
        rounds, spent = len(race.incumbent), seconds > TRIAL_SECONDS
        if min(race.ratios) > CLEARLY_SLOWER and (rounds >= 2 or spent):
            break
        settled = race.error < PRECISION or race.ratio * (1 - 2 * race.error) > 1
        if (rounds >= 4 and settled) or (rounds >= 3 and spent) or rounds == TRIAL_ROUNDS:
            break
    return race


def _rounds(first: Contender, second: Contender) -> Iterator[tuple[Race, float]]:
    """The race after each round, and the seconds so far. The lead changes every round."""
    first()  # wakes the threads
    race, start = Race((), ()), time.monotonic()
    while True:
        if len(race.incumbent) % 2:
            b, a = second(), first()
        else:
            a, b = first(), second()
        race = Race((*race.incumbent, a), (*race.challenger, b))
        yield race, time.monotonic() - start
