"""Weighs the time of each model and variant that a run tunes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.compiler.dispatch import variant_factors
from tilewright.compiler.workload import Workload


@dataclass(frozen=True)
class WeightedLibrary:
    """The variants of one library, and how much its time matters."""

    variants: Sequence[Workload]
    weight: float


def workload_weights(
    libraries: Sequence[WeightedLibrary], seconds: Mapping[Workload, float]
) -> dict[Workload, float]:
    """What a second that is saved in each workload is worth, given the time of each."""
    weights = dict.fromkeys(seconds, 0.0)
    for library in libraries:
        factors = variant_factors([seconds[variant] for variant in library.variants])
        for variant, factor in zip(library.variants, factors, strict=True):
            weights[variant] += library.weight * factor
    return weights
