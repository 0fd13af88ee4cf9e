"""The stages of a run: every fallback first, then the search, then a race inside each model."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.db.run import Run
from tilewright.measure.batch import Batch
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.runner import Runner
from tilewright.notices import notices
from tilewright.tuner.budget import Budget
from tilewright.tuner.results import Progress, StopReason, TunedModel
from tilewright.tuner.scheduling.pipeline import BatchPipeline
from tilewright.tuner.scheduling.task_scheduler import TaskScheduler
from tilewright.tuner.selection.model import LEAST_RUNS, WANTED_RUNS, ModelSelector
from tilewright.tuner.task_tuner import TaskTuner
from tilewright.tuner.warm_start import MOST_OF_ONE_TASK, OWN_RESULTS

LEAST_MODEL_RACE_SHARE, MOST_MODEL_RACE_SHARE = 0.04, 0.2  # of the time
# The models' races get time to wait out so many busy periods, up to a share of the time.
BUSY_PERIODS, MOST_SPARE_SHARE = 2, 0.2
GRACE_SECONDS = 0.7  # past the deadline, for the batch in hand and its race


@dataclass(frozen=True)
class Session:
    """One run of the tuner over some tasks, and the models that they belong to."""

    tuners: Sequence[TaskTuner]
    model_selectors: Sequence[ModelSelector]
    budget: Budget
    runner: Runner
    monitor: LoadMonitor
    log_run: Run
    on_progress: Callable[[Progress], None]
    remeasure: bool = False  # the fallbacks and winners that the log already has

    @property
    def trials(self) -> int:
        return sum(tuner.task_log.trials for tuner in self.tuners)

    def run(self) -> tuple[StopReason, list[TunedModel]]:
        """Returns why the search stopped, and what came of the whole models."""
        self._measure_fallbacks()
        self.runner.deadline, stopped = self.budget.deadline + GRACE_SECONDS, StopReason.TIME
        total = self.budget.seconds_left(self.runner.now())
        with suppress(OutOfTime):
            stopped = self._search(total)
            for tuner in self.tuners:
                if tuner.selector.unraced:
                    tuner.race()
        use_all_time = stopped == StopReason.TIME and not self._spare_seconds(total)
        return stopped, list(self._race_models(total, use_all_time))

    def _measure_fallbacks(self) -> None:
        """Gives each task an incumbent: its fallback, or a winner from the log."""
        self._show_progress()
        model_ids = [selector.workload.model_id for selector in self.model_selectors]
        sample_size = min(MOST_OF_ONE_TASK, OWN_RESULTS // max(1, len(self.tuners)) + 1)
        schedules = {tuner: tuner.resume(model_ids, sample_size) for tuner in self.tuners}
        if self.remeasure:
            for tuner, own in schedules.items():
                own += [s for s in dict.fromkeys(tuner.failed_winners()) if s not in own]
        builds = iter(self.runner.build([s for own in schedules.values() for s in own]))
        for tuner, own in schedules.items():
            tuner.start(own, list(itertools.islice(builds, len(own))), model_ids, self.remeasure)
            self._show_progress()

    def _search(self, total: float | None) -> StopReason:
        """Measures batches until the budget or the tasks give a reason to stop."""
        wanted = {task for selector in self.model_selectors for task in selector.promising_tasks()}
        tuners = [tuner for tuner in self.tuners if tuner.space.task in wanted]
        model_seconds = {tuner: self._smallest_model_seconds(tuner) for tuner in tuners}
        scheduler = TaskScheduler(model_seconds, self.budget, self.runner.builders)
        pipeline, stopped = BatchPipeline(self.log_run), StopReason.TIME

        def next_batch() -> Batch | None:
            nonlocal stopped
            self._show_progress()
            # Models get faster as the search goes on, and with them their races.
            racing = sum(self._race_seconds(selector, total) for selector in self.model_selectors)
            now, end = self.runner.now(), self.budget.deadline - racing - self._spare_seconds(total)
            begun = self.trials + sum(tuner.gain_estimate.pending for tuner in self.tuners)
            if now >= end:
                stopped = StopReason.TIME
            elif (trials := self.budget.trials_left(begun)) <= 0:
                stopped = StopReason.TRIALS
            elif scheduler.has_wasted_enough and self.monitor.busy:
                stopped = StopReason.BUSY
            else:
                spent, machines = (
                    self.budget.spent_share(begun, now, end),
                    self.runner.machine_count(),
                )
                if proposals := scheduler.next_proposals(trials, end - now, spent, machines):
                    return pipeline.batch(proposals)
                stopped = StopReason.EXHAUSTED if scheduler.exhausted else StopReason.CONVERGED
            return None

        self.runner.measure_batches(next_batch)
        return stopped

    def _race_models(self, total: float | None, use_all_time: bool) -> Iterator[TunedModel]:
        shares = [self._race_seconds(selector, total) for selector in self.model_selectors]
        for at, selector in enumerate(self.model_selectors):
            # Like a fallback, a winner whose code has changed is measured whatever the budget.
            if (stale := selector.can_race and selector.has_stale_verdict()) or shares[at]:
                self.runner.deadline = math.inf if stale else self.budget.deadline + GRACE_SECONDS
                if result := selector.run(
                    self.budget.deadline - sum(shares[at + 1 :]), use_all_time
                ):
                    yield result
            elif selector.can_race and self.budget.trials != 0:
                name = selector.workload.name
                notices.warning(f"There is too little time to race {name} whole. Give more --time.")

    def _race_seconds(self, selector: ModelSelector, total: float | None) -> float:
        """The seconds out of `total` for racing a model whole; none if it will not be raced."""
        each = (total or 0) / max(1, sum(other.can_race for other in self.model_selectors))
        most = math.inf if total is None else each * MOST_MODEL_RACE_SHARE
        wanted = self.budget.trials != 0 and most >= selector.seconds_for(LEAST_RUNS)
        if not selector.can_race or not (wanted or selector.has_stale_verdict()):
            return 0
        seconds = selector.seconds_for(WANTED_RUNS) + selector.graph_race_seconds
        return min(most, max(each * LEAST_MODEL_RACE_SHARE, seconds))

    def _spare_seconds(self, total: float | None) -> float:
        """How much earlier the models' races begin, on a machine that is busy now and then."""
        if total is None or not any(self._race_seconds(s, total) for s in self.model_selectors):
            return 0
        return min(BUSY_PERIODS * self.monitor.longest_busy_period, MOST_SPARE_SHARE * total)

    def _smallest_model_seconds(self, tuner: TaskTuner) -> float:
        """The time of the fastest model that runs a tuner's task."""
        task = tuner.space.task
        return min(s.model_seconds for s in self.model_selectors if task in s.workload.all_tasks)

    def _show_progress(self) -> None:
        """Reports progress. That happens only between timings, so a display never disturbs one."""
        budget, tasks = self.budget, tuple(tuner.report() for tuner in self.tuners)
        trials_left = None if budget.trials is None else max(0, budget.trials - self.trials)
        now = self.runner.now()
        self.on_progress(
            Progress(tasks, now - budget.started, budget.seconds_left(now), trials_left)
        )
