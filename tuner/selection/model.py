"""The last stage of a run: the fastest candidates of each task race inside the whole model.

A kernel's time depends on its neighbours: on what they leave in the caches, and in which core's.
So several variants of the model are profiled in turns, the fastest candidate of each task is put
into one model, and that races the model that `compile` would give now. The winner races the
untuned model as well.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.compiler.assemble import Assembler
from tilewright.compiler.workload import Workload
from tilewright.db.records import Verdict
from tilewright.db.run import Run
from tilewright.graph.task import Task
from tilewright.measure.evaluate.model import TimingProgram
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import Failure, OutOfTime
from tilewright.measure.requests import ProfileModels, RaceModels
from tilewright.measure.runner import Runner
from tilewright.measure.timing.race import MARGIN, Race, longest_race
from tilewright.notices import notices
from tilewright.tuner.results import TunedModel
from tilewright.tuner.selection.candidates import Candidate
from tilewright.tuner.selection.task import TaskSelector

EXTRA_CANDIDATES = 4  # of each task, besides its winners and its fallback
SETUP_SECONDS = 0.5
WANTED_RUNS, LEAST_RUNS = 300, 100  # of the model, for all of this stage
UNTIMED_SECONDS, UNTIMED_ROUNDS = 3, 25  # of profiling, when there is no time to fill

Assignment = Mapping[Task, Candidate]  # a variant of the model
Times = dict[Task, dict[Candidate, float]]


class _NotRaced(Exception):
    """The model could not be raced. The message says why."""


@dataclass(frozen=True)
class ModelSelector:
    """Chooses a candidate for each task of one model, and writes verdicts for that model alone."""

    workload: Workload
    selectors: Mapping[Task, TaskSelector]  # of all the run's tasks
    log_run: Run
    runner: Runner
    monitor: LoadMonitor

    @property
    def possible(self) -> bool:
        """Whether the model has several kernels, and a verdict for every one of its tasks."""
        tasks = self.workload.tasks
        ready = all(task in self.selectors and self.selectors[task].verdict for task in tasks)
        return ready and bool(tasks) and self._kernel_count > 1

    @property
    def model_seconds(self) -> float:
        """The time of the model's layers whose tasks are being tuned."""
        counts = self.workload.tasks
        return sum(s.verdict.seconds * counts[t] for t, s in self.selectors.items() if s.verdict)

    def seconds_for(self, runs: int) -> float:
        return SETUP_SECONDS + runs * self.model_seconds

    def has_stale_verdict(self) -> bool:
        """Whether the log's verdict for this model was for code that an upgrade has changed."""
        return any(self._model_id in s.stale_models for s in self._own_selectors.values())

    def run(self, end: float, fill: bool) -> TunedModel | None:
        """Races the model, and ends by `end`. With `fill`, it uses all the time until then."""
        try:
            idle, assignments = self.monitor.wait(), self._assignments()
            if len(assignments) == 1 and not self.has_stale_verdict():
                return None
            if not idle:
                raise _NotRaced("the machine was busy")
            return self._select(assignments[0], self._profile(assignments, end, fill))
        except (OutOfTime, _NotRaced) as error:
            cause = "the time ran out" if isinstance(error, OutOfTime) else error
            undone = [s.rollback_verdict(self._model_id) for s in self._own_selectors.values()]
            self.log_run.add_verdicts(list(filter(None, undone)), {"races": []})
            notices.warning(
                f"{self.workload.model.name} could not be raced whole ({cause}), so it takes only "
                "the new winners that are far ahead. Tune again to race the others."
            )
            return None

    @property
    def _model_id(self) -> str:
        return self.workload.record.id

    @property
    def _own_selectors(self) -> dict[Task, TaskSelector]:
        return {task: self.selectors[task] for task in self.workload.tasks}

    @cached_property
    def _kernel_count(self) -> int:
        return sum(bool(node.inputs) for node in self.workload.graph.nodes)

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.workload.graph, self.runner.target)

    def _program(self, assignment: Assignment) -> TimingProgram:
        builds = {task: candidate.built for task, candidate in assignment.items()}
        return TimingProgram.of(self._assembler.without_weights(builds))

    def _assignments(self) -> list[Assignment]:
        """The variants to profile: the current model, then each task's next candidate in turn."""
        lists = {}
        for task, selector in self._own_selectors.items():
            candidates = [selector.current_for(self._model_id), selector.fallback]
            candidates += [selector.incumbent, *selector.earlier.values()]
            candidates += selector.fastest.varied(EXTRA_CANDIDATES)
            lists[task] = list(dict.fromkeys(filter(None, candidates)))
        return [
            {task: own[turn if turn < len(own) else 0] for task, own in lists.items()}
            for turn in range(max(map(len, lists.values())))
        ]

    def _profile(self, assignments: Sequence[Assignment], end: float, fill: bool) -> Times:
        """Each candidate's mean time in the layers that ran it."""
        variants = list(map(self._program, assignments))
        left = end - self.runner.now()
        enough = UNTIMED_SECONDS + 2 * longest_race(self.model_seconds)
        limits = (left, math.inf) if fill else (min(left, enough), UNTIMED_ROUNDS)
        profiles = self.runner.call(ProfileModels(variants, *limits))
        if isinstance(profiles, Failure):
            raise _NotRaced(f"{profiles.kind}: {profiles.text}")
        seen: dict[Task, dict[Candidate, list[float]]] = {task: {} for task in assignments[0]}
        for assignment, profile in zip(assignments, profiles, strict=True):
            for step, seconds in zip(self._assembler.steps, profile, strict=True):
                if step.task in assignment:
                    seen[step.task].setdefault(assignment[step.task], []).append(float(seconds))
        return {
            task: {c: statistics.fmean(t) for c, t in own.items()} for task, own in seen.items()
        }

    def _select(self, current: Assignment, times: Times) -> TunedModel | None:
        """Races the current model against the profile's choice, then against the untuned one."""
        chosen = {task: _fastest(current[task], times[task]) for task in current}
        untuned = {task: self.selectors[task].fallback or current[task] for task in current}
        winner, evidence, result = current, [], None
        for name, challenger in {"chosen": chosen, "untuned": untuned}.items():
            if challenger == winner:
                continue
            race = self._race(winner, challenger)
            evidence.append({"against": name, **race.rounds})
            # The untuned model has the benefit of the doubt: any lead is enough.
            ahead = race.won or (name == "untuned" and race.ratio < 1)
            winner = challenger if ahead else winner
            seconds = statistics.median(race.challenger if ahead else race.incumbent)
            gain = 1 if winner == untuned else race.ratio
            result = TunedModel(self.workload.model.name, seconds, seconds * gain)
        verdicts = [
            Verdict(c.trial, times[task][c], times[task].get(untuned[task]), self._model_id)
            for task, c in winner.items()
        ]
        self.log_run.add_verdicts(verdicts, {"races": evidence})
        return result

    def _race(self, incumbent: Assignment, challenger: Assignment) -> Race:
        request = RaceModels(self._program(incumbent), self._program(challenger))
        race = self.monitor.undisturbed(lambda: self.runner.call(request))
        if race is None:
            raise _NotRaced("the machine was busy")
        if isinstance(race, Failure):
            raise _NotRaced(f"{race.kind}: {race.text}")
        return race


def _fastest(current: Candidate, times: Mapping[Candidate, float]) -> Candidate:
    """The fastest candidate, or the current one if that is within the margin of it."""
    best = min(times, key=times.__getitem__)
    return best if times[best] < times[current] * (1 - MARGIN) else current
