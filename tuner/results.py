"""The progress and the results that a run reports."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tilewright.db.mixes import MixPoint
from tilewright.db.records import RegionChoice
from tilewright.runtime.manifest import LayerFormat


class StopReason(StrEnum):
    """Why a search ended."""

    TIME = "time"
    TRIALS = "trials"
    CONVERGED = "converged"  # more trials were unlikely to help
    EXHAUSTED = "exhausted"  # every schedule has been tried
    BUSY = "busy"  # with no budget, other programs wasted too many trials


@dataclass(frozen=True)
class TunedTask:
    """The result of a run for one task."""

    id: str
    title: str
    count: int  # of layers that run it
    trials: int  # in this run
    failures: dict[str, int]  # by kind
    best_seconds: float | None
    fallback_seconds: float | None


@dataclass(frozen=True)
class TunedModel:
    """The outcome of racing inside the whole model."""

    name: str
    best_seconds: float
    fallback_seconds: float
    regions: tuple[RegionChoice, ...] = ()


@dataclass(frozen=True)
class TunedMix:
    """The number formats that were chosen for a model under an error budget."""

    name: str
    max_error: float
    layers: tuple[LayerFormat, ...]
    points: tuple[MixPoint, ...]  # the chosen mix first


@dataclass(frozen=True)
class Progress:
    """The state of a run that is under way."""

    tasks: tuple[TunedTask, ...]
    seconds: float
    seconds_left: float | None
    trials_left: int | None


@dataclass(frozen=True)
class TuneResult:
    """The outcome of a run."""

    log: Path | str  # a URL is text, without its password
    machine: str
    target: str
    threads: int
    trials: int
    failures: dict[str, int]
    seconds: float
    stopped: str  # the value of a StopReason
    tasks: tuple[TunedTask, ...]
    models: tuple[TunedModel, ...]
    busy_seconds: float = 0.0  # for which other programs had the cores
    mixes: tuple[TunedMix, ...] = ()
