"""The calls that a coordinator sends to a Dask worker. Each runs whole on one machine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from tilewright.codegen.llvm.emit import MachineCode
from tilewright.compiler.assemble import Built
from tilewright.measure.batch import MeasureRequest, MeasureResult
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.requests import Answer, Request
from tilewright.measure.runner import Runner
from tilewright.measure.timing.race import Race
from tilewright.search_space.schedule import Schedule


class RemoteCall(ABC, Generic[Answer]):
    """A call of a method of the runner that the remote machine has."""

    @abstractmethod
    def run(self, runner: Runner) -> Answer: ...


@dataclass(frozen=True)
class BuildCall(RemoteCall[list[MachineCode | Failure]]):
    """A remote `Runner.build`. The answer omits the schedules, which the coordinator has."""

    schedules: Sequence[Schedule]

    def run(self, runner: Runner) -> list[MachineCode | Failure]:
        return [b.code if isinstance(b, Built) else b for b in runner.build(self.schedules)]


@dataclass(frozen=True)
class RequestCall(RemoteCall[Answer | Failure]):
    """A remote `Runner.call`."""

    request: Request[Answer]

    def run(self, runner: Runner) -> Answer | Failure:
        return runner.call(self.request)


@dataclass(frozen=True)
class BatchCall(RemoteCall[list[MeasureResult]]):
    """A remote `Runner.measure_batch`, with all of its results in one answer."""

    requests: Sequence[MeasureRequest]

    def run(self, runner: Runner) -> list[MeasureResult]:
        return [result for group in runner.measure_batch(self.requests) for result in group]


def was_disturbed(answer: object) -> bool:
    """Whether the answer to a call shows a sign of other programs."""
    if isinstance(answer, list):
        return any(was_disturbed(r.outcome) for r in answer if isinstance(r, MeasureResult))
    return answer is True or (isinstance(answer, Timing | Race) and answer.disturbed)
