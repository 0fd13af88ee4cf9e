"""Deals out the trials of each batch to the tasks that should gain most from them."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from tilewright.tuner.budget import Budget
from tilewright.tuner.strategies.base import Proposal
from tilewright.tuner.task_tuner import TaskSearch

HELPING = 4  # trials that a task gets at a time
BATCH = 20  # trials, or two for each worker; building has a pause at the end of each batch
MOST_BATCH = 64
FILLER = 0.6  # of the best priority, which is enough to fill up a batch
DESCENT_SHARE = 0.2  # of a budget, at its end

# With no budget, either of these ends a task.
PATIENCE = 48  # trials without a new winner
WORTHWHILE, FEWEST_TRIALS = 1e-4, 8  # the share of its model's time that a trial should save

Batch = dict[TaskSearch, list[Proposal]]


class Allotment:
    def __init__(
        self, model_seconds: Mapping[TaskSearch, float], budget: Budget, workers: int
    ) -> None:
        """`model_seconds` has, for each task, the time of the smallest model that runs it."""
        self._model_seconds, self._budget, self._workers = model_seconds, budget, workers
        self._exhausted: set[TaskSearch] = set()
        self._descended: dict[TaskSearch, object] = {}  # each with its incumbent of then

    @property
    def exhausted(self) -> bool:
        return len(self._exhausted) == len(self._model_seconds)

    @property
    def in_vain(self) -> bool:
        """True once a run that has to stop by itself has wasted enough trials on a busy machine."""
        wasted = sum(search.prospect.wasted for search in self._model_seconds)
        return self._budget.seconds is None and self._budget.trials is None and wasted >= PATIENCE

    def batch(self, trials: float, seconds: float, spent_share: float, machines: int = 1) -> Batch:
        """Within the trials and the seconds that are left. Empty once no task wants any."""
        # Each batch costs a coordinator a message and a commit, so many machines get larger ones.
        trials = min(trials, max(BATCH, min(machines, MOST_BATCH), 2 * self._workers))
        while wanting := list(filter(self._wants_more, self._model_seconds)):
            descend = spent_share >= 1 - DESCENT_SHARE
            counts = self._counts(wanting, trials, seconds)
            batch = {s: own for s, n in counts.items() if (own := self._ask(s, n, descend))}
            if batch:
                return batch
        return {}

    def _counts(
        self, wanting: Sequence[TaskSearch], trials: float, seconds: float
    ) -> Counter[TaskSearch]:
        counts: Counter[TaskSearch] = Counter()
        saved = [1 - s.contest.slowdown for s in self._model_seconds if s.prospect.trials]
        usual = statistics.median(saved or [0])

        def priority(search: TaskSearch) -> float:
            cost = search.prospect.cost if self._budget.trials is None else 1
            return search.expected_gain(counts[search] + search.prospect.pending, usual) / cost

        open_, least = list(wanting), 0.0
        while open_ and trials > 0 and (seconds > 0 or not counts):
            search = max(open_, key=priority)
            if priority(search) < least:
                break
            affordable = max(1, seconds / search.prospect.cost)
            count = int(min(HELPING, trials, affordable, self._room(search) - counts[search]))
            if count <= 0:  # it has to learn from these before it gets more
                open_.remove(search)
                least = max(least, FILLER * priority(search))
                continue
            counts[search] += count
            trials, seconds = trials - count, seconds - count * search.prospect.cost
        return counts

    def _room(self, search: TaskSearch) -> float:
        since_winner = search.prospect.since_winner + search.prospect.pending
        patience = (self._budget.early_stopping or math.inf) - since_winner
        return min(patience, max(HELPING, self._workers, search.prospect.effort // 8))

    def _ask(self, search: TaskSearch, count: int, descend: bool) -> list[Proposal]:
        if self._is_settled(search):
            if not (proposals := search.descent(count)):
                self._descended[search] = search.contest.incumbent
        elif not (proposals := search.propose(count, descend)):
            self._exhausted.add(search)
        return proposals

    def _wants_more(self, search: TaskSearch) -> bool:
        if search in self._descended and self._descended[search] == search.contest.incumbent:
            return False
        return search not in self._exhausted and self._room(search) > 0

    def _is_settled(self, search: TaskSearch) -> bool:
        """Whether only a last descent is worth its while. Never, if there is a budget to spend."""
        prospect = search.prospect
        slight = search.expected_gain() < WORTHWHILE * self._model_seconds[search]
        hopeless = prospect.since_winner >= PATIENCE or (
            slight and prospect.trials >= FEWEST_TRIALS
        )
        return self._budget.is_open and hopeless
