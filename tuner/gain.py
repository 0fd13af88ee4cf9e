"""Estimates what more trials on a task are likely to gain."""

PRIOR_GAIN = 0.05  # the share of its time that tuning takes off a typical task
WARM_UP = 4  # trials that count as spent before the first
DECAY = 0.85  # of a gain, from one trial to the next
FIRST_COST = 0.08  # seconds for a trial, until one has been seen


class GainEstimate:
    """The expected gain and cost of a task's next trial.

    Gains get rarer as trials add up, and come in runs: a task that has just gained is likely to be
    far from its best still.
    """

    def __init__(self) -> None:
        self.earlier = 0  # trials in the log
        self.trials = self.since_winner = 0  # of this run
        self.wasted = 0  # trials besides those, for which the machine was busy
        self.pending = 0  # trials in flight on other machines
        self.cost = FIRST_COST
        self._gains = 0.0

    def add_trial(self, wasted: bool = False) -> None:
        if wasted:
            self.wasted += 1
            return
        self.trials += 1
        self.since_winner += 1
        self._gains *= DECAY

    def add_winner(self, gain: float) -> None:
        """Records a new winner, which saved the share `gain` of the task's time."""
        self.since_winner = 0
        self._gains += max(0, gain)

    def add_cost(self, seconds: float) -> None:
        self.cost += (seconds - self.cost) / (1 if self.trials <= 2 * WARM_UP else 4)

    @property
    def effort(self) -> int:
        return self.earlier + self.trials

    def gain(self, more: float, usual: float = 0) -> float:
        """The share of the task's time that one trial should save, after `more` others.

        `usual` is what the run's other tasks have saved, and fades as this one gets trials.
        """
        effort = self.effort + more
        recent = self._gains * DECAY**more + usual * DECAY**effort
        return float((PRIOR_GAIN + recent) / (WARM_UP + effort))
