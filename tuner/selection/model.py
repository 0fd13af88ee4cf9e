"""The last stage of a run: the leading candidates race inside the whole model.

A kernel's time depends on its neighbours: on what they leave in the caches, and in which core's.
So several variants of the model are profiled in turns, the fastest candidate of each task is put
into one model, and that races the model that `compile` would give now. The winner races the
untuned model as well.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.workload import Workload
from tilewright.db.records import Verdict
from tilewright.db.run import Run
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.evaluate.model import TimingProgram
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import Failure, OutOfTime
from tilewright.measure.runner import Runner, TimingLock
from tilewright.measure.timing.race import MARGIN, Race, longest_race
from tilewright.notices import notices
from tilewright.tuner.results import TunedModel
from tilewright.tuner.selection.candidates import Candidate
from tilewright.tuner.selection.task import TaskSelector

LEADERS = 4  # of each task, besides its winner and its fallback
SETUP_SECONDS = 0.5
WANTED_RUNS, LEAST_RUNS = 300, 100  # of the model, for all of this stage
UNTIMED_SECONDS, UNTIMED_ROUNDS = 3, 25  # of profiling, when there is no time to fill
ATTEMPTS = 3  # at a race that other programs disturb
BUSY = "the machine was busy"

Assignment = Mapping[Task, Candidate]


@dataclass(frozen=True)
class _Outcome:
    """The races between whole models, by what the standing one was raced against."""

    winners: Assignment
    races: dict[str, Race]
    seconds: float = 0.0  # of the winners


@dataclass(frozen=True)
class ModelSelector:
    workload: Workload
    selectors: Mapping[Task, TaskSelector]
    target: Target
    log_run: Run
    runner: Runner
    lock: TimingLock
    monitor: LoadMonitor

    @property
    def possible(self) -> bool:
        """It takes a model of several kernels, with a right schedule for every task."""
        tasks = self.workload.tasks
        ready = all(task in self.selectors and self.selectors[task].verdict for task in tasks)
        return ready and bool(tasks) and self._steps > 1

    @cached_property
    def _steps(self) -> int:
        return sum(bool(node.inputs) for node in self.workload.graph.nodes)

    @property
    def model_seconds(self) -> float:
        """Of the tasks that are being tuned."""
        counts = self.workload.tasks
        return sum(c.verdict.seconds * counts[t] for t, c in self.selectors.items() if c.verdict)

    def seconds_for(self, runs: int) -> float:
        return SETUP_SECONDS + runs * self.model_seconds

    def has_stale_verdict(self) -> bool:
        """True if the log's verdict for this model was for code that an upgrade has changed."""
        return any(self.workload.record.id in c.stale_models for c in self._own.values())

    def run(self, end: float, fill: bool) -> TunedModel | None:
        """Ends by `end`, on the monotonic clock. With `fill`, it uses all the time until then."""
        try:
            with self.lock.alone(self.runner.deadline):
                model_id, calm = self.workload.record.id, self.monitor.wait()
                assignments = self._assignments(
                    {task: c.current(model_id) for task, c in self._own.items()}
                )
                if len(assignments) == 1 and not self.has_stale_verdict():
                    return None
                outcome = self._race(assignments, end, fill) if calm else BUSY
        except OutOfTime:
            outcome = "the time ran out"
        if not isinstance(outcome, str):
            return outcome
        undone = [
            selector.rollback_verdict(self.workload.record.id) for selector in self._own.values()
        ]
        self.log_run.add_verdicts(list(filter(None, undone)), {"races": []})
        notices.warning(
            f"{self.workload.model.name} could not be raced whole ({outcome}), so it takes only "
            "the new winners that are far ahead. Tune again to race the others."
        )
        return None

    @property
    def _own(self) -> dict[Task, TaskSelector]:
        return {task: self.selectors[task] for task in self.workload.tasks}

    def _assignments(self, current: Assignment) -> list[Assignment]:
        """The standing model first. Each further one gives every task its next candidate."""
        lists = {}
        for task, selector in self._own.items():
            candidates = [selector.fallback, selector.incumbent, *selector.winners.values()]
            candidates = [current[task], *candidates, *selector.leaders.varied(LEADERS)]
            lists[task] = list(dict.fromkeys(filter(None, candidates)))
        return [
            {task: own[turn if turn < len(own) else 0] for task, own in lists.items()}
            for turn in range(max(map(len, lists.values())))
        ]

    def _race(
        self, assignments: Sequence[Assignment], end: float, fill: bool
    ) -> TunedModel | str | None:
        """Text says what went wrong."""
        current, assembler = assignments[0], Assembler(self.workload.graph, self.target)

        def timing_program(assignment: Assignment) -> TimingProgram:
            return TimingProgram.of(
                assembler.without_weights({task: e.built for task, e in assignment.items()})
            )

        variants = [timing_program(assignment) for assignment in assignments]
        left = end - time.monotonic()
        enough = UNTIMED_SECONDS + 2 * longest_race(self.model_seconds)
        limits = (left, math.inf) if fill else (min(left, enough), UNTIMED_ROUNDS)
        profiles = self.runner.profile(variants, *limits)
        if isinstance(profiles, Failure):
            return f"{profiles.kind}: {profiles.text}"
        times = _by_task([step.task for step in assembler.steps], assignments, profiles)
        chosen = {task: _fastest(current[task], times[task]) for task in current}
        untuned = {task: self.selectors[task].fallback or current[task] for task in current}
        final = self._final(current, {"chosen": chosen, "untuned": untuned}, timing_program)
        if isinstance(final, str):
            return final

        model_id = self.workload.record.id
        verdicts = [
            Verdict(e.trial, times[task][e], times[task].get(untuned[task]), model_id)
            for task, e in final.winners.items()
        ]
        evidence = [{"against": name, **race.rounds} for name, race in final.races.items()]
        self.log_run.add_verdicts(verdicts, {"races": evidence})
        if not final.races:
            return None
        gain = 1 if final.winners == untuned else list(final.races.values())[-1].ratio
        return TunedModel(self.workload.model.name, final.seconds, final.seconds * gain)

    def _final(
        self,
        current: Assignment,
        challengers: Mapping[str, Assignment],
        stage: Callable[[Assignment], TimingProgram],
    ) -> _Outcome | str:
        final = _Outcome(current, {})
        for name, challenger in challengers.items():
            if challenger == final.winners:
                continue
            race = self._calm_race(stage(final.winners), stage(challenger))
            if isinstance(race, str):
                return race
            # The untuned model has the benefit of the doubt: any lead is enough.
            ahead = race.won or (name == "untuned" and race.ratio < 1)
            seconds = statistics.median(race.challenger if ahead else race.incumbent)
            final = _Outcome(
                challenger if ahead else final.winners, {**final.races, name: race}, seconds
            )
        return final

    def _calm_race(self, incumbent: TimingProgram, challenger: TimingProgram) -> Race | str:
        for _ in range(ATTEMPTS):
            race = self.runner.race_models(incumbent, challenger)
            if isinstance(race, Failure):
                return f"{race.kind}: {race.text}"
            if not race.disturbed:
                return race
            if not self.monitor.wait():
                break
        return BUSY


def _by_task(
    calls: Sequence[Task], assignments: Sequence[Assignment], profiles: Sequence[Array]
) -> dict[Task, dict[Candidate, float]]:
    """Each candidate's mean time in the layers that ran it."""
    seen: dict[Task, dict[Candidate, list[float]]] = {task: {} for task in assignments[0]}
    for assignment, profile in zip(assignments, profiles, strict=True):
        for task, seconds in zip(calls, profile, strict=True):
            if task in assignment:
                seen[task].setdefault(assignment[task], []).append(float(seconds))
    return {task: {e: statistics.fmean(t) for e, t in own.items()} for task, own in seen.items()}


def _fastest(current: Candidate, times: Mapping[Candidate, float]) -> Candidate:
    best = min(times, key=times.__getitem__)
    return best if times[best] < times[current] * (1 - MARGIN) else current
