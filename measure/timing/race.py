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
TRIAL_ROUNDS, TRIAL_SECONDS = 31, 0.011  # limits for a trial that noise keeps from settling

Contender = Callable[[], float]


@dataclass(frozen=True)
class Race:
    """The times of the incumbent and the challenger in each round, and their statistics."""

    incumbent: tuple[float, ...]
    challenger: tuple[float, ...]
    disturbed: bool = False  # by other programs

    @property
    def rounds(self) -> dict[str, tuple[float, ...]]:
        """The times of both contenders, in the form that the log stores."""
        return {"incumbent": self.incumbent, "challenger": self.challenger}

    @property
    def ratios(self) -> list[float]:
        """The challenger's time over the incumbent's, for each round."""
        return [b / a for a, b in zip(self.incumbent, self.challenger, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def error(self) -> float:
        """The approximate relative standard error of `ratio`.

        With more than three rounds, the worst outlier is ignored.
        """
        ratio = self.ratio
        misses = sorted(abs(math.log(each / ratio)) for each in self.ratios)
        kept = misses[:-1] if len(misses) > 3 else misses
        return 2 * statistics.fmean(kept) / math.sqrt(len(kept))

    @property
    def odds(self) -> float:
        """The likelihood ratio of the wins and losses: a better challenger against an equal.

        This is Wald's sequential test on the signs. It assumes nothing about the noise, one lucky
        time cannot sway it, and it may be evaluated after every round.
        """
        return math.prod(2 * (BETTER if ratio < 1 else 1 - BETTER) for ratio in self.ratios)

    @property
    def won(self) -> bool:
        return self.odds >= 1 / CHANCE and self.ratio < 1 - MARGIN


def turn(run: Contender) -> Contender:
    """Wraps a timed run as one turn of a race.

    The shorter the turns, the better drift cancels, so only a very short run is repeated. The
    turn's time is then the median, without the first run, which gets the data back into the caches.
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
    """Races until the challenger is clearly better or clearly not, or a limit is reached."""
    for race, seconds in _rounds(incumbent, challenger):
        rounds = len(race.incumbent)
        spent = rounds == MOST_ROUNDS or (rounds >= FEWEST_ROUNDS and seconds > LONGEST_SECONDS)
        if spent or not HOPELESS < race.odds < 1 / CHANCE:
            break
    return race


def fixed_race(incumbent: Contender, challenger: Contender, rounds: int) -> Race:
    """Races for a fixed number of rounds, for when a loss must be as certain as a win."""
    return next(race for race, _ in _rounds(incumbent, challenger) if len(race.incumbent) == rounds)


def compare(baseline: Contender, candidate: Contender) -> Race:
    """Times a trial's candidate against its baseline.

    It goes on until their ratio is settled, or the rounds or the time for a trial run out.
    """
    for race, seconds in _rounds(baseline, candidate):
        rounds, spent = len(race.incumbent), seconds > TRIAL_SECONDS
        if min(race.ratios) > CLEARLY_SLOWER and (rounds >= 2 or spent):
            break
        settled = race.error < PRECISION or race.ratio * (1 - 2 * race.error) > 1
        if (rounds >= 4 and settled) or (rounds >= 3 and spent) or rounds == TRIAL_ROUNDS:
            break
    return race


def _rounds(first: Contender, second: Contender) -> Iterator[tuple[Race, float]]:
    """Yields the race after each round, with the seconds so far.

    The contenders alternate in going first.
    """
    first()  # wakes the threads
    race, start = Race((), ()), time.monotonic()
    while True:
        if len(race.incumbent) % 2:
            b, a = second(), first()
        else:
            a, b = first(), second()
        race = Race((*race.incumbent, a), (*race.challenger, b))
        yield race, time.monotonic() - start
