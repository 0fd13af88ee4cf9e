"""Times engines in turns, so that a drift in the machine's speed affects them alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Key = TypeVar("Key")

ROUNDS, ROUND_SECONDS = 9, 0.15
PAUSE_SECONDS = 0.06  # for the threads of the engine before to stop spinning
MIN_CALLS, LONG_ROUND_SECONDS = 5, 1.0  # a round has so many calls, unless they take this long


def take_turns(
    calls: Mapping[Key, Callable[[], object]], rounds: int = ROUNDS, seconds: float = ROUND_SECONDS
) -> dict[Key, float]:
    """The seconds that each call takes: its median in its fastest round."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for key, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            best[key] = min(best[key], _median_seconds(call, seconds))
    return best


def _median_seconds(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    total = 0.0
    while total < seconds or (len(times) < MIN_CALLS and total < LONG_ROUND_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median(times)
