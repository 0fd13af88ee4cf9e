"""Optuna's tree-structured Parzen estimator."""

import math
import random
import warnings
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space
from tilewright.search_space.template import Config
from tilewright.tuner.strategies.base import Proposal, Strategy

STARTUP_TRIALS = 8  # trials before Optuna has enough to go on
ATTEMPTS = 6  # for each proposal
MOST_TRIALS, KEPT = 240, 120  # a study gets slower as it grows, so a long one starts again


class TpeSearch(Strategy):
    """Searches with Optuna's TPE sampler.

    Optuna's parameters are `template`, and that template's knobs as `template/knob`. The
    `startup_strategy`, if any, proposes until there are STARTUP_TRIALS results.
    """

    learns = True

    def __init__(self, space: Space, rng: random.Random, startup_strategy: Strategy | None) -> None:
        super().__init__(space, rng)
        self._startup_strategy = startup_strategy
        self._results: dict[Schedule, float] = {}
        self._asked: dict[Schedule, optuna.Trial] = {}
        self._start_study()

    def mark(self, schedule: Schedule) -> None:
        super().mark(schedule)
        if self._startup_strategy:
            self._startup_strategy.mark(schedule)

    def propose(self, count: int) -> Iterator[Proposal]:
        for trial in self._asked.values():  # the machine was busy, so it has no result
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        self._asked.clear()
        if len(self._results) >= STARTUP_TRIALS:
            self._startup_strategy = None
        if self._startup_strategy:
            yield from (Proposal(p.schedule) for p in self._startup_strategy.propose(count))
        if len(self._study.get_trials(deepcopy=False)) > MOST_TRIALS:
            self._start_study()
        for _ in range(count * ATTEMPTS):
            trial = self._study.ask()
            schedule = self._suggested(trial)
            if schedule is None:  # infeasible: Optuna learns to keep away, as from a failure
                self._study.tell(trial, math.inf)
            elif not self.is_new(schedule):
                self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            else:
                self._asked[schedule] = trial
                yield Proposal(schedule)

    def tell(self, schedule: Schedule, slowdown: float | None) -> None:
        super().tell(schedule, slowdown)
        known, self._results[schedule] = schedule in self._results, slowdown or math.inf
        if schedule in self._asked:
            self._study.tell(self._asked.pop(schedule), self._results[schedule])
        elif not known:
            self._add(schedule)

    def _start_study(self) -> None:
        """Starts a new study, seeded with the best and the newest of the results."""
        seed, verbosity = self.rng.getrandbits(32), optuna.logging.get_verbosity()
        with warnings.catch_warnings(action="ignore"):  # Optuna calls `group` experimental
            # Each template's knobs are modelled together, and apart from the other templates'.
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=STARTUP_TRIALS, multivariate=True, group=True, seed=seed
            )
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce each study
        self._study = optuna.create_study(sampler=sampler)
        optuna.logging.set_verbosity(verbosity)
        best = sorted(self._results, key=self._results.__getitem__)[: KEPT // 4]
        kept = best + list(self._results)[-(KEPT - len(best)) :]
        self._results = {schedule: self._results[schedule] for schedule in kept}
        for schedule in self._results:
            self._add(schedule)

    def _suggested(self, trial: optuna.Trial) -> Schedule | None:
        name = trial.suggest_categorical("template", list(self.space.knobs))
        config: dict[str, object] = {}
        for knob, values in self.space.knobs[name].items():
            key, possible = f"{name}/{knob}", self._possible(name, config, knob)
            if len(possible) == 1:
                config[knob] = possible[0]
            elif isinstance(values[0], str):
                config[knob] = trial.suggest_categorical(key, values)
            else:  # by position, so that 32 is as near to 64 as 1 is to 2
                config[knob] = values[trial.suggest_int(key, 0, len(values) - 1)]
            if possible and config[knob] not in possible:
                return None  # at once, so that the knobs still to come get none of the blame
        return self.space.schedule(name, config)

    def _add(self, schedule: Schedule) -> None:
        """Adds a result that Optuna did not ask for, with the parameters it would have had."""
        name = schedule.template.name
        before: dict[str, object] = {}
        params: dict[str, object] = {"template": name}
        kinds: dict[str, BaseDistribution] = {
            "template": CategoricalDistribution(list(self.space.knobs))
        }
        for knob, values in self.space.knobs[name].items():
            key, value = f"{name}/{knob}", schedule.config[knob]
            if len(self._possible(name, before, knob)) != 1:
                words = isinstance(value, str)
                params[key] = value if words else values.index(value)
                kinds[key] = (
                    CategoricalDistribution(values)
                    if words
                    else IntDistribution(0, len(values) - 1)
                )
            before[knob] = value
        value = self._results[schedule]
        self._study.add_trial(optuna.create_trial(params=params, distributions=kinds, value=value))

    def _possible(self, name: str, before: Config, knob: str) -> Sequence[int | str]:
        """A knob's values that the earlier knobs allow. If just one is left, it is no parameter."""
        knobs, template = self.space.knobs[name], self.space.templates[name]
        least = {other: values[0] for other, values in knobs.items()}
        rests = (least, self.space.fallbacks[name].config)
        return [
            value
            for value in knobs[knob]
            if not all(template.rejects({**rest, **before, knob: value}) for rest in rests)
        ]
