"""Runs and races finished libraries, inside a worker, where a crash costs only that process."""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.measure.timing.contention import ContentionMeter
from tilewright.measure.timing.race import FEWEST_ROUNDS, Contender, Race, fixed_race, turn
from tilewright.runtime.model import Model
from tilewright.runtime.random_inputs import Tensors, run_on_samples
from tilewright.runtime.samples import Calls, run_seeded_calls

LOADS = 3  # where a library lands in memory can move its time by a percent or two
SECONDS, MOST_ROUNDS = 0.7, 60  # of each load
SETTLE_SECONDS = 0.0005  # for the other library's threads to stop spinning
LONG_SECONDS = 0.05  # a run this long needs no warming up


class Unusable(Exception):
    """A library cannot be loaded or run.

    That is the library's fault, so unlike a TilewrightError it does not end the run.
    """


def run_library(library: bytes, inputs: Sequence[Calls]) -> list[list[Tensors]]:
    with _loaded(library) as model:
        return [run_seeded_calls(model, calls) for calls in inputs]


def race_libraries(incumbent: bytes, challenger: bytes, inputs: Sequence[Calls]) -> Race:
    """Races two libraries in `LOADS` equal parts. Each part loads both anew, in swapped order.

    A library's time is the geometric mean of its calls', so that a small size counts like a large.
    """
    parts: list[Race] = []
    rounds, disturbed = 0, False
    for load in range(LOADS):
        with ExitStack() as stack:
            order = -1 if load % 2 else 1
            pair = [stack.enter_context(_loaded(x)) for x in (incumbent, challenger)[::order]]
            first, second = (_contender(model, inputs) for model in pair[::order])
            start = time.perf_counter()
            first(), second()
            affordable = SECONDS / (time.perf_counter() - start)
            rounds = rounds or int(np.clip(affordable, FEWEST_ROUNDS, MOST_ROUNDS))
            waiting = ContentionMeter(pair[0].threads)
            parts.append(fixed_race(first, second, rounds))
            disturbed |= waiting.disturbed()
    incumbents = tuple(seconds for part in parts for seconds in part.incumbent)
    challengers = tuple(seconds for part in parts for seconds in part.challenger)
    return Race(incumbents, challengers, disturbed)


def _contender(model: Model, inputs: Sequence[Calls]) -> Contender:
    inputs = inputs or [[run_on_samples(model)[0]]]

    def run() -> float:
        times = []
        for calls in inputs:
            model.reset()
            for feeds in calls:
                start = time.perf_counter()
                model.run(feeds)
                times.append(time.perf_counter() - start)
        return statistics.geometric_mean(times)

    run()  # the first run touches memory for the first time

    def warm() -> float:
        time.sleep(SETTLE_SECONDS)
        return first if (first := run()) > LONG_SECONDS else turn(run)()

    return warm


@contextmanager
def _loaded(library: bytes) -> Iterator[Model]:
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            (path := Path(folder, "library.so")).write_bytes(library)
            model = Model(path)
        with model:
            yield model
    except TilewrightError as error:
        raise Unusable(str(error).rstrip(".")) from None
