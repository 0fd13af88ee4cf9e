"""A runner with scripted times and a scripted clock, for testing what the search decides."""

import functools
import time
import zlib
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from tilewright.codegen.llvm.emit import Launch, MachineCode, object_file
from tilewright.compiler.assemble import Built
from tilewright.measure import requests
from tilewright.measure.outcome import Failure, OutOfTime, Timing
from tilewright.measure.runner import Runner
from tilewright.measure.timing.race import FEWEST_ROUNDS, Race

BUILD_SECONDS, CALL_SECONDS = 0.03, 0.01  # on the scripted clock
GENERIC_SECONDS = 1e-6  # of a kernel that is not tuned
_emit = functools.lru_cache(2000)(object_file)


def usual_seconds(schedule):
    """A planted template says how slow it is. Any other gets a time that follows from its knobs."""
    template = schedule.template
    if hasattr(template, "delay"):
        return 1e-6 + 5e-9 * template.delay(schedule.config)
    luck = zlib.crc32(repr(schedule.canonical_form).encode()) / 2**32
    return (1e-6 + template.task.multiplies * 1e-10) * (1 + luck)


class FakeMachine:
    """What a test scripts. It lasts over all the runs of that test."""

    def __init__(self):
        self.seconds = usual_seconds  # of a schedule by itself
        self.seconds_in_model = usual_seconds
        self.busy = lambda: False
        self.failure = lambda request: None  # what a request gets in place of its answer
        self.generates_code = True  # False is faster, but gives logs that `compile` finds stale
        self.requests = []
        self.elapsed = 0.0  # over all runs


class FakeRunner(Runner):
    def __init__(self, machine, target, timeout):
        super().__init__(target, timeout, builders=2, device_count=1)
        self._machine, self._schedules = machine, {}
        self._origin = time.monotonic() - machine.elapsed

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def working(self):
        return nullcontext()

    def now(self):
        return self._origin + self._machine.elapsed

    def sleep(self, seconds):
        self._machine.elapsed += min(seconds, max(0, self.deadline - self.now()))
        if self.now() >= self.deadline:
            raise OutOfTime

    def build(self, schedules):
        self.sleep(BUILD_SECONDS * len(schedules) / self.builders)
        builds = [Built(schedule, self._code(schedule)) for schedule in schedules]
        self._schedules |= {built.code.hash: built.schedule for built in builds}
        return builds

    def call(self, request):
        self._machine.requests.append(request)
        self.sleep(CALL_SECONDS)
        answer = self._machine.failure(request) or self._answer(request)
        if isinstance(answer, Timing | Race):
            return replace(answer, disturbed=self._machine.busy())
        return answer

    def _code(self, schedule):
        if self._machine.generates_code:
            return schedule.build(_emit)
        text = repr((schedule.template.task.id, schedule.canonical_form)).encode()
        return MachineCode((("fake", text),), (Launch("fake", 1, 1),), 0, 0)

    def _answer(self, request):
        seconds = self._machine.seconds
        match request:
            case requests.TimeKernel(built, _, baseline):
                own = seconds(built.schedule)
                return self._planted(built) or Timing(
                    (own,) * 4, baseline and own / seconds(baseline.schedule)
                )
            case requests.RaceKernels(incumbent, challenger):
                return _race(seconds(incumbent.schedule), seconds(challenger.schedule))
            case requests.ProfileModels(variants):
                return list(map(self._profile, variants))
            case requests.RaceModels(incumbent, challenger):
                return _race(self._profile(incumbent).sum(), self._profile(challenger).sum())
            case requests.IsBusy():
                return self._machine.busy()
            case requests.MeasurePeak():
                return 1e11
        return request.run(None)  # a finished library runs for real, in this process

    def _planted(self, built):
        """The failure that a real worker would find in a planted template."""
        kind = getattr(built.schedule.template, "failure_kind", lambda _: None)(
            built.schedule.config
        )
        if kind == "run_timeout":
            self.sleep(self.timeout)
        return kind and Failure(kind, "planted")

    def _profile(self, program):
        schedules = (self._schedules.get(call.code.hash) for call in program.calls)
        return np.array(
            [self._machine.seconds_in_model(s) if s else GENERIC_SECONDS for s in schedules]
        )


def _race(incumbent, challenger):
    return Race((float(incumbent),) * FEWEST_ROUNDS, (float(challenger),) * FEWEST_ROUNDS)
