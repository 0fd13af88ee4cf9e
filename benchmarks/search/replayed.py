"""Runs a strategy on a recording in place of a machine, so that no noise comes into it."""

import math

import numpy as np

from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.space import Space
from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.cost_model.overhead import OverheadBudget
from tilewright.tuner.scheduling.task_scheduler import TRIALS_PER_ROUND
from tilewright.tuner.strategies import strategy_maker

CLOSE = 1.03  # times the best known time


class RecordedSpace(Space):
    """The part of a space that was recorded. Any other schedule stands for the nearest in it."""

    def __init__(self, space, schedules):
        vars(self).update(vars(space))
        order = list(self.knobs)
        self._all = sorted(
            schedules,
            key=lambda s: (order.index(s.template.name), self._place(s.template.name, s.config)),
        )
        self._left = {name: {} for name in order}
        for s in self._all:
            self._left[s.template.name][s] = self._place(s.template.name, s.config)

    def __iter__(self):
        return iter(self._all)

    def is_small(self, limit):
        return True

    def sample(self, rng):
        return rng.choice(self._all)

    def schedule(self, name, config):
        left = self._left[name]
        if not left or super().schedule(name, config) is None:
            return None
        distances = np.abs(np.array(list(left.values())) - self._place(name, config)).sum(axis=1)
        return list(left)[distances.argmin()]

    def use_up(self, schedule):
        del self._left[schedule.template.name][schedule]

    def _place(self, name, config):
        knobs = self.knobs[name].items()
        return [values.index(config[knob]) / max(1, len(values) - 1) for knob, values in knobs]


def candidates(recording):
    """Without the fallback, which is often within reach of the best and would give it away."""
    times = recording.times(recording.drawn + recording.climbed)
    return {s: time for s, time in times.items() if s != recording.space.fallback}


def replay(recording, times, tuner, seed, prior, most_trials):
    """The best time so far over the best known, after each trial. It ends once that is close."""
    space = RecordedSpace(recording.space, times)
    context = TuneContext(space, CacheState(recording.operator.passing_bytes))
    strategy = strategy_maker(tuner, seed, prior, overhead=OverheadBudget(math.inf))(context)
    best, curve = min(filter(None, times.values())), [math.inf]
    while len(curve) <= most_trials and curve[-1] > CLOSE:
        for proposal in strategy.ask(TRIALS_PER_ROUND):
            time = times[proposal.schedule]
            space.use_up(proposal.schedule)
            strategy.tell(proposal.schedule, time)
            curve.append(min(curve[-1], (time or math.inf) / best))
    return curve[1:]


def trials_needed(curve):
    return next((count for count, ratio in enumerate(curve, 1) if ratio <= CLOSE), math.inf)
