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
from tilewright.compiler.workload import Workload, notices
from tilewright.db.records import Verdict
from tilewright.db.run import Run
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.evaluate.model import Rehearsal
from tilewright.measure.load_monitor import Watch
from tilewright.measure.outcome import Failure, OutOfTime
from tilewright.measure.runner import Measurer, Turns
from tilewright.measure.timing.race import MARGIN, Race, longest_race
from tilewright.tuner.results import TunedModel
from tilewright.tuner.selection.candidates import Entrant
from tilewright.tuner.selection.task import Contest

LEADERS = 4  # of each task, besides its winner and its fallback
SETUP_SECONDS = 0.5
WANTED_RUNS, LEAST_RUNS = 300, 100  # of the model, for all of this stage
UNTIMED_SECONDS, UNTIMED_ROUNDS = 3, 25  # of profiling, when there is no time to fill
ATTEMPTS = 3  # at a race that other programs disturb
BUSY = "the machine was busy"

Cast = Mapping[Task, Entrant]


@dataclass(frozen=True)
class _Final:
    """The races between whole models, by what the standing one was raced against."""

    winners: Cast
    races: dict[str, Race]
    seconds: float = 0.0  # of the winners


@dataclass(frozen=True)
class Finale:
    workload: Workload
    contests: Mapping[Task, Contest]
    target: Target
    run: Run
    pool: Measurer
    lock: Turns
    watch: Watch

    @property
    def possible(self) -> bool:
        """It takes a model of several kernels, with a right schedule for every task."""
        tasks = self.workload.tasks
        ready = all(task in self.contests and self.contests[task].verdict for task in tasks)
        return ready and bool(tasks) and self._steps > 1

    @cached_property
    def _steps(self) -> int:
        return sum(bool(node.inputs) for node in self.workload.graph.nodes)

    @property
    def model_seconds(self) -> float:
        """Of the tasks that are being tuned."""
        counts = self.workload.tasks
        return sum(c.verdict.seconds * counts[t] for t, c in self.contests.items() if c.verdict)

    def seconds_for(self, runs: int) -> float:
        return SETUP_SECONDS + runs * self.model_seconds

    def is_owed(self) -> bool:
        """True if the log's verdict for this model was for code that an upgrade has changed."""
        return any(self.workload.record.id in c.stale_models for c in self._own.values())

    def hold(self, end: float, fill: bool) -> TunedModel | None:
        """Ends by `end`, on the monotonic clock. With `fill`, it uses all the time until then."""
        try:
            with self.lock.alone(self.pool.deadline):
                model_id, calm = self.workload.record.id, self.watch.wait()
                casts = self._casts({task: c.standing(model_id) for task, c in self._own.items()})
                if len(casts) == 1 and not self.is_owed():
                    return None
                outcome = self._race(casts, end, fill) if calm else BUSY
        except OutOfTime:
            outcome = "the time ran out"
        if not isinstance(outcome, str):
            return outcome
        undone = [contest.way_back(self.workload.record.id) for contest in self._own.values()]
        self.run.add_verdicts(list(filter(None, undone)), {"races": []})
        notices.warning(
            f"{self.workload.model.name} could not be raced whole ({outcome}), so it takes only "
            "the new winners that are far ahead. Tune again to race the others."
        )
        return None

    @property
    def _own(self) -> dict[Task, Contest]:
        return {task: self.contests[task] for task in self.workload.tasks}

    def _casts(self, standing: Cast) -> list[Cast]:
        """The standing model first. Each further one gives every task its next candidate."""
        lists = {}
        for task, contest in self._own.items():
            entrants = [contest.fallback, contest.incumbent, *contest.winners.values()]
            entrants = [standing[task], *entrants, *contest.leaders.varied(LEADERS)]
            lists[task] = list(dict.fromkeys(filter(None, entrants)))
        return [
            {task: own[turn if turn < len(own) else 0] for task, own in lists.items()}
            for turn in range(max(map(len, lists.values())))
        ]

    def _race(self, casts: Sequence[Cast], end: float, fill: bool) -> TunedModel | str | None:
        """Text says what went wrong."""
        standing, assembler = casts[0], Assembler(self.workload.graph, self.target)

        def rehearsal(cast: Cast) -> Rehearsal:
            return Rehearsal.of(assembler.hollow({task: e.built for task, e in cast.items()}))

        variants = [rehearsal(cast) for cast in casts]
        left = end - time.monotonic()
        enough = UNTIMED_SECONDS + 2 * longest_race(self.model_seconds)
        limits = (left, math.inf) if fill else (min(left, enough), UNTIMED_ROUNDS)
        profiles = self.pool.profile(variants, *limits)
        if isinstance(profiles, Failure):
            return f"{profiles.kind}: {profiles.text}"
        times = _by_task([step.task for step in assembler.steps], casts, profiles)
        chosen = {task: _fastest(standing[task], times[task]) for task in standing}
        untuned = {task: self.contests[task].fallback or standing[task] for task in standing}
        final = self._final(standing, {"chosen": chosen, "untuned": untuned}, rehearsal)
        if isinstance(final, str):
            return final

        model_id = self.workload.record.id
        verdicts = [
            Verdict(e.trial, times[task][e], times[task].get(untuned[task]), model_id)
            for task, e in final.winners.items()
        ]
        evidence = [{"against": name, **race.rounds} for name, race in final.races.items()]
        self.run.add_verdicts(verdicts, {"races": evidence})
        if not final.races:
            return None
        gain = 1 if final.winners == untuned else list(final.races.values())[-1].ratio
        return TunedModel(self.workload.model.name, final.seconds, final.seconds * gain)

    def _final(
        self, standing: Cast, challengers: Mapping[str, Cast], stage: Callable[[Cast], Rehearsal]
    ) -> _Final | str:
        final = _Final(standing, {})
        for name, challenger in challengers.items():
            if challenger == final.winners:
                continue
            race = self._calm_race(stage(final.winners), stage(challenger))
            if isinstance(race, str):
                return race
            # The untuned model has the benefit of the doubt: any lead is enough.
            ahead = race.won or (name == "untuned" and race.ratio < 1)
            seconds = statistics.median(race.challenger if ahead else race.incumbent)
            final = _Final(
                challenger if ahead else final.winners, {**final.races, name: race}, seconds
            )
        return final

    def _calm_race(self, incumbent: Rehearsal, challenger: Rehearsal) -> Race | str:
        for _ in range(ATTEMPTS):
            race = self.pool.race_models(incumbent, challenger)
            if isinstance(race, Failure):
                return f"{race.kind}: {race.text}"
            if not race.disturbed:
                return race
            if not self.watch.wait():
                break
        return BUSY


def _by_task(
    calls: Sequence[Task], casts: Sequence[Cast], profiles: Sequence[Array]
) -> dict[Task, dict[Entrant, float]]:
    """Each candidate's mean time in the layers that ran it."""
    seen: dict[Task, dict[Entrant, list[float]]] = {task: {} for task in casts[0]}
    for cast, profile in zip(casts, profiles, strict=True):
        for task, seconds in zip(calls, profile, strict=True):
            if task in cast:
                seen[task].setdefault(cast[task], []).append(float(seconds))
    return {task: {e: statistics.fmean(t) for e, t in own.items()} for task, own in seen.items()}


def _fastest(standing: Entrant, times: Mapping[Entrant, float]) -> Entrant:
    best = min(times, key=times.__getitem__)
    return best if times[best] < times[standing] * (1 - MARGIN) else standing
