"""The run-time sizes of one import: their nodes, and their conditions."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from tilewright.graph.builder import Builder, count_node, is_known
from tilewright.graph.control_flow import BlockBuilder
from tilewright.graph.frontends.common.import_options import DEFAULT_OPTIONS, ImportOptions
from tilewright.graph.frontends.ranges.estimates import Estimates, has_unknowns
from tilewright.graph.frontends.ranges.size_values import SizeValues
from tilewright.graph.frontends.ranges.tensor import RangeRefused
from tilewright.graph.model import Node, in_order
from tilewright.graph.ops.faults import Checked, Fault
from tilewright.graph.ops.padded import COUNT, ComputedSize
from tilewright.graph.signature import SizeCondition
from tilewright.graph.sizes import (
    DataSymbol,
    Dim,
    Size,
    Symbol,
    bounds,
    depends_on_data,
    symbols_of,
)
from tilewright.graph.tensor import MAX_ELEMENTS, Array, ShapeError, require

CHECKED_LENGTHS = 256  # at each end of a range, for which a condition is tried when compiling
# A size that depends on the data has at least this much room. An axis with room for one element
# would be taken for a broadcast one.
LEAST_ROOM = 2
MOST_COUNTS = 2  # of the data in the size of a concatenation, beyond which it gets one of its own


class NoBound(ShapeError):
    """Neither the graph nor the user bounds a size that depends on the data."""


class SizeTable:
    """Makes one node for each run-time size, and gathers what the nodes need of the sizes."""

    def __init__(self, options: ImportOptions = DEFAULT_OPTIONS) -> None:
        self._options = options
        self._counts: dict[Dim, Node] = {}
        self._conditions: dict[tuple[Dim, Dim, bool], SizeCondition] = {}
        self._checks: list[Node] = []  # of the conditions that depend on the data
        self._data_symbols: list[DataSymbol] = []
        self._named = Counter[str]()  # how many symbols each node has made
        self.blocks: list[BlockBuilder] = []  # those that are open, the innermost last
        self._checked_in: dict[BlockBuilder, list[SizeCondition]] = defaultdict(list)
        self._measured: dict[Dim, Dim] = {}  # by the estimate of its count
        self.values_of, self.estimates = SizeValues().of, Estimates()
        self.data_nodes: dict[str, None] = {}  # the names of those that measure or check the data
        # The length that a slice such as x[i:i+4] has unless it meets an end, by its true size.
        self.full_lengths: dict[Dim, Dim] = {}
        # The symbols on which the work of a layer with weights depends, and those of its windows.
        self.layer_symbols: set[Symbol] = set()
        self.window_symbols: set[Symbol] = set()

    @property
    def conditions(self) -> tuple[SizeCondition, ...]:
        """The conditions that a library can check before it runs."""
        return tuple(x for x in self._conditions.values() if not depends_on_data(x.first, x.second))

    def count(self, size: Dim) -> Node:
        """The node that holds a size."""
        if isinstance(size, int):
            return count_node(size, self.count)
        if size not in self._counts:
            self._counts[size] = count_node(size, self.count)
        return self._counts[size]

    def node_of(self, g: Builder, values: Array, dtype: str) -> Node:
        """A node that holds an array of sizes."""
        if not any(isinstance(size, Size) for size in values.flat):
            return g.constant(values, dtype)
        joined = g.concat(list(map(self.count, values.flat)), 0)
        return g.cast(g.reshape(joined, values.shape), dtype)

    def depends_on_sizes(self, node: Node) -> bool:
        values = self.values_of(node)
        return values is not None and any(isinstance(size, Size) for size in values.flat)

    def measured(self, g: Builder, count: Node, most: int | None = None) -> Dim:
        """The size that a node's one integer stands for. Equal counts give the same size.

        The count must not be negative, and if `most` is given, it must be at most that. Otherwise
        its bound is what the graph shows, or what the user says. A run that passes that fails.
        """
        count = g.reshape(g.cast(count, COUNT.dtype), COUNT.shape)
        estimate, given = self.estimates.single(count), self._given_bound(g.name)
        if not has_unknowns(estimate):
            return estimate
        self.data_nodes[g.name] = None
        if estimate in self._measured and bounds(self._measured[estimate])[1] <= given:
            return self._measured[estimate]
        low, high = bounds(estimate)
        high = min(high, given, MAX_ELEMENTS if most is None else most)
        if high >= MAX_ELEMENTS:
            high = self._default_bound(g.name)
        low, high = max(min(low, high), 0), max(high, 0)
        if (low, high) != (0, most):  # an estimate may be wrong, as after an overflow
            clamped = g.clamped(count, low, high)
            count = g.apply(Checked(Fault.OVER_BOUND), clamped, g.math("equal", clamped, count))
        size = self._measured[estimate] = self._new_symbol(g, count, low, high)
        return size

    def is_measured(self, count: Node) -> bool:
        """Whether a node's one integer equals a size that exists already."""
        return self.estimates.single(count) in self._measured

    def shortened(self, g: Builder, size: Dim) -> Dim:
        """A size as one new symbol, if it has too many counts of the data to work with."""
        if sum(isinstance(symbol, DataSymbol) for symbol in symbols_of(size)) <= MOST_COUNTS:
            return size
        if size not in self._measured:
            self._measured[size] = self._new_symbol(g, self.count(size), *bounds(size))
        return self._measured[size]

    def check(self, g: Builder, holds: Node) -> None:
        """Fails each run in which a boolean is false, as one whose shapes do not fit."""
        if is_known(holds):
            require(g.known(holds, "condition").item(), "its sizes do not fit its operands")
        elif (known := self.estimates.of(holds)) is None or known.item() != 1:
            self.data_nodes[g.name] = None
            anchor = self.blocks[-1].index if self.blocks else self.count(0)
            self._checks.append(g.apply(Checked(Fault.SHAPE_MISMATCH), anchor, holds))

    def bound_of(self, g: Builder, count: Node) -> int:
        """The most that a node's one integer can be, as far as the graph shows."""
        return bounds(self.estimates.single(g.reshape(count, COUNT.shape)))[1]

    def room_up_to(self, g: Builder, most: int) -> int:
        """The bound of a count that does not exist yet, and that will be at most `most`."""
        high = min(most, self._given_bound(g.name))
        return max(high if high < MAX_ELEMENTS else self._default_bound(g.name), LEAST_ROOM)

    @contextmanager
    def inside(self, block: BlockBuilder) -> Iterator[None]:
        """Keeps the sizes and the checks that arise in a block to it. It must be closed in here."""
        checks, symbols, measured = self._checks, self._data_symbols, self._measured
        self._checks, self._data_symbols, self._measured = block.checks, [], dict(measured)
        self.blocks.append(block)
        try:
            yield
            checks += block.checks
        finally:
            self.blocks.pop()
            self._checks, self._data_symbols, self._measured = checks, symbols, measured

    def require_common(self, first: BlockBuilder, second: BlockBuilder) -> None:
        """Requires of the inputs' sizes what two blocks both do, one of which always runs."""

        def meaning(own: SizeCondition) -> Hashable:
            sides = (own.first, own.second)
            return frozenset(sides) if own.is_equality else sides

        others = set(map(meaning, self._checked_in[second]))
        for condition in self._checked_in[first]:
            if meaning(condition) in others and not depends_on_data(
                condition.first, condition.second
            ):
                self.require(condition)

    def arose_in_block(self, size: Dim) -> bool:
        """Whether a size has a symbol that exists only in the innermost block."""
        return any(symbol in self._data_symbols for symbol in symbols_of(size))

    def _given_bound(self, node: str) -> int:
        """The least of the user's bounds whose patterns match a node."""
        given = self._options.size_bounds.items()
        return min((n for pattern, n in given if matches(pattern, node)), default=MAX_ELEMENTS)

    def _default_bound(self, node: str) -> int:
        if self._options.default_size_bound is None:
            raise NoBound(
                "a size is computed at run time, and nothing in the model bounds it. Give the most "
                f'that it can be, with --size-bound "{node}=N", or with --size-bound N for all such'
            )
        return self._options.default_size_bound

    def _new_symbol(self, g: Builder, count: Node, low: int, high: int) -> Size:
        earlier = self._named[g.name]
        self._named[g.name] += 1
        name = f"size {earlier + 1} of {g.name}" if earlier else f"size of {g.name}"
        symbol = DataSymbol(name, max(min(low, high - 1), 0), max(high, LEAST_ROOM), g.name, high)
        self._data_symbols.append(symbol)
        size = Size.of(symbol)
        assert isinstance(size, Size)
        self._counts[size] = g.apply(ComputedSize(size), count)
        return size

    def data_sizes(
        self, results: Iterable[Node], dims: Iterable[Dim]
    ) -> tuple[tuple[DataSymbol, ...], Node | None]:
        """The symbols of the data that some results with these sizes need, and `DATA_SIZES`."""
        if not self.data_nodes:
            return (), None
        counts = (self.count(Size.of(x)) for x in symbols_of(*dims) if isinstance(x, DataSymbol))
        needed = set(in_order([*results, *counts, *self._checks]))
        used = {x: node for x in self._data_symbols if (node := self.count(Size.of(x))) in needed}
        parts = [*used.values(), *self._checks]
        return tuple(used), Builder("sizes").concat(parts, 0) if parts else None

    def require(self, condition: SizeCondition) -> None:
        """Has each call check a condition, unless it always holds.

        A library takes every size in a range, so one that rules out a length of an axis is refused.
        A condition that depends on the data is checked by the graph, and fails only that run.
        So is one in a branch.
        """
        first, second = condition.first, condition.second
        low, high = bounds(second - first)
        key = (first, second, condition.is_equality)
        if key in self._conditions or (low == high == 0 if condition.is_equality else low >= 0):
            return
        symbols, need = symbols_of(first, second), f"it needs {condition.relation}"
        if not symbols:
            raise ShapeError(need)
        if depends_on_data(first, second) or any(block.is_guarded for block in self.blocks):
            if high < 0 or (condition.is_equality and low > 0):
                raise ShapeError(need)
            g, slack = Builder(condition.node), self.count(second - first)
            self.check(g, g.math("equal" if condition.is_equality else "less_equal", 0, slack))
            if self.blocks:  # which may not run, so other nodes cannot rely on the check
                self._checked_in[self.blocks[-1]].append(condition)
                return
        elif len(symbols) == 1:
            lengths = range(symbols[0].low, symbols[0].high + 1)
            for length in (*lengths[:CHECKED_LENGTHS], *lengths[-CHECKED_LENGTHS:]):
                if not condition.holds({symbols[0].name: length}):
                    raise RangeRefused.of(symbols, f"{need}, which fails for a length of {length}")
        elif condition.is_equality and not (isinstance(first, Size) and isinstance(second, Size)):
            raise RangeRefused.of(symbols, need)
        self._conditions[key] = condition


def matches(pattern: str, node: str) -> bool:
    """Whether a pattern of `--size-bound`, in which * is any text, matches a node's name."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), node, re.DOTALL) is not None
