"""The mix of number formats that `tune` has chosen for an error budget.

It is a row of the table `choices`: the region is the budget, and the alternative is this, as JSON.
"""

import json
from dataclasses import asdict, dataclass

from tilewright.db.records import RegionChoice
from tilewright.runtime.manifest import LayerFormat

BUDGET_REGION = "max-error "  # then the budget. No region of a graph has such an id.
NARROW_SUFFIX = " (narrow formats)"  # of the name of a model in a mix


@dataclass(frozen=True)
class MixPoint:
    """The time and the error of one mix that was tried."""

    label: str  # empty for a mix that the search only passed through
    seconds: float  # the sum of its kernels' times, before they were tuned any further
    error: float  # the worst of the samples that it ran on; a hopeless mix does not run on all


@dataclass(frozen=True)
class MixRecord:
    """A model's formats for one budget on one platform, and what they were chosen from."""

    max_error: float
    samples: str  # their hash
    alternatives: dict[str, str]  # of the graph's regions
    graph: str  # a hash of its tasks in float32
    formats: dict[int, str]  # by the position of a node in that graph
    model_id: str  # of the model in these formats, which is a model of its own in the log
    layers: tuple[LayerFormat, ...]
    task_seconds: dict[str, float]  # of every format that was on offer, by task id
    points: tuple[MixPoint, ...]

    def as_choice(self) -> RegionChoice:
        wide = tuple(layer.layer for layer in self.layers if layer.wide)
        title = f"formats within {self.max_error:g}"
        return RegionChoice(
            f"{BUDGET_REGION}{self.max_error!r}", title, wide, json.dumps(asdict(self))
        )

    @staticmethod
    def of(choice: RegionChoice) -> "MixRecord | None":
        """The record in a choice, or None if it is damaged."""
        import pydantic  # slow to import, and most commands do without

        try:
            return pydantic.TypeAdapter(MixRecord).validate_json(choice.alternative)
        except pydantic.ValidationError:
            return None
