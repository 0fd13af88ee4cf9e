"""A batch of candidates, and what comes of it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from tilewright.codegen.llvm.emit import MachineCode
from tilewright.compiler.assemble import Built
from tilewright.measure.evaluate.base import CacheState
from tilewright.measure.outcome import Failure, OutOfTime, Timing
from tilewright.measure.runner import Runner
from tilewright.search_space.schedule import Schedule


@dataclass(frozen=True)
class MeasureResult:
    """For all of an order's candidates, or the first few if the time ran out."""

    codes: Sequence[MachineCode | Failure]  # without their schedules, which the sender has
    results: Sequence[Timing | Failure]
    seconds: float  # of the machine


@dataclass(frozen=True)
class MeasureRequest:
    """Candidates of one task, for another machine to time against a rival."""

    schedules: Sequence[Schedule]
    cache: CacheState
    rival: Built | None

    def fill(
        self, runner: Runner, builds: Sequence[Built | Failure], building: float
    ) -> MeasureResult:
        start, timed = time.monotonic(), dict[str, Timing | Failure]()
        distinct = list({b.code.hash: b for b in builds if isinstance(b, Built)}.values())
        with suppress(OutOfTime):
            for first in range(0, len(distinct), runner.device_count):
                group = distinct[first : first + runner.device_count]
                results = runner.measure_each(group, self.cache, self.rival)
                for built, result in zip(group, results, strict=True):
                    if isinstance(result, Timing) and result.disturbed:
                        result = runner.retime(built, self.cache, self.rival)
                    timed[built.code.hash] = result
        done = list(takewhile(lambda b: isinstance(b, Failure) or b.code.hash in timed, builds))
        return MeasureResult(
            [b.code if isinstance(b, Built) else b for b in done],
            [timed[b.code.hash] if isinstance(b, Built) else b for b in done],
            building + time.monotonic() - start,
        )


def build_orders(
    runner: Runner, orders: Sequence[Sequence[Schedule]]
) -> list[tuple[list[Built | Failure], float]]:
    """Builds all at once. Each order gets its share of the time, by the size of its code."""
    start = time.monotonic()
    builds = runner.build([schedule for order in orders for schedule in order])
    sizes = [len(b.code.objects[0][1]) if isinstance(b, Built) else 1 for b in builds]
    seconds_per_byte, first, shares = (time.monotonic() - start) / sum(sizes), 0, []
    for order in orders:
        own = slice(first, first + len(order))
        shares.append((builds[own], seconds_per_byte * sum(sizes[own])))
        first = own.stop
    return shares


def rejoined(
    schedules: Sequence[Schedule], codes: Sequence[MachineCode | Failure]
) -> list[Built | Failure]:
    return [
        code if isinstance(code, Failure) else Built(schedule, code)
        for schedule, code in zip(schedules, codes, strict=True)
    ]
