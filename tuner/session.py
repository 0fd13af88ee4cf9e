"""The loop of a run: every fallback first, then batches, then whole models."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.compiler.workload import notices
from tilewright.measure.lock import MachineLock
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.pool import Pool
from tilewright.tuner.budget import Budget
from tilewright.tuner.finale import LEAST_RUNS, WANTED_RUNS, Finale
from tilewright.tuner.report import Progress, TunedModel
from tilewright.tuner.task_search import TaskSearch

SMALLEST_BATCH = 6
FINALE_SHARE = 0.2  # of the time, at most
GRACE_SECONDS = 0.7  # past the deadline, for the batch in hand and its race


@dataclass(frozen=True)
class Session:
    searches: Sequence[TaskSearch]
    finales: Sequence[Finale]
    budget: Budget
    pool: Pool
    lock: MachineLock
    on_progress: Callable[[Progress], None]

    @property
    def trials(self) -> int:
        return sum(search.ledger.trials for search in self.searches)

    def run(self) -> tuple[str, list[TunedModel]]:
        """Returns why the search stopped, and what came of the whole models."""
        self._show()
        model_ids = [finale.workload.record.id for finale in self.finales]
        for search in self.searches:
            schedules = search.resume(model_ids)
            builds = self.pool.build(schedules)
            self.pool.prepare(search.space.task)
            with self.lock.alone():
                search.open(schedules, builds, model_ids)
            self._show()
        shares = self._shares()
        later = sum(seconds for _, seconds in shares)
        stopped = self._search(self.budget.deadline - later)
        results = []
        for finale, seconds in shares:
            later -= seconds
            # Like a fallback, a winner whose code has changed is measured whatever the budget.
            self.pool.deadline = (
                math.inf if finale.is_owed() else self.budget.deadline + GRACE_SECONDS
            )
            with suppress(OutOfTime):
                results.append(finale.hold(self.budget.deadline - later, fill=stopped == "time"))
        return stopped, [result for result in results if result]

    def _shares(self) -> list[tuple[Finale, float]]:
        """The models that will be raced whole, each with the seconds that are set aside for it."""
        possible = [finale for finale in self.finales if finale.possible]
        left = self.budget.seconds_left()
        each = math.inf if left is None else left * FINALE_SHARE / max(1, len(possible))
        shares = []
        for finale in possible:
            wanted = self.budget.trials != 0
            if finale.is_owed() or (wanted and each >= finale.seconds_for(LEAST_RUNS)):
                shares.append((finale, min(each, finale.seconds_for(WANTED_RUNS))))
            elif wanted:
                name = finale.workload.model.name
                notices.warning(f"There is too little time to race {name} whole. Give more --time.")
        return shares

    def _search(self, end: float) -> str:
        self.pool.deadline = self.budget.deadline + GRACE_SECONDS
        with suppress(OutOfTime):
            while time.monotonic() < end:
                if self.budget.trials_left(self.trials) <= 0:
                    return "trials"
                open_tasks = [s for s in self.searches if not s.exhausted]
                hopeful = [s for s in open_tasks if s.since_winner < self.budget.patience]
                if not hopeful:
                    return "converged" if open_tasks else "exhausted"
                self._batch(max(hopeful, key=lambda search: search.priority))
        return "time"

    def _batch(self, search: TaskSearch) -> None:
        limits = (self.budget.trials_left(self.trials), self.budget.patience - search.since_winner)
        proposals = search.strategy.ask(int(min(max(SMALLEST_BATCH, self.pool.size), *limits)))
        if not proposals:
            search.exhausted = True
            return
        builds = self.pool.build([proposal.schedule for proposal in proposals])
        self.pool.prepare(search.space.task)
        with self.lock.alone(self.pool.deadline):
            search.try_out(proposals, builds)
        self._show()

    def _show(self) -> None:
        """Called only between timings, and from this thread, so a display never disturbs one."""
        budget, tasks = self.budget, tuple(search.report() for search in self.searches)
        trials_left = None if budget.trials is None else max(0, budget.trials - self.trials)
        elapsed = time.monotonic() - budget.started
        self.on_progress(Progress(tasks, elapsed, budget.seconds_left(), trials_left))
