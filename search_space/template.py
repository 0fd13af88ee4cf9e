"""What a template must provide."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, ceil_div

Knobs = Mapping[str, tuple[int, ...] | tuple[str, ...]]
Config = Mapping[str, Any]  # one value for each knob

SMALL_JOB = 40_000  # multiply-adds, below which waking a second thread costs more than it saves


@dataclass(frozen=True)
class Template(ABC):
    """One algorithm, for one task on one target."""

    task: Task
    target: Target

    name: ClassVar[str]  # logs refer to it, and to the knobs' names, for good
    version: ClassVar[int] = 1

    @abstractmethod
    def applies(self) -> bool: ...

    @abstractmethod
    def estimated_efficiency(self) -> float:
        """A guess at its speed as a share of peak. The best rated gives the task's fallback."""

    @abstractmethod
    def knobs(self) -> Knobs:
        """Each knob's values, in an order that puts similar ones side by side."""

    def rejects(self, config: Config) -> str | None:
        """Why a combination of values cannot work, if it cannot."""
        return None

    @abstractmethod
    def fallback(self) -> Config:
        """A good configuration, from the shape and the hardware alone."""

    def canonical(self, config: Config) -> Config:
        """What each knob comes to for this shape, where several of its values do the same."""
        return config

    def packs(self, config: Config) -> bool:
        """False if the kernel takes weights that arrive at run time as they lie."""
        return True

    @abstractmethod
    def pack(self, config: Config, weights: Array) -> Array:
        """The weights as the kernel reads them. Unless the template applies only to constant
        weights, this may move values and add zeros, and nothing else.
        """

    def packing(self, config: Config) -> Hashable:
        """All that `pack` takes from a configuration. Worth overriding if packing is slow."""
        return tuple(config.items())

    def packed_size(self, config: Config) -> int:
        """The elements that `pack` gives. Worth overriding if packing is slow."""
        operand = self.task.operands[1]
        return self.pack(config, np.broadcast_to(np.zeros((), operand.dtype), operand.shape)).size

    @abstractmethod
    def emit(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        """Writes the kernel. `output.store` applies the fused tail."""

    @abstractmethod
    def features(self, config: Config) -> dict[str, float]:
        """What the cost model should know, in terms that mean the same for every shape."""

    def unrolled_size(self, config: Config) -> int:
        """The multiply-adds in its unrolled loop. Worth overriding if that makes builds slow."""
        return 0

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def sum_dtype(self) -> str:
        return self.task.op.infer(*self.task.operands).dtype

    @property
    def extra_features(self) -> tuple[str, ...]:
        """Of the CPU. Float kernels keep to their instruction set, so that they run on more."""
        return self.target.extensions if self.sum_dtype == "int32" else ()

    def thread_counts(self) -> tuple[int, ...]:
        return doublings(self.target.threads)

    def default_threads(self) -> int:
        return at_most(self.thread_counts(), self.task.multiplies // SMALL_JOB)

    def parallel(self, config: Config) -> int:
        """The limit for a stage. Using every thread carries over to a machine that has more."""
        return 0 if config["threads"] == self.target.threads else int(config["threads"])

    def balance(self, config: Config, items: int) -> dict[str, float]:
        """Features of how the work spreads over the threads."""
        turns = ceil_div(items, config["threads"])
        return {"turns": turns, "balance": items / (turns * self.target.threads)}


def doublings(limit: int) -> tuple[int, ...]:
    """1, 2, 4 and so on, and then the limit itself."""
    return (*(1 << power for power in range((limit - 1).bit_length())), limit)


def up_to(limit: int) -> tuple[int, ...]:
    return tuple(range(1, limit + 1))


def at_most(values: Iterable[Any], limit: float) -> int:
    """The largest value within the limit, or else the smallest."""
    ordered = sorted(values)
    return int(max((value for value in ordered if value <= limit), default=ordered[0]))


def filled(extent: int, size: int) -> float:
    """The share of whole tiles that an extent fills."""
    return extent / (ceil_div(extent, size) * size)
