"""The inputs and outputs of a padded graph."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.size_table import SizeTable
from tilewright.graph.frontends.ranges.tensor import (
    Axes,
    PaddedDigit,
    PaddedTensor,
    RangeRefused,
    axis_of_digits,
    axis_of_size,
)
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.padded import SizeInput
from tilewright.graph.signature import DATA_SIZES, Signature
from tilewright.graph.sizes import Dim, Dims, Size, Symbol, symbols_of, value_of
from tilewright.graph.tensor import Shape, require


@dataclass(frozen=True)
class PaddedModel:
    """A padded graph with its signature, and what its time depends on."""

    graph: Graph
    signature: Signature
    layer_symbols: frozenset[Symbol] = frozenset()
    window_symbols: frozenset[Symbol] = frozenset()


@dataclass(frozen=True)
class RangedInputs:
    """The true shapes of a model's inputs, of which some axes are symbols."""

    dims: Mapping[str, Dims]
    state: Mapping[str, str] = field(default_factory=dict)  # the output that each is tied to
    capacities: Mapping[str, Shape] = field(default_factory=dict)  # of the state, once known

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_of(*itertools.chain(*self.dims.values()))

    @property
    def state_symbols(self) -> list[Symbol]:
        return symbols_of(*(dim for name in self.state for dim in self.dims[name]))

    def with_symbols(self, new: Mapping[Symbol, Symbol]) -> "RangedInputs":
        def substituted(dim: Dim) -> Dim:
            symbol = dim.symbol if isinstance(dim, Size) else None
            return Size.of(new.get(symbol, symbol)) if symbol else dim

        dims = {name: tuple(map(substituted, own)) for name, own in self.dims.items()}
        return replace(self, dims=dims)

    def shapes_at(self, lengths: Mapping[str, int]) -> dict[str, Shape]:
        return {name: tuple(value_of(d, lengths) for d in own) for name, own in self.dims.items()}

    def axes(self, name: str) -> Axes:
        if name not in self.capacities:
            return tuple(map(axis_of_size, self.dims[name]))
        digits = map(PaddedDigit, self.dims[name], self.capacities[name])
        return tuple(map(axis_of_digits, digits))

    def model(
        self, sizes: SizeTable, inputs: Mapping[str, Node], results: Mapping[str, PaddedTensor]
    ) -> PaddedModel:
        """The model with these inputs and results. Each output gets the layout of an interface."""
        tied = {output: name for name, output in self.state.items() if name in self.capacities}
        outputs = {}
        for name, y in results.items():
            b = PaddedBuilder(Builder(y.node.name), sizes)
            for at in range(y.node.rank):
                y = b.without_gaps(y, at)
            outputs[name] = self._as_state(b, y, tied[name]) if name in tied else y
        nodes = {name: y.node for name, y in outputs.items()}
        shapes = {name: y.dims for name, y in outputs.items()}
        symbols, hidden = sizes.data_sizes(nodes.values(), itertools.chain(*shapes.values()))
        data_nodes = tuple(sizes.data_nodes) if hidden else ()
        if hidden:
            nodes = {DATA_SIZES: hidden, **nodes}
        counts = {x.name: x for x in Graph({}, nodes).nodes if isinstance(x.op, SizeInput)}
        if taken := counts.keys() & inputs.keys():
            raise RangeRefused(f"the input {taken.pop()!r} has the name of a size")
        return PaddedModel(
            Graph({**inputs, **counts}, nodes),
            Signature(self.dims, shapes, sizes.conditions, self.state, symbols, data_nodes),
            frozenset(sizes.layer_symbols),
            frozenset(sizes.window_symbols),
        )

    def _as_state(self, b: PaddedBuilder, y: PaddedTensor, name: str) -> PaddedTensor:
        """An output with the padded shape of the input that it is tied to."""
        require(y.node.rank == len(self.dims[name]), f"the state {name!r} changes its rank")
        for at, (dim, capacity) in enumerate(
            zip(self.dims[name], self.capacities[name], strict=True)
        ):
            size = y.dims[at] if isinstance(dim, Size) else dim
            if isinstance(size, int) and size < capacity:
                # The signature says how much of it is true, so the rest needs no digit.
                node = b.g.padded(y.node, at, 0, capacity - size)
                y = PaddedTensor(node, y.axes_with(at, (PaddedDigit(size, capacity),)))
            else:
                y = b.rearranged(y, at, axis_of_digits(PaddedDigit(size, capacity)))
        return y
