"""A night's tuning: every incumbent is measured again, and then the targets share the budget."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.targets.target import Target
from tilewright.compiler.workload import Workload, platform_of
from tilewright.db.log import TuningLog
from tilewright.errors import explained
from tilewright.formatting import platform_name
from tilewright.nightly.job_file import Job, LibrarySpec, flags_to_keys
from tilewright.tuner.environment import Environment
from tilewright.tuner.gain import GainEstimate
from tilewright.tuner.job import TuneJob, tune_workloads
from tilewright.tuner.results import Progress, TuneResult

# What compiling, checking and racing a library is expected to take.
FINISH_SECONDS, FINISH_RUNS, FINISH_BYTES_PER_SECOND = 4, 300, 20e6
REPORT_SECONDS = 3
MOST_KEPT_SHARE = 0.5  # of the time, for all that
SHORTEST_SECONDS = 2  # of a search that is worth starting


@dataclass(frozen=True)
class LibraryBuild:
    """A library in the making."""

    library_spec: LibrarySpec
    target: Target
    workload: Workload


def by_target(builds: Sequence[LibraryBuild]) -> dict[Target, list[LibraryBuild]]:
    groups = defaultdict(list)
    for build in builds:
        groups[build.target].append(build)
    return groups


class TuningPhase:
    """Whatever fails here, the libraries are still compiled from what the log has."""

    def __init__(self, job: Job, errors: list[str], tell: Callable[[str], None]) -> None:
        self.trials = 0
        self._job, self._errors, self._tell = job, errors, tell
        self._seconds: dict[tuple[Target, str], float] = {}  # of each task

    def run(self, environment: Environment, builds: Sequence[LibraryBuild], started: float) -> None:
        groups = by_target([build for build in builds if build.workload.tasks])
        groups = {
            t: sound for t, own in groups.items() if (sound := self._remeasure(environment, t, own))
        }
        kept = REPORT_SECONDS + sum(map(self._finish_seconds, builds))
        end = started + self._job.seconds - min(kept, MOST_KEPT_SHARE * self._job.seconds)
        with TuningLog(self._job.log) as log:
            gains = {target: self._gain(log, own) for target, own in groups.items()}
        self._search(environment, groups, gains, end)

    def _remeasure(
        self, environment: Environment, target: Target, own: list[LibraryBuild]
    ) -> list[LibraryBuild]:
        """Returns those for which it worked."""
        self._tell(f"Measuring the incumbents again for {_named(target)}.")
        if self._tune(environment, target, own, len(own) == 1, trials=0, remeasure=True):
            return own
        suspects = own if len(own) > 1 else []
        return [
            p
            for p in suspects
            if self._tune(environment, target, [p], True, trials=0, remeasure=True)
        ]

    def _search(
        self,
        environment: Environment,
        groups: Mapping[Target, list[LibraryBuild]],
        gains: Mapping[Target, float],
        end: float,
    ) -> None:
        """The least promising target comes first, so that the best gets whatever is left over."""
        order, before = sorted(groups, key=gains.__getitem__), self.trials
        for at, target in enumerate(order):
            share = gains[target] / sum(gains[later] for later in order[at:])
            seconds, trials = share * (end - time.monotonic()), self._job.trials
            if trials is not None:
                trials = max(0, round(share * (trials - (self.trials - before))))
            if seconds >= SHORTEST_SECONDS and trials != 0:
                self._tell(f"Tuning for {_named(target)}, for up to {seconds:.0f} s.")
                self._tune(
                    environment, target, groups[target], True, seconds=seconds, trials=trials
                )

    def _tune(
        self,
        environment: Environment,
        target: Target,
        builds: Sequence[LibraryBuild],
        blame: bool,
        *,
        trials: int | None,
        seconds: float | None = None,
        remeasure: bool = False,
    ) -> bool:
        job = TuneJob([], self._job.log, time=seconds, trials=trials, remeasure=remeasure)
        weights: dict[str, float] = defaultdict(float)
        for build in builds:
            weights[build.workload.record.id] += build.library_spec.weight
        workloads = {p.workload.record.id: p.workload for p in builds}
        before = self.trials

        def count(progress: Progress) -> None:
            self.trials = before + sum(task.trials for task in progress.tasks)

        try:
            with environment.runner(target, self._job.timeout) as runner:
                weighted = [(workloads[key], weight) for key, weight in weights.items()]
                result = tune_workloads(job, weighted, runner, count)
            if not remeasure and _was_too_busy(result):
                with TuningLog(self._job.log, write=True) as log:
                    where = (platform_of(target), target.machine.description)
                    log.add_busy_run(*where, result.busy_seconds)
        except Exception as error:
            if blame:
                cause = flags_to_keys(explained(error))
                libraries = ", ".join(build.library_spec.library for build in builds)
                self._errors.append(f"Tuning failed for {libraries}. {cause}")
            return False
        self.trials = before + result.trials
        self._seconds |= {(target, task.id): task.best_seconds or 0 for task in result.tasks}
        return True

    def _gain(self, log: TuningLog, builds: Sequence[LibraryBuild]) -> float:
        """The weighted seconds that one more trial on each task should save."""
        total = math.ulp(0)
        for build in builds:
            for task, count in build.workload.tasks.items():
                gain_estimate = GainEstimate()
                gain_estimate.earlier = log.trial_count(task.id, platform_of(build.target, task))
                seconds = self._seconds.get((build.target, task.id), 0)
                total += build.library_spec.weight * count * seconds * gain_estimate.gain(0)
        return total

    def _finish_seconds(self, build: LibraryBuild) -> float:
        tasks = build.workload.tasks
        seconds = sum(n * self._seconds.get((build.target, t.id), 0) for t, n in tasks.items())
        linking = build.workload.weight_bytes / FINISH_BYTES_PER_SECOND
        return FINISH_SECONDS + FINISH_RUNS * seconds + linking


def _was_too_busy(result: TuneResult) -> bool:
    """Whether a busy machine took most of a search's time, or left it none for a trial."""
    if result.stopped == "time" and not result.trials:
        return result.busy_seconds > 0
    return result.busy_seconds > result.seconds / 2


def _named(target: Target) -> str:
    return platform_name(target.name, target.threads, bool(target.gpu))
