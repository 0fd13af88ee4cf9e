"""What a comparison finds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class OutputError:
    """How far one output is from the reference's, over all samples."""

    name: str
    dtype: str
    error: float  # the worst `relative_distance`, which may be infinite
    values: int
    unequal: int  # of the values that must be equal: all but the finite floats
    largest_difference: float  # between two finite values


@dataclass(frozen=True)
class EngineResult:
    """The error and time of the library or of another engine, or the reason for having none."""

    name: str
    status: Literal["measured", "not installed", "failed"]
    version: str | None = None
    precision: str | None = None  # the float type that another engine computes in
    reason: str | None = None  # for a failure
    error: float | None = None  # the worst `relative_error`, which may be infinite
    outputs: tuple[OutputError, ...] = ()
    seconds: float | None = None


@dataclass(frozen=True)
class CompareResult:
    """A library beside the engines of its model's format."""

    model: Path
    library: Path
    threads: int
    samples: int  # 0 if the inputs were random
    reference: str  # the name of the engine whose float32 results the errors are measured from
    engines: tuple[EngineResult, ...]  # the library comes first
    max_error: float | None = None  # the error budget that the library was compiled with
    # If the library has several sizes or state: the inputs of each call that the times cover.
    timed_shapes: tuple[dict[str, tuple[int, ...]], ...] = ()
