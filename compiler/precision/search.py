"""Searches for the fastest mix of number formats that keeps an error budget.

Errors from different kernels are nearly independent, so their squares add up. A kernel's share is
the error that a format leaves in its own result, times the kernel's sensitivity: how much of that
reaches the outputs. Ordering the changes of format by error added for time saved gives a chain of
mixes, from float32 to the fastest. That model only orders them. Bisection finds the last one that
keeps the budget when it is run, on half of the samples, and the other half has to confirm it.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.compiler.precision.budget import LEAST_MARGIN, ErrorBudget
from tilewright.compiler.precision.options import Mix, Options, Seconds
from tilewright.compiler.precision.runner import MixRunner
from tilewright.graph.model import Graph
from tilewright.graph.rewrites.number_formats import FLOAT32, FORMATS, Formatter
from tilewright.graph.tensor import ceil_div
from tilewright.runtime.samples import Sample

LEAST_GAIN = 0.02  # of a kernel's time, for which it takes a less exact format
PROBED_SAMPLES = 2  # on which sensitivities are measured: those with the largest errors
PROBING_SECONDS = 8  # of modelled time. Beyond it, neighbouring kernels are probed together.
PROBES = ("int16", "int16 winograd-4")  # formats that are exact enough to act linearly
LEAST_SENSITIVITY = 1e-3  # so that kernels which the samples do not show go by their own error
HUGE = 1e30  # stands in for an infinite error

Errors = Mapping[int, Mapping[str, float]]  # by position and by format


class _Change(NamedTuple):
    """One kernel's step to its next faster format."""

    cost: float  # in squared error, for each second that it saves
    position: int
    format: str


@dataclass(frozen=True)
class MixSearch:
    """Chooses among a graph's options. It keeps every error that it measures."""

    graph: Graph
    options: Options
    budget: ErrorBudget
    runner: MixRunner
    _errors: dict[frozenset[tuple[int, str]], dict[Sample, float]] = field(default_factory=dict)
    _predicted: dict[int, Mapping[str, float]] = field(default_factory=dict)

    def best(self, seconds: Seconds) -> Mix:
        """The fastest mix found that keeps the budget, given each task's time."""
        fastest = self._fastest(seconds)
        if self.holds(fastest):
            return fastest
        if not self._predicted:
            self._predicted.update(self._predicted_errors(fastest, seconds))
        changes = sorted(self._changes(seconds), key=lambda change: change.cost)
        chain = [
            {c.position: c.format for c in changes[:count]} for count in range(len(changes) + 1)
        ]
        chosen = self._last_that_holds(chain)
        # Each further try makes the other samples less of an independent check, so the steps grow.
        step = ceil_div(chosen, 16)
        while not self.holds(chain[chosen]):
            chosen, step = max(0, chosen - step), 2 * step
        return chain[chosen]

    def hardest_sample(self) -> tuple[Sample, float] | None:
        """The worst sample of the most exact mix that was run, and its error."""
        worst = [max(errors.items(), key=lambda pair: pair[1]) for errors in self._errors.values()]
        return min(worst, key=lambda pair: pair[1], default=None)

    def best_single(self, seconds: Seconds) -> tuple[str, Mix]:
        """The fastest format that keeps the budget when every kernel that can has it."""
        singles: dict[str, Mix] = {FLOAT32: {}, **{name: self._single(name) for name in FORMATS}}
        ordered = sorted(singles.items(), key=lambda single: self.seconds_of(single[1], seconds))
        return next(single for single in ordered if self.holds(single[1]))

    def holds(self, mix: Mix, groups: Sequence[Sequence[Sample]] = ()) -> bool:
        """Whether a mix keeps the budget with a margin, on all samples or on some."""
        return not mix or all(self._holds_on(mix, own) for own in groups or self.budget.groups)

    def worst_error(self, mix: Mix) -> float:
        """The largest error of a mix's outputs, over all samples."""
        samples = self.budget.samples if mix else ()
        if self.runner.watches_inner_values:
            return max((self.runner.error(mix, x, outputs_only=True) for x in samples), default=0.0)
        return max((self.error(mix, sample) for sample in samples), default=0.0)

    def seconds_of(self, mix: Mix, seconds: Seconds) -> float:
        """The time of the model with a mix."""
        nodes = (
            self.options[position][mix[position]] if position in mix else node
            for position, node in enumerate(self.graph.nodes)
        )
        return sum(seconds.get(node.task, 0) for node in nodes)

    def tried(self) -> Iterator[tuple[Mix, float]]:
        """Yields each mix that was run, with its worst error on the samples that it was run on."""
        return ((dict(mix), max(errors.values())) for mix, errors in self._errors.items())

    def error(self, mix: Mix, sample: Sample) -> float:
        known = self._errors.setdefault(frozenset(mix.items()), {})
        if sample not in known:
            known[sample] = self.runner.error(mix, sample)
        return known[sample]

    def _holds_on(self, mix: Mix, samples: Sequence[Sample]) -> bool:
        errors = []
        for sample in samples:
            errors.append(self.error(mix, sample))
            if LEAST_MARGIN * errors[-1] > self.budget.max_error:
                return False
        return self.budget.expected_worst(errors) <= self.budget.max_error

    def _single(self, name: str) -> Mix:
        """The mix with one format wherever it is on offer, under whatever name."""
        formatter = Formatter()
        return {
            position: listed
            for position, own in self.options.items()
            if (wanted := formatter.in_format(own[FLOAT32], name))
            for listed, node in own.items()
            if node.task == wanted.task
        }

    def _fastest(self, seconds: Seconds) -> Mix:
        mix = {}
        for position, own in self.options.items():
            name = min(own, key=lambda name: seconds[own[name].task])
            if seconds[own[name].task] < (1 - LEAST_GAIN) * seconds[own[FLOAT32].task]:
                mix[position] = name
        return mix

    def _last_that_holds(self, chain: Sequence[Mix]) -> int:
        good, bad, samples = 0, len(chain), self.budget.for_choosing
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self.holds(chain[middle], samples) else (good, middle)
        return good

    def _changes(self, seconds: Seconds) -> Iterator[_Change]:
        """Yields each kernel's steps along the convex hull of its formats' times and errors."""
        for position, own in self.options.items():
            times = {name: seconds[node.task] for name, node in own.items()}
            errors, current, least = self._predicted[position], FLOAT32, 0.0
            while faster := [
                name for name in own if times[name] < (1 - LEAST_GAIN) * times[current]
            ]:
                cost, current = min(
                    (
                        (errors[name] ** 2 - errors[current] ** 2) / (times[current] - times[name]),
                        name,
                    )
                    for name in faster
                )
                least = max(least, cost)  # so that sorting keeps a kernel's steps in their order
                yield _Change(least, position, current)

    def _predicted_errors(self, fastest: Mix, seconds: Seconds) -> Errors:
        """The error of the outputs that each format of each kernel would cause by itself."""
        choosing = (sample for group in self.budget.for_choosing for sample in group)
        by_error = sorted(choosing, key=lambda s: -self.error(fastest, s))
        samples = by_error[:PROBED_SAMPLES]
        # A probe runs half of the model, on average.
        work = len(samples) * len(self.options) * self.seconds_of({}, seconds) / 2
        per_probe = math.ceil(work / PROBING_SECONDS) or 1
        measured = [self._errors_on(sample, per_probe) for sample in samples]
        return {
            position: {name: statistics.fmean(m[position][name] for m in measured) for name in own}
            for position, own in self.options.items()
        }

    def _errors_on(self, sample: Sample, per_probe: int) -> Errors:
        local = {
            position: {name: min(error, HUGE) for name, error in own.items()}
            for position, own in self.runner.local_errors(sample).items()
        }
        probes = [
            (
                position,
                next((name for name in PROBES if name in own), None)
                or max(own, key=own.__getitem__),
            )
            for position, own in local.items()
        ]
        mixes = [dict(probes[at : at + per_probe]) for at in range(0, len(probes), per_probe)]
        errors = {}
        for mix, error in zip(mixes, self.runner.errors_of_each(mixes, sample), strict=True):
            caused = math.hypot(*(local[position][name] for position, name in mix.items()))
            sensitivity = max(LEAST_SENSITIVITY, min(error, HUGE) / caused if caused else 1)
            for position in mix:
                errors[position] = {
                    name: sensitivity * own for name, own in local[position].items()
                }
        return errors
