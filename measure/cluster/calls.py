"""What a coordinator has done on a worker. Each errand runs whole on one machine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tilewright.compiler.assemble import Built
from tilewright.graph.task import Task
from tilewright.measure.batch import MeasureRequest, MeasureResult, build_orders
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import OutOfTime, Timing
from tilewright.measure.timing.lock import MachineLock
from tilewright.measure.timing.race import Race
from tilewright.search_space.schedule import Schedule

RemoteCall = Callable[[LocalRunner, MachineLock], Any]


@dataclass(frozen=True)
class Build:
    schedules: Sequence[Schedule]

    def __call__(self, runner: LocalRunner, lock: MachineLock) -> list[Any]:
        return [b.code if isinstance(b, Built) else b for b in runner.build(self.schedules)]


@dataclass(frozen=True)
class EvaluatorCall:
    """One request to the bench, with the machine to itself."""

    task: Task | None
    limit: float
    method: str
    arguments: tuple[object, ...]

    def __call__(self, runner: LocalRunner, lock: MachineLock) -> Any:
        if failure := self.task and runner.prepare(self.task):
            return failure
        with lock.alone(runner.deadline):
            answer = runner.ask(None, self.limit, self.method, *self.arguments)
            # Only this machine can tell whether it is calm enough for a winner.
            if isinstance(answer, Race) and answer.won and runner.is_busy():
                return replace(answer, disturbed=True)
        return answer


@dataclass(frozen=True)
class MeasureBatch:
    """Builds, checks and times a batch, so that it takes one message each way."""

    orders: Sequence[MeasureRequest]

    def __call__(self, runner: LocalRunner, lock: MachineLock) -> list[MeasureResult]:
        deliveries = []
        with suppress(OutOfTime):  # what is finished by then still counts
            built = build_orders(runner, [order.schedules for order in self.orders])
            for order, (builds, building) in zip(self.orders, built, strict=True):
                runner.prepare(order.schedules[0].template.task)
                with lock.alone(runner.deadline):
                    deliveries.append(order.fill(runner, builds, building))
                if len(deliveries[-1].codes) < len(builds):
                    break
        return deliveries


def was_disturbed(answer: object) -> bool:
    if isinstance(answer, list):
        return any(
            was_disturbed(r) for d in answer if isinstance(d, MeasureResult) for r in d.results
        )
    return answer is True or (isinstance(answer, Timing | Race) and answer.disturbed)
