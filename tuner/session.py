"""The loop of a run: every fallback first, then batches for whichever task has most to gain."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.db.log import TuningLog
from tilewright.measure.lock import MachineLock
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.pool import Pool
from tilewright.tuner.budget import Budget
from tilewright.tuner.report import Progress
from tilewright.tuner.task_search import TaskSearch

SMALLEST_BATCH = 6
GRACE_SECONDS = 0.7  # past the deadline, for the batch in hand and its race


@dataclass(frozen=True)
class Session:
    searches: Sequence[TaskSearch]
    budget: Budget
    pool: Pool
    lock: MachineLock
    on_progress: Callable[[Progress], None]

    @property
    def trials(self) -> int:
        return sum(search.trials for search in self.searches)

    def run(self, log: TuningLog) -> str:
        """Returns why it stopped."""
        self._show()
        for search in self.searches:
            schedules = search.resume(log)
            builds = self.pool.build(schedules)
            self.pool.prepare(search.space.task)
            with self.lock.alone():
                search.open(schedules, builds)
            self._show()
        self.pool.deadline = self.budget.deadline + GRACE_SECONDS
        try:
            while True:
                if self.budget.trials_left(self.trials) <= 0:
                    return "trials"
                if self.budget.seconds_left() == 0:
                    return "time"
                open_tasks = [s for s in self.searches if not s.exhausted]
                hopeful = [s for s in open_tasks if s.since_winner < self.budget.patience]
                if not hopeful:
                    return "converged" if open_tasks else "exhausted"
                self._batch(max(hopeful, key=lambda search: search.priority))
        except OutOfTime:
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
