"""Interleaved races. Two contenders take turns, so that drift in the machine hits both alike."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

MOST_ROUNDS = 21
FEWEST_ROUNDS = 7  # winning fewer, even all of them, could be luck
LONGEST_SECONDS = 1.0  # after the fewest rounds
TURN_SECONDS, MOST_RUNS = 0.0005, 25  # of one turn
LONG_SECONDS = 0.05  # a run this long needs no warming up
MARGIN = 0.01  # the least gain that is worth a change
CHANCE = 0.015  # how often equal contenders may win as many rounds


@dataclass(frozen=True)
class Race:
    """The times of each round."""

    incumbent: tuple[float, ...]
    challenger: tuple[float, ...]

    @property
    def ratio(self) -> float:
        return statistics.median(
            b / a for a, b in zip(self.incumbent, self.challenger, strict=True)
        )

    @property
    def losses(self) -> int:
        return sum(b >= a for a, b in zip(self.incumbent, self.challenger, strict=True))

    @property
    def won(self) -> bool:
        """A sign test: it assumes nothing about the noise, and one lucky time cannot sway it."""
        return _beyond_luck(self.losses, len(self.incumbent)) and self.ratio < 1 - MARGIN


def _beyond_luck(losses: int, rounds: int) -> bool:
    return bool(sum(math.comb(rounds, k) for k in range(losses + 1)) / 2**rounds <= CHANCE)


def turn(run: Callable[[], float]) -> Callable[[], float]:
    """A contender's turn: one run to get its data back into the caches, then those that count."""

    def take() -> float:
        first = run()
        if first > LONG_SECONDS:
            return first
        return statistics.median(
            run() for _ in range(min(MOST_RUNS, int(TURN_SECONDS / first) + 1))
        )

    return take


def longest_race(seconds: float) -> float:
    """About how long two contenders can race, if a run takes `seconds`."""
    each_round = 2 * (2 * seconds + TURN_SECONDS)
    return min(MOST_ROUNDS * each_round, max(FEWEST_ROUNDS * each_round, LONGEST_SECONDS))


def run_race(incumbent: Callable[[], float], challenger: Callable[[], float]) -> Race:
    race, start = Race((), ()), time.monotonic()
    for rounds in range(1, MOST_ROUNDS + 1):
        if rounds % 2:
            a, b = incumbent(), challenger()
        else:
            b, a = challenger(), incumbent()
        race = Race((*race.incumbent, a), (*race.challenger, b))
        hopeless = not _beyond_luck(race.losses, MOST_ROUNDS)
        settled = race.losses == 0 or time.monotonic() - start > LONGEST_SECONDS
        if hopeless or (rounds >= FEWEST_ROUNDS and settled):
            break
    return race
