"""The true shapes of a graph's inputs and outputs, where a library takes more than one size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.graph.sizes import (
    DataSymbol,
    Dim,
    Dims,
    Lengths,
    Size,
    Symbol,
    symbols_of,
    value_of,
)
from tilewright.graph.tensor import Array, Shape

# The name of a graph's first output, if it has sizes that depend on the data. No caller sees it. It
# lists the value of each of `data_symbols`, and then the results of the checks on such sizes, which
# nothing else would read.
DATA_SIZES = "\0data sizes"

# What the names of state begin with where the model's file keeps it inside: for TFLite's resource
# variables, and for the variable tensors of its LSTM.
VARIABLE_PREFIX, LSTM_PREFIX = "variable/", "lstm/"


@dataclass(frozen=True)
class SizeCondition:
    """A relation between two sizes, which a node needs and the ranges do not ensure."""

    first: Dim
    second: Dim
    is_equality: bool  # if not, the first must be at most the second
    node: str

    def holds(self, lengths: Mapping[str, int]) -> bool:
        first, second = value_of(self.first, lengths), value_of(self.second, lengths)
        return first == second if self.is_equality else first <= second

    @property
    def relation(self) -> str:
        return f"{self.first} to be {'equal to' if self.is_equality else 'at most'} {self.second}"

    def __str__(self) -> str:
        return f"the node {self.node!r} needs {self.relation}"


@dataclass(frozen=True)
class Signature:
    """The inputs that one variant of a model takes, and the outputs that it gives for them.

    The graph's own tensors have fixed shapes, which are at least as large. A true tensor lies in
    the corner at which all coordinates start, and the rest is padding of any content.
    """

    inputs: Mapping[str, Dims]  # with those of the state; each axis is a number or one symbol
    outputs: Mapping[str, Dims]  # with those of the state
    conditions: tuple[SizeCondition, ...] = ()
    # Each input that is state, with the output that it takes its next value from. The two have one
    # type and padded shape, which is the same in all variants.
    state: Mapping[str, str] = field(default_factory=dict)
    data_symbols: tuple[DataSymbol, ...] = ()  # which `conditions` never have
    # The names of the nodes that take a size from the data. The graph has `DATA_SIZES` if any does.
    data_nodes: tuple[str, ...] = ()

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_of(*(dim for dims in self.inputs.values() for dim in dims))

    def output_shapes(self, lengths: Lengths, results: Mapping[str, Array]) -> dict[str, Shape]:
        """The true shapes of the outputs, after a run at these lengths has given these results."""
        counts = {x.name: int(results[DATA_SIZES][at]) for at, x in enumerate(self.data_symbols)}
        return {
            name: tuple(value_of(dim, {**lengths, **counts}) for dim in dims)
            for name, dims in self.outputs.items()
        }

    def lengths(self, shapes: Mapping[str, Shape]) -> dict[str, int] | None:
        """Each symbol's value, by name, for inputs of these shapes. None if they do not fit."""
        found: dict[str, int] = {}
        for name, dims in self.inputs.items():
            if len(shapes[name]) != len(dims):
                return None
            for dim, length in zip(dims, shapes[name], strict=True):
                symbol = dim.symbol if isinstance(dim, Size) else None
                if symbol and symbol.low <= length <= symbol.high:
                    found.setdefault(symbol.name, length)
                if length != (found.get(symbol.name) if symbol else dim):
                    return None
        return found if all(condition.holds(found) for condition in self.conditions) else None
