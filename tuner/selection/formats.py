"""The first stage of a run with an error budget: it chooses each kernel's number format.

Every format of every kernel is timed inside the model, on the machine that is tuned for. Errors are
measured here, where the samples are. The tasks of the chosen mix are then tuned like any others.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tilewright.compiler.assemble import Assembler, Built
from tilewright.compiler.choose import kernel_chooser
from tilewright.compiler.platforms import platform_of
from tilewright.compiler.precision.budget import ErrorBudget
from tilewright.compiler.precision.choose import (
    explain_float32,
    layer_formats,
    logged_mix,
    logged_mix_holds,
    open_search,
    record_for,
)
from tilewright.compiler.precision.options import Mix, Options, find_options
from tilewright.compiler.precision.search import MixSearch, Seconds
from tilewright.compiler.workload import Workload
from tilewright.db.log import TuningLog
from tilewright.db.mixes import MixPoint, MixRecord
from tilewright.errors import TilewrightError
from tilewright.graph.rewrites.number_formats import FLOAT32
from tilewright.graph.task import Task
from tilewright.measure.evaluate.model import TimingProgram
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import Failure
from tilewright.measure.requests import ProfileModels, RaceModels
from tilewright.measure.runner import Runner
from tilewright.search_space.space import Space

PROFILE_SECONDS, PROFILE_ROUNDS = 8, 25  # at most
TUNED, UNTUNED, SINGLE = "tuned mix", "untuned mix", "best single format"  # labels of points


@dataclass(frozen=True)
class FormatSelector:
    """Chooses the formats of one model for one budget."""

    workload: Workload  # in float32, with the alternatives that the log has for its regions
    budget: ErrorBudget
    log: TuningLog
    runner: Runner
    monitor: LoadMonitor

    def select(self, keep_logged: bool) -> tuple[Workload, MixRecord]:
        """The model in its formats, and their record for the log.

        With `keep_logged`, nothing is searched for as long as the log's formats keep the budget.
        """
        workload, target = self.workload, self.runner.target
        record = record_for(self.log.mixes(workload.model_id, platform_of(target)), self.budget)
        options, estimates = find_options(workload, target)
        logged = logged_mix(record, workload, options)
        kernel_of = self._kernels(options, logged or {})
        with open_search(workload, target, options, self.budget, kernel_of) as search:
            if record and logged is not None and not logged_mix_holds(search, logged, record):
                logged = None
            if record and logged is not None and keep_logged:
                return workload.with_formats(logged), replace(record, samples=self.budget.digest)
            seconds = self._profile(options, kernel_of)
            single_name, single = search.best_single(seconds)
            named = {UNTUNED: search.best(estimates), f"{SINGLE}: {single_name}": single}
            candidates = [search.best(seconds), *named.values()]
            mix = min(candidates, key=lambda mix: search.seconds_of(mix, seconds))
            explain_float32(search, mix, workload)
            mix = self._race(logged or {}, mix, kernel_of)
            points = _points(search, seconds, {TUNED: mix, **named, FLOAT32: {}})
        narrowed = workload.with_formats(mix)
        return narrowed, MixRecord(
            max_error=self.budget.max_error,
            samples=self.budget.digest,
            alternatives=dict(workload.alternatives),
            graph=workload.graph_id,
            formats=dict(mix),
            model_id=narrowed.model_id,
            layers=layer_formats(narrowed, options),
            task_seconds={task.id: own for task, own in seconds.items()},
            points=points,
        )

    def _kernels(self, options: Options, logged: Mix) -> Callable[[Task], Built]:
        """Builds each tunable task's winner or else its fallback, in the workers."""
        workload, target = self.workload, self.runner.target
        chooser = kernel_chooser(self.log, workload.with_formats(logged), target)
        formatted = (node.task for own in options.values() for node in own.values())
        tasks = [
            t
            for t in dict.fromkeys((*workload.tasks, *formatted))
            if workload.registry.is_tunable(t.op, target.kind)
        ]
        schedules = [
            chooser(task).built.schedule
            if self.log.winner(task.id, platform_of(target, task))
            else Space(task, target, workload.registry).fallback
            for task in tasks
        ]
        builds = dict(zip(tasks, self.runner.build(schedules), strict=True))

        def kernel_of(task: Task) -> Built:
            built = builds.get(task)
            return built if isinstance(built, Built) else chooser(task).built

        return kernel_of

    def _profile(self, options: Options, kernel_of: Callable[[Task], Built]) -> Seconds:
        """Each task's mean time, from versions of the model that take each kernel's next format."""
        if not options:
            return {}
        names = {position: list(own) for position, own in options.items()}
        mixes = [
            {position: own[turn] for position, own in names.items() if 0 < turn < len(own)}
            for turn in range(max(map(len, names.values())))
        ]
        assemblers, programs = zip(*(self._program(mix, kernel_of) for mix in mixes), strict=True)
        profiles = self.runner.call(ProfileModels(programs, PROFILE_SECONDS, PROFILE_ROUNDS))
        if isinstance(profiles, Failure):
            raise TilewrightError(
                f"The number formats of {self.workload.model.name} could not be timed. "
                f"{profiles.kind}: {profiles.text}. Tune without --max-error, and report this."
            )
        seen = defaultdict(list)
        for assembler, profile in zip(assemblers, profiles, strict=True):
            for step, seconds in zip(assembler.steps, profile, strict=True):
                seen[step.task].append(float(seconds))
        return {task: statistics.fmean(own) for task, own in seen.items()}

    def _race(self, incumbent: Mix, challenger: Mix, kernel_of: Callable[[Task], Built]) -> Mix:
        """The faster of two mixes as whole models. On a busy machine, the profile has decided."""
        if incumbent == challenger:
            return incumbent
        request = RaceModels(*(self._program(mix, kernel_of)[1] for mix in (incumbent, challenger)))
        race = self.monitor.undisturbed(functools.partial(self.runner.call, request))
        if race is None:
            return incumbent or challenger
        return challenger if not isinstance(race, Failure) and race.won else incumbent

    def _program(
        self, mix: Mix, kernel_of: Callable[[Task], Built]
    ) -> tuple[Assembler, TimingProgram]:
        narrowed = self.workload.with_formats(mix)
        assembler = Assembler(narrowed, self.runner.target)
        program = assembler.without_weights({task: kernel_of(task) for task in narrowed.tasks})
        return assembler, TimingProgram.of(program)


def _points(search: MixSearch, seconds: Seconds, named: Mapping[str, Mix]) -> tuple[MixPoint, ...]:
    """The named mixes, and then all others that the search has run."""
    points = [
        MixPoint(label, search.seconds_of(mix, seconds), search.worst_error(mix))
        for label, mix in named.items()
    ]
    for mix, error in search.tried():
        if mix not in named.values() and error < math.inf:
            points.append(MixPoint("", search.seconds_of(mix, seconds), error))
    return tuple(points)
