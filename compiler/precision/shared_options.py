"""The number formats that all variants of a library can take together.

Variants share their weights, so a layer has the same format in each. A mix is therefore given for
the last variant, which is the widest of a range, and is carried to the others by the layers' names.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.codegen.targets.target import Target
from tilewright.compiler.dispatch import variant_factors
from tilewright.compiler.precision.options import Mix, Options, Seconds, find_options
from tilewright.compiler.workload import Workload
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.layers import Layer
from tilewright.graph.rewrites.number_formats import FLOAT32, FORMATS
from tilewright.graph.task import Task


@dataclass(frozen=True)
class VariantOptions:
    """The formats that the kernels of one variant can take, and the modelled time of each task."""

    workload: Workload  # in float32
    options: Options
    estimates: Seconds
    sources: Mapping[int, int]  # for each position, that of the same kernel in the last variant

    def carried(self, mix: Mix) -> Mix:
        """A mix of the last variant, as this one has it."""
        wanted = {at: mix.get(self.sources[at]) for at in self.options}
        return {at: name for at, name in wanted.items() if name and name in self.options[at]}

    def seconds_of(self, mix: Mix, seconds: Seconds) -> float:
        """The time of this variant with a mix of the last."""
        own = self.carried(mix)
        nodes = enumerate(self.workload.graph.nodes)
        tasks = ((self.options[at][own[at]] if at in own else node).task for at, node in nodes)
        return sum(seconds.get(task, 0) for task in tasks)


@dataclass(frozen=True)
class SharedOptions:
    """The options of a library's variants, which agree wherever a format changes weights."""

    variants: tuple[VariantOptions, ...]

    @staticmethod
    def find(
        workloads: Sequence[Workload],
        target: Target,
        is_allowed: Callable[[Task], bool] = lambda _: True,
    ) -> "SharedOptions":
        last = workloads[-1]
        offered, estimates = find_options(last, target)
        positions = {key: at for at, key in _keys(last.graph).items() if at in offered}
        variants = []
        for workload in workloads[:-1]:
            keys = _keys(workload.graph).items()
            sources = {at: positions[key] for at, key in keys if key in positions}
            names = {at: list(offered[source]) for at, source in sources.items()}
            variants.append(
                VariantOptions(workload, *find_options(workload, target, names), sources)
            )
        variants.append(VariantOptions(last, offered, estimates, {at: at for at in offered}))
        variants = [_keeping(own, lambda _, __, node: is_allowed(node.task)) for own in variants]
        lacking = {
            (source, name)
            for own in variants
            for at, source in own.sources.items()
            for name, node in offered[source].items()
            if _changes_weights(name, node) and name not in own.options.get(at, ())
        }
        return SharedOptions(
            tuple(_keeping(own, lambda at, name, _: (at, name) not in lacking) for own in variants)
        )

    @property
    def last(self) -> VariantOptions:
        return self.variants[-1]

    @cached_property
    def estimates(self) -> Seconds:
        """The modelled time of every task of all variants."""
        return {task: time for own in self.variants for task, time in own.estimates.items()}

    def with_formats(self, mix: Mix) -> list[Workload]:
        return [own.workload.with_formats(own.carried(mix)) for own in self.variants]

    def combined(self, seconds: Seconds) -> Seconds:
        """What each task of the last variant adds to the library's time, with its counterparts."""
        if len(self.variants) == 1:
            return seconds
        factors = variant_factors([own.seconds_of({}, seconds) for own in self.variants])
        nodes = self.last.workload.graph.nodes
        total = {node.task: factors[-1] * seconds.get(node.task, 0) for node in nodes}
        counterparts = [
            {source: own.options[at] for at, source in own.sources.items() if at in own.options}
            for own in self.variants
        ]
        for source, formats in self.last.options.items():
            for name, node in formats.items():
                total[node.task] = sum(
                    factor * seconds[own[source].get(name, own[source][FLOAT32]).task]
                    for factor, own in zip(factors, counterparts, strict=True)
                    if source in own
                )
        return total


def _keys(graph: Graph) -> dict[int, tuple[str, type, int]]:
    """For each kernel's position, what tells it from the others and is alike in all variants."""
    keys, seen = {}, Counter[tuple[str, type]]()
    for position, node in enumerate(graph.nodes):
        kind = (node.name, Layer if isinstance(node.op, Layer) else type(node.op))
        keys[position] = (*kind, seen[kind])
        seen[kind] += 1
    return keys


def _changes_weights(name: str, node: Node) -> bool:
    has_weights = isinstance(node.op, Layer) and node.inputs[1].value is not None
    return has_weights and name != FLOAT32 and bool(FORMATS[name].products or FORMATS[name].storage)


def _keeping(variant: VariantOptions, keeps: Callable[[int, str, Node], bool]) -> VariantOptions:
    """A variant with only float32 and the options that pass a test of source, format and node."""
    options = {
        at: {
            name: node
            for name, node in formats.items()
            if name == FLOAT32 or keeps(variant.sources[at], name, node)
        }
        for at, formats in variant.options.items()
    }
    return replace(variant, options=options)
