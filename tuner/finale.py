"""The last stage of a run: the leading candidates race inside the whole model.

A kernel's time depends on its neighbours: on what they leave in the caches, and in which core's.
So several variants of the model are profiled in turns, the fastest candidate of each task is put
into one model, and that races the model that `compile` would give now. The winner races the
untuned model as well.
"""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from tilewright.compiler.assemble import Assembler
from tilewright.compiler.workload import Workload, notices
from tilewright.db.log import Run
from tilewright.db.records import Verdict
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.measure.lock import MachineLock
from tilewright.measure.outcome import Failure
from tilewright.measure.pool import Pool
from tilewright.measure.race import MARGIN, longest_race
from tilewright.measure.rehearsal import Rehearsal
from tilewright.tuner.leaders import Entrant
from tilewright.tuner.report import TunedModel
from tilewright.tuner.task_search import TaskSearch

LEADERS = 4  # of each task, besides its winner and its fallback
SETUP_SECONDS = 0.5
WANTED_RUNS, LEAST_RUNS = 300, 100  # of the model, for all of this stage
UNTIMED_SECONDS, UNTIMED_ROUNDS = 3, 25  # of profiling, when there is no time to fill

Cast = Mapping[Task, Entrant]


@dataclass(frozen=True)
class Finale:
    workload: Workload
    searches: Mapping[Task, TaskSearch]
    run: Run
    pool: Pool
    lock: MachineLock

    @property
    def possible(self) -> bool:
        """It takes a model of several kernels, with a right schedule for every task."""
        tasks, steps = self.workload.tasks, [n for n in self.workload.graph.nodes if n.inputs]
        ready = all(task in self.searches and self.searches[task].verdict for task in tasks)
        return ready and bool(tasks) and len(steps) > 1

    def seconds_for(self, runs: int) -> float:
        verdicts = [(self.searches[task].verdict, n) for task, n in self.workload.tasks.items()]
        return SETUP_SECONDS + runs * sum(v.seconds * count for v, count in verdicts if v)

    def is_owed(self) -> bool:
        """True if the log's verdict for this model was for code that an upgrade has changed."""
        return any(self.workload.record.id in s.stale_models for s in self._own.values())

    def hold(self, end: float, fill: bool) -> TunedModel | None:
        """Ends by `end`, on the monotonic clock. With `fill`, it uses all the time until then."""
        with self.lock.alone(self.pool.deadline):
            model_id = self.workload.record.id
            casts = self._casts({task: s.standing(model_id) for task, s in self._own.items()})
            outcome = self._race(casts, end, fill) if len(casts) > 1 or self.is_owed() else None
        if not isinstance(outcome, Failure):
            return outcome
        notices.warning(
            f"{self.workload.model.name} could not be run whole ({outcome.kind}: {outcome.text}), "
            "so each task keeps the winner that it had."
        )
        return None

    @property
    def _own(self) -> dict[Task, TaskSearch]:
        return {task: self.searches[task] for task in self.workload.tasks}

    def _casts(self, standing: Cast) -> list[Cast]:
        """The standing model first. Each further one gives every task its next candidate."""
        lists = {}
        for task, search in self._own.items():
            entrants = [search.fallback, search.incumbent, *search.winners.values()]
            entrants = [standing[task], *entrants, *search.leaders.varied(LEADERS)]
            lists[task] = list(dict.fromkeys(filter(None, entrants)))
        return [
            {task: own[turn if turn < len(own) else 0] for task, own in lists.items()}
            for turn in range(max(map(len, lists.values())))
        ]

    def _race(self, casts: Sequence[Cast], end: float, fill: bool) -> TunedModel | Failure | None:
        standing = casts[0]
        assembler = Assembler(self.workload.graph, self.searches[next(iter(standing))].space.target)

        def rehearsal(cast: Cast) -> Rehearsal:
            return Rehearsal.of(assembler.hollow({task: e.built for task, e in cast.items()}))

        variants = [rehearsal(cast) for cast in casts]
        left = end - time.monotonic() - 2 * longest_race(self.seconds_for(1) - SETUP_SECONDS)
        limits = (left, math.inf) if fill else (min(left, UNTIMED_SECONDS), UNTIMED_ROUNDS)
        profiles = self.pool.profile(variants, *limits)
        if isinstance(profiles, Failure):
            return profiles
        times = _by_task([step.task for step in assembler.steps], casts, profiles)
        chosen = {task: _fastest(standing[task], times[task]) for task in standing}
        untuned = {task: self.searches[task].fallback or standing[task] for task in standing}
        winners, races = standing, {}
        for name, challenger in (("chosen", chosen), ("untuned", untuned)):
            if challenger != winners:
                race = self.pool.race_models(rehearsal(winners), rehearsal(challenger))
                if isinstance(race, Failure):
                    return race
                # The untuned model has the benefit of the doubt: any lead is enough.
                ahead = race.won or (name == "untuned" and race.ratio < 1)
                winners, races[name] = challenger if ahead else winners, race

        verdicts = [
            Verdict(
                e.trial, times[task][e], times[task].get(untuned[task]), self.workload.record.id
            )
            for task, e in winners.items()
        ]
        evidence = [{"against": name, **asdict(race)} for name, race in races.items()]
        self.run.add_verdicts(verdicts, {"races": evidence})
        if not races:
            return None
        last = races.get("untuned") or races["chosen"]
        seconds = statistics.median(last.challenger if ahead else last.incumbent)
        gain = 1 if winners == untuned else last.ratio
        return TunedModel(self.workload.model.name, seconds, seconds * gain)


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
