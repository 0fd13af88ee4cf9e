"""The records that are written to the log and read from it."""

import json
import math
from dataclasses import dataclass
from typing import NamedTuple

UNSOUND = ("wrong_result", "crash")  # code whose last trial ended so is never compiled
VNNI, DOTPROD, DIRECT = "vnni", "dotprod", "direct"  # in the target of a platform


def decoded(text: str) -> object:
    """A JSON column's value, or None if it is damaged. One bad record must not spoil the rest."""
    try:
        return json.loads(text)
    except (ValueError, TypeError):
        return None


def duration(seconds: object) -> float | None:
    """A time from the log, or None if it is missing or damaged."""
    return seconds if isinstance(seconds, float) and 0 < seconds < math.inf else None


@dataclass(frozen=True)
class Platform:
    """The machine, target and thread count of a measurement. A task is tuned only for those."""

    machine_id: str
    target: str  # the instruction set, then any extension and `direct`, each after a plus
    threads: int

    @staticmethod
    def of(machine_id: str, isa: str, extension: str, direct: bool, threads: int) -> "Platform":
        parts = (isa, extension, DIRECT * direct)
        return Platform(machine_id, "+".join(filter(None, parts)), threads)

    @property
    def isa(self) -> str:
        return self.target.partition("+")[0]

    @property
    def extension(self) -> str:
        """The instructions that an integer task could use besides: VNNI, DOTPROD or none."""
        return next((part for part in self.target.split("+")[1:] if part != DIRECT), "")

    @property
    def is_direct(self) -> bool:
        """Whether Winograd was switched off."""
        return DIRECT in self.target.split("+")[1:]

    @property
    def without_extension(self) -> "Platform":
        return Platform.of(self.machine_id, self.isa, "", self.is_direct, self.threads)


@dataclass(frozen=True)
class Trial:
    """One schedule of a task, as it was built, checked and timed."""

    id: str
    task_id: str
    template: str
    template_version: int
    knobs: str  # JSON; a reader must expect it to be damaged
    is_fallback: bool
    code_hash: str | None
    cache_state: str
    predicted_seconds: float | None
    seconds: float | None
    samples: str
    status: str
    error: str | None
    slowdown: float | None = None  # its time over the fallback's; None if the machine was busy


class Outcome(NamedTuple):
    """The fields of a trial that a search needs, kept few since a long log has very many."""

    template: str
    template_version: int
    knobs: str
    code_hash: str | None
    cache_state: str
    status: str
    seconds: float | None
    slowdown: float | None


@dataclass(frozen=True)
class Verdict:
    """The winner of a race. Both times are on the scale of that one race."""

    trial: Trial
    seconds: float
    fallback_seconds: float | None
    model_id: str | None = None  # set if the race ran inside that model, and holds only for it


@dataclass(frozen=True)
class RegionChoice:
    """The alternative that a region of a model's graph is compiled with."""

    region: str  # its id
    title: str
    layers: tuple[str, ...]
    alternative: str


@dataclass(frozen=True)
class TaskUse:
    """A task, and the layers of a model that run it."""

    id: str
    key: str
    title: str
    count: int = 1  # 0 if only another alternative of a region runs it
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelRecord:
    """A model with fixed input shapes, or one variant of it, and its tasks."""

    id: str
    content_hash: str
    name: str
    inputs: str
    tasks: tuple[TaskUse, ...]


@dataclass(frozen=True)
class Night:
    """What a nightly job timed of one library."""

    library: str
    outcome: str
    seconds: float
    previous_seconds: float | None  # of the library that was published, in the same race
