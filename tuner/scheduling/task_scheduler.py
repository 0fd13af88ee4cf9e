"""Divides the trials of each batch among the tasks that should gain most from them."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from tilewright.tuner.budget import Budget
from tilewright.tuner.strategies.base import Proposal
from tilewright.tuner.task_tuner import TaskTuner

TRIALS_PER_ROUND = 4  # trials that a task gets at a time
BATCH = 20  # trials, or two for each worker; building has a pause at the end of each batch
MOST_BATCH = 64
MIN_PRIORITY_RATIO = 0.6  # of the best priority, which is enough to fill up a batch
DESCENT_SHARE = 0.2  # of a budget, at its end

# With no budget, either of these ends a task.
PATIENCE = 48  # trials without a new winner
WORTHWHILE, FEWEST_TRIALS = 1e-4, 8  # the share of its model's time that a trial should save

Proposals = dict[TaskTuner, list[Proposal]]


class TaskScheduler:
    """Chooses the tasks of each batch by expected gain, and decides when a task is finished."""

    def __init__(
        self, model_seconds: Mapping[TaskTuner, float], budget: Budget, workers: int
    ) -> None:
        """Sets up the scheduler for the tasks in `model_seconds`.

        That has, for each task, the weighted time of the smallest model that runs it.
        """
        self._model_seconds, self._budget, self._workers = model_seconds, budget, workers
        self._exhausted: set[TaskTuner] = set()
        # The tasks that have finished a descent, each with its incumbent at that time.
        self._descended: dict[TaskTuner, object] = {}

    @property
    def exhausted(self) -> bool:
        return len(self._exhausted) == len(self._model_seconds)

    @property
    def has_wasted_enough(self) -> bool:
        """Whether a run without a budget has wasted enough trials on a busy machine to end."""
        wasted = sum(tuner.gain_estimate.wasted for tuner in self._model_seconds)
        return self._budget.seconds is None and self._budget.trials is None and wasted >= PATIENCE

    def next_proposals(
        self, trials: float, seconds: float, spent_share: float, machines: int
    ) -> Proposals:
        """One batch, within the trials and seconds that are left. Empty if no task wants any."""
        # Each batch costs a coordinator a message and a commit, so many machines get larger ones.
        trials = min(trials, max(BATCH, min(machines, MOST_BATCH), 2 * self._workers))
        while wanting := list(filter(self._wants_more, self._model_seconds)):
            descend = spent_share >= 1 - DESCENT_SHARE
            counts = self._counts(wanting, trials, seconds)
            batch = {s: own for s, n in counts.items() if (own := self._ask(s, n, descend))}
            if batch:
                # The slow builds go first, so that the workers finish together.
                return {t: batch[t] for t in sorted(batch, key=lambda t: -t.gain_estimate.cost)}
        return {}

    def _counts(
        self, wanting: Sequence[TaskTuner], trials: float, seconds: float
    ) -> Counter[TaskTuner]:
        counts: Counter[TaskTuner] = Counter()
        saved = [1 - s.selector.slowdown for s in self._model_seconds if s.gain_estimate.trials]
        usual = statistics.median(saved or [0])

        def priority(tuner: TaskTuner) -> float:
            cost = tuner.gain_estimate.cost if self._budget.trials is None else 1
            return tuner.expected_gain(counts[tuner] + tuner.gain_estimate.pending, usual) / cost

        open_, least = list(wanting), 0.0
        while open_ and trials > 0 and (seconds > 0 or not counts):
            tuner = max(open_, key=priority)
            if priority(tuner) < least:
                break
            affordable = max(1, seconds / tuner.gain_estimate.cost)
            count = int(
                min(TRIALS_PER_ROUND, trials, affordable, self._room(tuner) - counts[tuner])
            )
            if count <= 0:  # it has to learn from these before it gets more
                open_.remove(tuner)
                least = max(least, MIN_PRIORITY_RATIO * priority(tuner))
                continue
            counts[tuner] += count
            trials, seconds = trials - count, seconds - count * tuner.gain_estimate.cost
        return counts

    def _room(self, tuner: TaskTuner) -> float:
        """The most trials that a task may get in one batch."""
        since_winner = tuner.gain_estimate.since_winner + tuner.gain_estimate.pending
        patience = (self._budget.early_stopping or math.inf) - since_winner
        return min(patience, max(TRIALS_PER_ROUND, self._workers, tuner.gain_estimate.effort // 8))

    def _ask(self, tuner: TaskTuner, count: int, descend: bool) -> list[Proposal]:
        if self._is_settled(tuner):
            if not (proposals := tuner.descent(count)):
                self._descended[tuner] = tuner.selector.incumbent
        elif not (proposals := tuner.propose(count, descend)):
            self._exhausted.add(tuner)
        return proposals

    def _wants_more(self, tuner: TaskTuner) -> bool:
        if tuner in self._descended and self._descended[tuner] == tuner.selector.incumbent:
            return False
        return tuner not in self._exhausted and self._room(tuner) > 0

    def _is_settled(self, tuner: TaskTuner) -> bool:
        """Whether a task should get only a final descent. Never true if the run has a budget."""
        gain_estimate = tuner.gain_estimate
        slight = tuner.expected_gain() < WORTHWHILE * self._model_seconds[tuner]
        hopeless = gain_estimate.since_winner >= PATIENCE or (
            slight and gain_estimate.trials >= FEWEST_TRIALS
        )
        return self._budget.is_open and hopeless
