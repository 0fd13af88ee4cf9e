"""Optuna's tree-structured Parzen estimator."""

import math
import random
from collections.abc import Iterator

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space
from tilewright.tuner.strategies.strategy import Proposal, Strategy

ATTEMPTS = 6  # for each proposal; Optuna does not know which combinations a template rejects


class Parzen(Strategy):
    """A knob is a parameter named `template/knob`, whose value is a position in the knob's list."""

    def __init__(self, space: Space, rng: random.Random) -> None:
        super().__init__(space, rng)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce each study
        sampler = optuna.samplers.TPESampler(seed=rng.getrandbits(32))
        self._study = optuna.create_study(sampler=sampler)
        optuna.logging.set_verbosity(verbosity)
        self._asked: dict[Schedule, optuna.Trial] = {}

    def propose(self, count: int) -> Iterator[Proposal]:
        for _ in range(count * ATTEMPTS):
            trial = self._study.ask()
            name = trial.suggest_categorical("template", list(self.space.knobs))
            config = {
                knob: values[trial.suggest_int(f"{name}/{knob}", 0, len(values) - 1)]
                for knob, values in self.space.knobs[name].items()
            }
            schedule = self.space.schedule(name, config)
            if schedule is None or schedule in self.known:
                self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            else:
                self._asked[schedule] = trial
                yield Proposal(schedule)

    def tell(self, schedule: Schedule, seconds: float | None) -> None:
        super().tell(schedule, seconds)
        value = seconds or math.inf
        if schedule in self._asked:
            self._study.tell(self._asked.pop(schedule), value)
            return
        name = schedule.template.name
        params: dict[str, object] = {"template": name}
        ranges: dict[str, BaseDistribution] = {
            "template": CategoricalDistribution(list(self.space.knobs))
        }
        for knob, values in self.space.knobs[name].items():
            params[f"{name}/{knob}"] = values.index(schedule.config[knob])
            ranges[f"{name}/{knob}"] = IntDistribution(0, len(values) - 1)
        self._study.add_trial(optuna.create_trial(params=params, distributions=ranges, value=value))
