"""The cost model's features of a schedule. None of them depends on the epilogue."""

import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space

Features = dict[str, float]


@dataclass(frozen=True, eq=False)
class TuneContext:
    """A task on some hardware in one cache state. Times compare only within one context."""

    space: Space
    cache: CacheState

    def features(self, schedule: Schedule) -> Features:
        name, found = schedule.template.name, _of_schedule(schedule)
        if "modelled_peak" in found:
            found["modelled_gain"] = found["modelled_peak"] / self._usual_peak
        pairs = zip(schedule.canonical_form, self.space.fallbacks[name].canonical_form, strict=True)
        found["knobs_off_fallback"] = sum(own != usual for own, usual in pairs)
        return {**found, **self._common, "rating": self._ratings[name]}

    @cached_property
    def _usual_peak(self) -> float:
        """The best that any template's fallback is modelled to reach."""
        fallbacks = self.space.fallbacks.values()
        return max(_of_schedule(schedule).get("modelled_peak", 0) for schedule in fallbacks)

    @cached_property
    def _ratings(self) -> dict[str, float]:
        best = self.space.fallback.template.estimated_efficiency()
        return {
            name: template.estimated_efficiency() / best
            for name, template in self.space.templates.items()
        }

    @cached_property
    def _common(self) -> Features:
        """The features of the task. All operands but the first count as weights."""
        task, target = self.space.task.without_epilogue, self.space.target
        (data, *weights), machine = task.operands, target.machine
        return {
            "work": math.log2(task.multiplies / target.lanes),
            "uses_per_datum": task.multiplies / data.size,
            "uses_per_weight": task.multiplies / max(1, sum(x.size for x in weights)),
            "data_over_l2": data.nbytes / machine.l2,
            "weights_over_l2": sum(x.nbytes for x in weights) / machine.l2,
            "result_over_l2": task.result.nbytes / machine.l2,
            "passing_over_l3": self.cache.eviction_bytes / (machine.l3 or machine.l2),
            "cycles_per_vector": target.cycles_per_vector,
            "constant_weights": all(x.constant for x in weights),
            "planar_data": bool(data.layout),
        }


def _of_schedule(schedule: Schedule) -> Features:
    template, config = schedule.template, schedule.config
    found = {f"template={template.name}": 1.0}
    for knob, value in template.canonical(config).items():
        found |= {f"{knob}={value}": 1.0} if isinstance(value, str) else {knob: value}
    if "threads" in found:
        found["threads"] /= template.target.threads
    return found | template.features(config)
