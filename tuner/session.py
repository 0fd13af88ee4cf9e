"""The loop of a run: every fallback first, then batches, then whole models."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.measure.batch import build_orders
from tilewright.measure.cluster.runner import ClusterRunner
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.runner import Runner, TimingLock
from tilewright.notices import notices
from tilewright.tuner.budget import Budget
from tilewright.tuner.results import Progress, TunedModel
from tilewright.tuner.scheduling.pipeline import BatchPipeline
from tilewright.tuner.scheduling.task_scheduler import Batch, TaskScheduler
from tilewright.tuner.selection.model import LEAST_RUNS, WANTED_RUNS, ModelSelector
from tilewright.tuner.task_tuner import TaskTuner
from tilewright.tuner.warm_start import MOST_OF_ONE_TASK, OWN_RESULTS

LEAST_MODEL_RACE_SHARE, MOST_MODEL_RACE_SHARE = 0.04, 0.2  # of the time
BUSY_PERIODS, MOST_SPARE_SHARE = 2, 0.2  # of busy spells that the last races have time to sit out
GRACE_SECONDS = 0.7  # past the deadline, for the batch in hand and its race


@dataclass(frozen=True)
class Session:
    searches: Sequence[TaskTuner]
    model_selectors: Sequence[ModelSelector]
    budget: Budget
    runner: Runner
    lock: TimingLock
    monitor: LoadMonitor
    on_progress: Callable[[Progress], None]
    remeasure: bool = False  # the fallbacks and winners that the log already has

    @property
    def trials(self) -> int:
        return sum(search.task_log.trials for search in self.searches)

    def run(self) -> tuple[str, list[TunedModel]]:
        """Returns why the search stopped, and what came of the whole models."""
        self._open()
        self.runner.deadline, stopped = self.budget.deadline + GRACE_SECONDS, "time"
        left = self.budget.seconds_left()
        with suppress(OutOfTime):
            stopped = self._search(left)
            self._hold_postponed_races()
        fill = stopped == "time" and not self._spare(left)
        return stopped, list(self._race_models(left, fill))

    def _open(self) -> None:
        self._show()
        model_ids = [model_selector.workload.record.id for model_selector in self.model_selectors]
        recalled = min(MOST_OF_ONE_TASK, OWN_RESULTS // max(1, len(self.searches)) + 1)
        firsts = [search.resume(model_ids, recalled) for search in self.searches]
        if self.remeasure:
            pairs = zip(self.searches, firsts, strict=True)
            firsts = [
                list(dict.fromkeys([*own, *search.failed_winners()])) for search, own in pairs
            ]
        builds = iter(self.runner.build([schedule for own in firsts for schedule in own]))
        for search, own in zip(self.searches, firsts, strict=True):
            self.runner.prepare(search.space.task)
            with self.lock.alone():
                search.open(
                    own, list(itertools.islice(builds, len(own))), model_ids, self.remeasure
                )
            self._show()

    def _share(self, model_selector: ModelSelector, total: float | None) -> float:
        """The seconds out of `total` for racing a model whole; none if it will not be raced."""
        each = (total or 0) / max(1, sum(other.possible for other in self.model_selectors))
        most = math.inf if total is None else each * MOST_MODEL_RACE_SHARE
        wanted = self.budget.trials != 0 and most >= model_selector.seconds_for(LEAST_RUNS)
        if not model_selector.possible or not (wanted or model_selector.has_stale_verdict()):
            return 0
        return min(
            most, max(each * LEAST_MODEL_RACE_SHARE, model_selector.seconds_for(WANTED_RUNS))
        )

    def _spare(self, total: float | None) -> float:
        """On a machine that is busy now and then, the models' races begin so much earlier."""
        if total is None or not any(
            self._share(model_selector, total) for model_selector in self.model_selectors
        ):
            return 0
        return min(BUSY_PERIODS * self.monitor.longest_busy_period, MOST_SPARE_SHARE * total)

    def _race_models(self, total: float | None, fill: bool) -> Iterator[TunedModel]:
        shares = [self._share(model_selector, total) for model_selector in self.model_selectors]
        for at, model_selector in enumerate(self.model_selectors):
            # Like a fallback, a winner whose code has changed is measured whatever the budget.
            if (owed := model_selector.possible and model_selector.has_stale_verdict()) or shares[
                at
            ]:
                self.runner.deadline = math.inf if owed else self.budget.deadline + GRACE_SECONDS
                if result := model_selector.run(self.budget.deadline - sum(shares[at + 1 :]), fill):
                    yield result
            elif model_selector.possible and self.budget.trials != 0:
                name = model_selector.workload.model.name
                notices.warning(f"There is too little time to race {name} whole. Give more --time.")

    def _search(self, total: float | None) -> str:
        scheduler = TaskScheduler(
            {search: self._model_seconds(search) for search in self.searches},
            self.budget,
            self.runner.size,
        )
        next_batch = functools.partial(self._next_batch, scheduler, total)
        if isinstance(self.runner, ClusterRunner):
            return BatchPipeline(self.runner, self._show).run(next_batch)
        while not isinstance(batch := next_batch(), str):
            self._try_out(batch)
            self._show()
        return batch

    def _next_batch(
        self, scheduler: TaskScheduler, total: float | None, machines: int = 1
    ) -> Batch | str:
        """Text says why there is none."""
        # Models get faster as the search goes on, and with them their races.
        kept = self._spare(total) + sum(self._share(f, total) for f in self.model_selectors)
        end = self.budget.deadline - kept
        begun = self.trials + sum(search.gain_estimate.pending for search in self.searches)
        if (seconds := end - time.monotonic()) <= 0:
            return "time"
        if (trials := self.budget.trials_left(begun)) <= 0:
            return "trials"
        if scheduler.in_vain and self.monitor.busy:
            return "busy"
        batch = scheduler.batch(trials, seconds, self.budget.spent_share(begun, end), machines)
        # The slow builds go first, so that the workers finish together.
        batch = {
            search: batch[search] for search in sorted(batch, key=lambda s: -s.gain_estimate.cost)
        }
        return batch or ("exhausted" if scheduler.exhausted else "converged")

    def _model_seconds(self, search: TaskTuner) -> float:
        return min(
            f.model_seconds for f in self.model_selectors if search.space.task in f.workload.tasks
        )

    def _try_out(self, batch: Batch) -> None:
        built = build_orders(self.runner, [[p.schedule for p in own] for own in batch.values()])
        for (search, proposals), (builds, building) in zip(batch.items(), built, strict=True):
            self.runner.prepare(search.space.task)
            with self.lock.alone(self.runner.deadline):
                start, waited = time.monotonic(), self.monitor.busy_seconds
                search.try_out(proposals, builds)
                timing = max(0, time.monotonic() - start - (self.monitor.busy_seconds - waited))
            search.gain_estimate.add_cost((building + timing) / len(proposals))

    def _hold_postponed_races(self) -> None:
        for search in self.searches:
            if search.selector.postponed:
                with self.lock.alone(self.runner.deadline):
                    if not self.monitor.wait():
                        return
                    search.hold_races()

    def _show(self) -> None:
        """Called only between timings, and from this thread, so a display never disturbs one."""
        budget, tasks = self.budget, tuple(search.report() for search in self.searches)
        trials_left = None if budget.trials is None else max(0, budget.trials - self.trials)
        elapsed = time.monotonic() - budget.started
        self.on_progress(Progress(tasks, elapsed, budget.seconds_left(), trials_left))
