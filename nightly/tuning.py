"""A nightly job's tuning: every incumbent is measured again, then the targets share the budget."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.targets.target import Target
from tilewright.compiler.platforms import platform_of
from tilewright.compiler.precision.budget import ErrorBudget
from tilewright.compiler.precision.choose import logged_mix, record_for
from tilewright.compiler.precision.options import find_options
from tilewright.compiler.workload import Workload
from tilewright.db.log import TuningLog
from tilewright.db.mixes import MixRecord
from tilewright.errors import explained
from tilewright.formatting import platform_name
from tilewright.graph.task import Task
from tilewright.nightly.job_file import Job, LibrarySpec, flags_to_keys
from tilewright.runtime.samples import Sample
from tilewright.tuner.environment import Environment
from tilewright.tuner.gain import GainEstimate
from tilewright.tuner.job import ModelToTune, TuneJob, tune_workloads
from tilewright.tuner.results import Progress, TuneResult

# What compiling, checking and racing a library is expected to take.
FINISH_SECONDS, FINISH_RUNS, FINISH_BYTES_PER_SECOND = 4, 300, 20e6
SAMPLE_RUNS = 40  # for each sample besides, most of which is the NumPy reference
# What choosing a model's formats is expected to take: for timing them, and for each sample.
CHOOSING_SECONDS, CHOOSING_RUNS = 20, 20
MAX_CHOOSING_SHARE = 0.25  # of a target's turn, for choosing formats again that still hold
REPORT_SECONDS = 3
MAX_RESERVED_SHARE = 0.5  # of the job's time, for finishing the libraries and the report
SHORTEST_SECONDS = 2  # of a search that is worth starting


@dataclass(frozen=True, eq=False)
class LibraryBuild:
    """A requested library, with its target resolved and its model and samples loaded."""

    library_spec: LibrarySpec
    target: Target
    workload: Workload
    samples: Sequence[Sample]
    error_budget: ErrorBudget | None


def by_target(builds: Sequence[LibraryBuild]) -> dict[Target, list[LibraryBuild]]:
    groups = defaultdict(list)
    for build in builds:
        groups[build.target].append(build)
    return groups


class TuningPhase:
    """Tunes for each target in turn. After a failure, libraries are still compiled from the log."""

    def __init__(self, job: Job, errors: list[str], announce: Callable[[str], None]) -> None:
        self.trials = 0
        self._job, self._errors, self._announce = job, errors, announce
        self._seconds: dict[tuple[Target, str], float] = {}  # of each task
        self._tasks: dict[LibraryBuild, Counter[Task]] = {}  # in the formats that it has tonight
        self._older_formats: list[LibraryBuild] = []  # whose formats are from an earlier night

    def run(self, environment: Environment, builds: Sequence[LibraryBuild], started: float) -> None:
        groups = by_target([x for x in builds if x.workload.tasks or x.error_budget])
        with TuningLog(self._job.log) as log:
            earlier = {build: _logged_record(log, build) for build in builds}
        groups = {
            t: working
            for t, group in groups.items()
            if (working := self._remeasure(environment, t, group))
        }
        with TuningLog(self._job.log) as log:
            for build, before in earlier.items():
                record = _logged_record(log, build)
                self._tasks[build] = _tasks_in_formats(build, record)
                if before and record and before.points == record.points:
                    self._older_formats.append(build)
            gains = {target: self._gain(log, group) for target, group in groups.items()}
        reserved = REPORT_SECONDS + sum(map(self._finish_seconds, builds))
        end = started + self._job.seconds - min(reserved, MAX_RESERVED_SHARE * self._job.seconds)
        self._search(environment, groups, gains, end)

    def _remeasure(
        self, environment: Environment, target: Target, group: list[LibraryBuild]
    ) -> list[LibraryBuild]:
        """Measures the incumbents again, and returns the builds for which that worked.

        This also chooses formats for each error budget, unless the log has some that keep it.
        If it fails for several together, each is tried alone, to find those that cause the failure.
        """
        self._announce(f"Measuring the incumbents again for {_platform_name(target)}.")
        if self._tune(environment, target, group, len(group) == 1, trials=0, remeasure=True):
            return group
        singly = group if len(group) > 1 else []
        return [
            build
            for build in singly
            if self._tune(environment, target, [build], True, trials=0, remeasure=True)
        ]

    def _search(
        self,
        environment: Environment,
        groups: Mapping[Target, list[LibraryBuild]],
        gains: Mapping[Target, float],
        end: float,
    ) -> None:
        """Tunes each target for a share of the budget in proportion to its expected gain.

        The least promising target comes first, so that the best gets whatever is left over.
        """
        order, before = sorted(groups, key=gains.__getitem__), self.trials
        for at, target in enumerate(order):
            share = gains[target] / sum(gains[later] for later in order[at:])
            seconds, trials = share * (end - time.monotonic()), self._job.trials
            if trials is not None:
                trials = max(0, round(share * (trials - (self.trials - before))))
            if seconds >= SHORTEST_SECONDS and trials != 0:
                self._announce(f"Tuning for {_platform_name(target)}, for up to {seconds:.0f} s.")
                group = groups[target]
                again = self._formats_to_choose_again(group, seconds)
                self._tune(
                    environment, target, group, True, seconds=seconds, trials=trials, rechoose=again
                )

    def _formats_to_choose_again(
        self, builds: Sequence[LibraryBuild], seconds: float
    ) -> list[LibraryBuild]:
        """The builds whose formats a turn has time to choose again, now that kernels are tuned.

        Choosing cannot be cut short. The builds that matter most are the first to get the time.
        """
        older = [build for build in builds if build in self._older_formats]
        older.sort(key=lambda build: -build.library_spec.weight * self._run_seconds(build))
        chosen, left = [], MAX_CHOOSING_SHARE * seconds
        for build in older:
            runs = CHOOSING_RUNS * len(build.samples)
            if (needed := CHOOSING_SECONDS + runs * self._run_seconds(build)) <= left:
                chosen.append(build)
                left -= needed
        return chosen

    def _tune(
        self,
        environment: Environment,
        target: Target,
        builds: Sequence[LibraryBuild],
        report_error: bool,
        *,
        trials: int | None,
        seconds: float | None = None,
        remeasure: bool = False,
        rechoose: Collection[LibraryBuild] = (),
    ) -> bool:
        """Tunes builds of one target together, and returns whether that worked."""
        job = TuneJob([], self._job.log, time=seconds, trials=trials, remeasure=remeasure)
        wanted = [
            ModelToTune(x.workload, x.library_spec.weight, x.error_budget, x not in rechoose)
            for x in builds
        ]
        before = self.trials

        def count(progress: Progress) -> None:
            self.trials = before + sum(task.trials for task in progress.tasks)

        try:
            with environment.runner(target, self._job.timeout) as runner:
                result = tune_workloads(job, wanted, runner, count)
            if not remeasure and _was_too_busy(result):
                with TuningLog(self._job.log, write=True) as log:
                    where = (platform_of(target), target.machine.description)
                    log.add_busy_run(*where, result.busy_seconds)
        except Exception as error:
            if report_error:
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
            for task, count in self._tasks[build].items():
                gain_estimate = GainEstimate()
                gain_estimate.earlier = log.trial_count(task.id, platform_of(build.target, task))
                seconds = self._seconds.get((build.target, task.id), 0)
                total += build.library_spec.weight * count * seconds * gain_estimate.gain(0)
        return total

    def _finish_seconds(self, build: LibraryBuild) -> float:
        runs = FINISH_RUNS + SAMPLE_RUNS * len(build.samples)
        linking = build.workload.weight_bytes / FINISH_BYTES_PER_SECOND
        return FINISH_SECONDS + runs * self._run_seconds(build) + linking

    def _run_seconds(self, build: LibraryBuild) -> float:
        """The time of a model's tunable layers in float32, which is measured under a budget too."""
        tasks = build.workload.tasks
        return sum(n * self._seconds.get((build.target, t.id), 0) for t, n in tasks.items())


def _logged_record(log: TuningLog, build: LibraryBuild) -> MixRecord | None:
    if build.error_budget is None:
        return None
    records = log.mixes(build.workload.model_id, platform_of(build.target))
    return record_for(records, build.error_budget)


def _tasks_in_formats(build: LibraryBuild, record: MixRecord | None) -> Counter[Task]:
    """The tasks that the search will work on for a build."""
    if record is None or not record.formats:
        return build.workload.tasks
    workload = build.workload.with_alternatives(record.alternatives)
    options, _ = find_options(workload, build.target)
    return workload.with_formats(logged_mix(record, workload, options) or {}).tasks


def _was_too_busy(result: TuneResult) -> bool:
    """Whether a busy machine took most of a search's time, or left it none for a trial."""
    if result.stopped == "time" and not result.trials:
        return result.busy_seconds > 0
    return result.busy_seconds > result.seconds / 2


def _platform_name(target: Target) -> str:
    return platform_name(target.name, target.threads, bool(target.gpu))
