"""The loop of a run: every fallback first, then batches, then whole models."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.compiler.workload import notices
from tilewright.measure.batch import build_orders
from tilewright.measure.cluster.runner import ClusterPool
from tilewright.measure.load_monitor import Watch
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.runner import Measurer, Turns
from tilewright.tuner.budget import Budget
from tilewright.tuner.results import Progress, TunedModel
from tilewright.tuner.scheduling.pipeline import Lanes
from tilewright.tuner.scheduling.task_scheduler import Allotment, Batch
from tilewright.tuner.selection.model import LEAST_RUNS, WANTED_RUNS, Finale
from tilewright.tuner.task_tuner import TaskSearch
from tilewright.tuner.warm_start import MOST_OF_ONE_TASK, OWN_RESULTS

LEAST_FINALE_SHARE, MOST_FINALE_SHARE = 0.04, 0.2  # of the time
SPELLS, MOST_SPARE_SHARE = 2, 0.2  # of busy spells that the last races have time to sit out
GRACE_SECONDS = 0.7  # past the deadline, for the batch in hand and its race


@dataclass(frozen=True)
class Session:
    searches: Sequence[TaskSearch]
    finales: Sequence[Finale]
    budget: Budget
    pool: Measurer
    lock: Turns
    watch: Watch
    on_progress: Callable[[Progress], None]
    remeasure: bool = False  # the fallbacks and winners that the log already has

    @property
    def trials(self) -> int:
        return sum(search.ledger.trials for search in self.searches)

    def run(self) -> tuple[str, list[TunedModel]]:
        """Returns why the search stopped, and what came of the whole models."""
        self._open()
        self.pool.deadline, stopped = self.budget.deadline + GRACE_SECONDS, "time"
        left = self.budget.seconds_left()
        with suppress(OutOfTime):
            stopped = self._search(left)
            self._hold_postponed_races()
        fill = stopped == "time" and not self._spare(left)
        return stopped, list(self._hold_finales(left, fill))

    def _open(self) -> None:
        self._show()
        model_ids = [finale.workload.record.id for finale in self.finales]
        recalled = min(MOST_OF_ONE_TASK, OWN_RESULTS // max(1, len(self.searches)) + 1)
        firsts = [search.resume(model_ids, recalled) for search in self.searches]
        if self.remeasure:
            pairs = zip(self.searches, firsts, strict=True)
            firsts = [list(dict.fromkeys([*own, *search.fallen()])) for search, own in pairs]
        builds = iter(self.pool.build([schedule for own in firsts for schedule in own]))
        for search, own in zip(self.searches, firsts, strict=True):
            self.pool.prepare(search.space.task)
            with self.lock.alone():
                search.open(
                    own, list(itertools.islice(builds, len(own))), model_ids, self.remeasure
                )
            self._show()

    def _share(self, finale: Finale, total: float | None) -> float:
        """The seconds out of `total` for racing a model whole; none if it will not be raced."""
        each = (total or 0) / max(1, sum(other.possible for other in self.finales))
        most = math.inf if total is None else each * MOST_FINALE_SHARE
        wanted = self.budget.trials != 0 and most >= finale.seconds_for(LEAST_RUNS)
        if not finale.possible or not (wanted or finale.is_owed()):
            return 0
        return min(most, max(each * LEAST_FINALE_SHARE, finale.seconds_for(WANTED_RUNS)))

    def _spare(self, total: float | None) -> float:
        """On a machine that is busy now and then, the models' races begin so much earlier."""
        if total is None or not any(self._share(finale, total) for finale in self.finales):
            return 0
        return min(SPELLS * self.watch.longest_spell, MOST_SPARE_SHARE * total)

    def _hold_finales(self, total: float | None, fill: bool) -> Iterator[TunedModel]:
        shares = [self._share(finale, total) for finale in self.finales]
        for at, finale in enumerate(self.finales):
            # Like a fallback, a winner whose code has changed is measured whatever the budget.
            if (owed := finale.possible and finale.is_owed()) or shares[at]:
                self.pool.deadline = math.inf if owed else self.budget.deadline + GRACE_SECONDS
                if result := finale.hold(self.budget.deadline - sum(shares[at + 1 :]), fill):
                    yield result
            elif finale.possible and self.budget.trials != 0:
                name = finale.workload.model.name
                notices.warning(f"There is too little time to race {name} whole. Give more --time.")

    def _search(self, total: float | None) -> str:
        allotment = Allotment(
            {search: self._model_seconds(search) for search in self.searches},
            self.budget,
            self.pool.size,
        )
        next_batch = functools.partial(self._next_batch, allotment, total)
        if isinstance(self.pool, ClusterPool):
            return Lanes(self.pool, self._show).run(next_batch)
        while not isinstance(batch := next_batch(), str):
            self._try_out(batch)
            self._show()
        return batch

    def _next_batch(
        self, allotment: Allotment, total: float | None, machines: int = 1
    ) -> Batch | str:
        """Text says why there is none."""
        # Models get faster as the search goes on, and with them their races.
        kept = self._spare(total) + sum(self._share(f, total) for f in self.finales)
        end = self.budget.deadline - kept
        begun = self.trials + sum(search.prospect.pending for search in self.searches)
        if (seconds := end - time.monotonic()) <= 0:
            return "time"
        if (trials := self.budget.trials_left(begun)) <= 0:
            return "trials"
        if allotment.in_vain and self.watch.busy:
            return "busy"
        batch = allotment.batch(trials, seconds, self.budget.spent_share(begun, end), machines)
        # The slow builds go first, so that the workers finish together.
        batch = {search: batch[search] for search in sorted(batch, key=lambda s: -s.prospect.cost)}
        return batch or ("exhausted" if allotment.exhausted else "converged")

    def _model_seconds(self, search: TaskSearch) -> float:
        return min(f.model_seconds for f in self.finales if search.space.task in f.workload.tasks)

    def _try_out(self, batch: Batch) -> None:
        built = build_orders(self.pool, [[p.schedule for p in own] for own in batch.values()])
        for (search, proposals), (builds, building) in zip(batch.items(), built, strict=True):
            self.pool.prepare(search.space.task)
            with self.lock.alone(self.pool.deadline):
                start, waited = time.monotonic(), self.watch.busy_seconds
                search.try_out(proposals, builds)
                timing = max(0, time.monotonic() - start - (self.watch.busy_seconds - waited))
            search.prospect.add_cost((building + timing) / len(proposals))

    def _hold_postponed_races(self) -> None:
        for search in self.searches:
            if search.contest.postponed:
                with self.lock.alone(self.pool.deadline):
                    if not self.watch.wait():
                        return
                    search.hold_races()

    def _show(self) -> None:
        """Called only between timings, and from this thread, so a display never disturbs one."""
        budget, tasks = self.budget, tuple(search.report() for search in self.searches)
        trials_left = None if budget.trials is None else max(0, budget.trials - self.trials)
        elapsed = time.monotonic() - budget.started
        self.on_progress(Progress(tasks, elapsed, budget.seconds_left(), trials_left))
