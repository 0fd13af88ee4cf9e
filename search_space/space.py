"""All the schedules of one task, across the templates that compete for it."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.codegen.targets.target import Target
from tilewright.graph.task import Task
from tilewright.search_space import cpu, cuda
from tilewright.search_space.cpu import cortex_m
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.template import Config, Template, at_most

Templates = Sequence[type[Template]]


class NoSuchSchedule(Exception):
    """A record from a log does not describe a schedule of this release."""


def _templates_for(target: Target) -> Templates:
    return cuda.TEMPLATES if target.gpu else cortex_m.TEMPLATES if target.bare else cpu.TEMPLATES


class Space:
    def __init__(self, task: Task, target: Target, templates: Templates = ()) -> None:
        self.task, self.target = task, target
        candidates = [kind(task, target) for kind in templates or _templates_for(target)]
        applying = [template for template in candidates if template.applies()]
        applying.sort(key=lambda template: -template.estimated_efficiency())
        self.templates = {template.name: template for template in applying}
        self.knobs = {template.name: template.knobs() for template in applying}
        self.fallbacks = {t.name: Schedule(t, t.fallback()) for t in applying}
        self.fallback = self.fallbacks[applying[0].name]

    def size(self, name: str) -> int:
        """The combinations of one template's knobs, including those that it rejects."""
        return math.prod(map(len, self.knobs[name].values()))

    def is_small(self, limit: int) -> bool:
        return sum(map(self.size, self.knobs)) <= limit

    def __iter__(self) -> Iterator[Schedule]:
        for name, knobs in self.knobs.items():
            for values in itertools.product(*knobs.values()):
                if schedule := self.schedule(name, dict(zip(knobs, values, strict=True))):
                    yield schedule

    def schedule(self, name: str, config: Config) -> Schedule | None:
        template = self.templates[name]
        return None if template.rejects(config) else Schedule(template, config)

    def sample(self, rng: random.Random) -> Schedule:
        """Each template is as likely as any other, whatever the size of its space."""
        name = rng.choice(list(self.templates))
        for _ in range(100):
            config = {knob: rng.choice(values) for knob, values in self.knobs[name].items()}
            if schedule := self.schedule(name, config):
                return schedule
        return self.fallbacks[name]

    def neighbour(self, schedule: Schedule, rng: random.Random) -> Schedule | None:
        """The schedule with one to three knobs turned, unless its template rejects that."""
        name, config = schedule.template.name, dict(schedule.config)
        free = [knob for knob, values in self.knobs[name].items() if len(values) > 1]
        for knob in rng.sample(free, min(len(free), rng.choice((1, 1, 2, 2, 3)))):
            config[knob] = rng.choice([v for v in self.knobs[name][knob] if v != config[knob]])
        return self.schedule(name, config)

    def steps(self, schedule: Schedule) -> Iterator[Schedule]:
        """The schedules with one knob turned: a number to the next that matters, a word to any."""
        name = schedule.template.name
        for knob, values in self.knobs[name].items():
            at = values.index(schedule.config[knob])
            for way in (values[at + 1 :], values[:at][::-1]):
                turned = (self.schedule(name, {**schedule.config, knob: value}) for value in way)
                moved = (s for s in turned if s and s.canonical_form != schedule.canonical_form)
                yield from moved if isinstance(values[0], str) else itertools.islice(moved, 1)

    def restore(self, name: str, knobs: object) -> Schedule:
        """The schedule that a record names. A knob that is newer takes the fallback's value."""
        config = self._config(name, knobs)
        for knob, value in config.items():
            if type(value) not in (int, str) or value not in self.knobs[name][knob]:
                raise NoSuchSchedule(f"{knob}={value!r} is not a value of that knob")
        if problem := self.templates[name].rejects(config):
            raise NoSuchSchedule(problem)
        return Schedule(self.templates[name], config)

    def nearest(self, name: str, knobs: object) -> Schedule:
        """For a record of another shape: a number that a knob lacks becomes the next lower one."""
        config = self._config(name, knobs)
        for knob, values in self.knobs[name].items():
            if type(config[knob]) is int and isinstance(values[0], int):
                config[knob] = at_most(values, config[knob])
        return self.restore(name, config)

    def _config(self, name: str, knobs: object) -> dict[str, Any]:
        if name not in self.templates:
            raise NoSuchSchedule(f"its template {name!r} does not apply")
        if not isinstance(knobs, dict) or not knobs:
            raise NoSuchSchedule("its knobs are damaged")
        return {knob: knobs.get(knob, usual) for knob, usual in self.fallbacks[name].config.items()}
