"""Turns proposals into a batch, logs its results, and races the fastest of each task."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.db.run import Run
from tilewright.measure.batch import Batch, MeasureRequest, MeasureResult, with_schedule
from tilewright.measure.timing.race import MARGIN
from tilewright.tuner.selection.candidates import Candidate
from tilewright.tuner.strategies.base import Proposal
from tilewright.tuner.task_tuner import RelativeTiming, TaskTuner


@dataclass
class _InFlight:
    """One task's part of a batch, and what has come back of it so far."""

    tuner: TaskTuner
    proposals: Sequence[Proposal]
    request: MeasureRequest
    baseline_slowdown: float
    received: int = 0
    seconds: float = 0.0
    challenger: Candidate | None = None  # the fastest, if it may beat the incumbent
    ratio: float = 1 - MARGIN  # the challenger's time over the incumbent's

    def receive(self, result: MeasureResult) -> None:
        self.received, self.seconds = self.received + 1, self.seconds + result.seconds
        proposal, baseline = self.proposals[result.candidate], self.request.baseline
        outcome = result.outcome
        timing = RelativeTiming(outcome, baseline, self.baseline_slowdown) if outcome else None
        timed = self.tuner.record(proposal, with_schedule(proposal.schedule, result.code), timing)
        if timed and timed[1] < self.ratio:
            self.challenger, self.ratio = timed


class BatchPipeline:
    """Makes the batches of a run. On a cluster, several are in flight at once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._racing: dict[TaskTuner, Candidate | None] = {}  # each with its next challenger

    def batch(self, proposals: Mapping[TaskTuner, Sequence[Proposal]]) -> Batch:
        parts = [
            _InFlight(tuner, own, tuner.request(own), tuner.selector.slowdown)
            for tuner, own in proposals.items()
        ]
        for part in parts:
            part.tuner.gain_estimate.pending += len(part.proposals)
        return Batch([part.request for part in parts], functools.partial(self._receive, parts))

    def _receive(
        self, parts: Sequence[_InFlight], groups: Iterable[Sequence[MeasureResult]]
    ) -> None:
        for group in groups:
            with self._run.together():
                for result in group:
                    parts[result.request].receive(result)
        for part in parts:
            part.tuner.gain_estimate.pending -= len(part.proposals)
            if part.received:
                part.tuner.gain_estimate.add_cost(part.seconds / part.received)
        for part in parts:
            if part.challenger or part.tuner.selector.unraced:
                self._race(part.tuner, part.challenger)

    def _race(self, tuner: TaskTuner, challenger: Candidate | None) -> None:
        """Races a challenger. If its task is already in a race, only the fastest one waits."""
        if tuner in self._racing:
            waiting = filter(None, (self._racing[tuner], challenger))
            self._racing[tuner] = min(waiting, key=_slowdown, default=None)
            return
        while True:
            self._racing[tuner] = None
            tuner.race(challenger)
            challenger = self._racing.pop(tuner)
            if challenger is None or _slowdown(challenger) > tuner.selector.slowdown * (1 - MARGIN):
                return


def _slowdown(candidate: Candidate) -> float:
    return candidate.trial.slowdown or math.inf
