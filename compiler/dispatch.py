"""Finds the variant that takes a call, and the sizes of calls that reach a given variant."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.signature import Signature, SizeCondition
from tilewright.graph.sizes import (
    Atom,
    Dim,
    Dims,
    Lengths,
    Quotient,
    Size,
    Symbol,
    bounds,
    depends_on_data,
    symbols_of,
    value_of,
)
from tilewright.graph.tensor import Shape

NamedShapes = Mapping[str, Shape]
Intervals = Mapping[str, tuple[int, int]]  # by the name of a symbol, with inclusive bounds

MOST_SOLUTIONS = 2000  # that are tried, in search of one that no narrower variant takes
UNEVEN_PLACES = (0.23, 0.71, 0.47)  # as shares of a range
TYPICAL_SPAN = 16  # a typical length is the geometric mean of a range that spans at most this ratio


@dataclass(frozen=True)
class SizedCall:
    """The true shapes in one call of a library, and the variant that takes it."""

    variant: int
    signature: Signature
    lengths: Lengths

    @property
    def inputs(self) -> dict[str, Shape]:
        """The shapes of all of the model's inputs, state included."""
        return self._shapes(self.signature.inputs)

    @property
    def outputs(self) -> dict[str, Shape]:
        """The shapes of the outputs, with the largest length for one that depends on the data."""
        return self._shapes(self.signature.outputs)

    @property
    def given(self) -> dict[str, Shape]:
        """The shapes of the inputs that the caller gives."""
        return {k: shape for k, shape in self.inputs.items() if k not in self.signature.state}

    @property
    def state(self) -> dict[str, Shape]:
        return {k: shape for k, shape in self.inputs.items() if k in self.signature.state}

    @property
    def next_state(self) -> dict[str, Shape]:
        outputs = self.outputs
        return {name: outputs[source] for name, source in self.signature.state.items()}

    def _shapes(self, tensors: Mapping[str, Dims]) -> dict[str, Shape]:
        def length(dim: Dim) -> int:
            return bounds(dim)[1] if depends_on_data(dim) else value_of(dim, self.lengths)

        return {name: tuple(map(length, dims)) for name, dims in tensors.items()}


@dataclass(frozen=True)
class Dispatch:
    """The signatures of a library's variants. A call runs the first that fits.

    Where a method takes the shapes of the `state`, None stands for a state that was just reset, and
    an empty mapping for any state.
    """

    signatures: tuple[Signature, ...]

    @staticmethod
    def of(variants: Sequence[LoadedModel]) -> "Dispatch":
        return Dispatch(tuple(map(signature_of, variants)))

    def call(self, given: NamedShapes, state: NamedShapes | None = None) -> SizedCall | None:
        """The call with inputs of these shapes, or None if no variant takes them."""
        for variant, signature in enumerate(self.signatures):
            for lengths in _solutions(signature, _intervals(signature, given, state), {}):
                return SizedCall(variant, signature, lengths)
        return None

    def lowest(self, variant: int, state: NamedShapes | None) -> SizedCall | None:
        aim = {name: low for name, (low, _) in self._own_ranges(variant).items()}
        return self._nearest(variant, aim, state)

    def highest(self, variant: int, state: NamedShapes | None) -> SizedCall | None:
        aim = {name: high for name, (_, high) in self._own_ranges(variant).items()}
        return self._nearest(variant, aim, state)

    def typical(self, variant: int, state: NamedShapes | None) -> SizedCall | None:
        """A call in the middle of the sizes that only this variant takes."""
        aim = {name: typical_length(*ends) for name, ends in self._own_ranges(variant).items()}
        return self._nearest(variant, aim, state)

    def uneven(self, variant: int, state: NamedShapes | None) -> SizedCall | None:
        """A call whose lengths are each at another place in their ranges, so that they differ."""
        ranges = zip(self._own_ranges(variant).items(), itertools.cycle(UNEVEN_PLACES))
        aim = {name: low + round(place * (high - low)) for (name, (low, high)), place in ranges}
        return self._nearest(variant, aim, state)

    def most_like(self, variant: int, given: NamedShapes) -> SizedCall | None:
        """The first call of a variant whose inputs come nearest to having these shapes."""
        signature = self.signatures[variant]
        wanted = {x.name: given[k][axis] for k, axis, x in _axes(signature) if k in given}
        aim = {
            name: max(low, wanted.get(name, low))
            for name, (low, _) in self._own_ranges(variant).items()
        }
        return self._nearest(variant, aim, None)

    def _nearest(self, variant: int, aim: Lengths, state: NamedShapes | None) -> SizedCall | None:
        """The call nearest to `aim` that reaches a variant. Its first lengths have priority."""
        signature = self.signatures[variant]
        solutions = _solutions(_with_long_masks(signature), _intervals(signature, {}, state), aim)
        for lengths in itertools.islice(solutions, MOST_SOLUTIONS):
            call = SizedCall(variant, signature, lengths)
            taken = self.call(call.given, None if state is None else call.state)
            if taken and taken.variant == variant:
                return call
        return None

    def _own_ranges(self, variant: int) -> Intervals:
        """Each symbol's range, less the part that the last narrower variant has taken.

        Those that it cuts come first, then the state's, and then the shorter before the longer: a
        long one, such as that of a mask over a cache and new tokens, tends to follow from others.
        """
        signature, taken = self.signatures[variant], {}
        for before in [x for x in self.signatures[:variant] if _contains(signature, x)][-1:]:
            for name, axis, symbol in _axes(signature):
                if (end := bounds(before.inputs[name][axis])[1]) < symbol.high:
                    taken[symbol.name] = end
        given = _given_symbols(signature)
        ordered = sorted(
            signature.symbols, key=lambda x: (x.name not in taken, x.name in given, x.high)
        )
        return {x.name: (taken.get(x.name, x.low - 1) + 1, x.high) for x in ordered}


def typical_length(low: int, high: int) -> int:
    return round(math.sqrt(max(low, high / TYPICAL_SPAN) * high))


def signature_of(model: LoadedModel) -> Signature:
    """A variant's signature. That of a model of one size is the shapes of its graph."""
    return model.signature or Signature(
        {name: node.shape for name, node in model.graph.inputs.items()},
        {name: node.shape for name, node in model.graph.outputs.items()},
    )


def variant_factors(seconds: Sequence[float]) -> list[float]:
    """How much a second of each variant adds to a library's time, given each one's seconds.

    A library's time is the geometric mean of its variants', so 1% of any of them counts alike.
    """
    if len(known := [own for own in seconds if own]) <= 1:
        return [1.0] * len(seconds)
    mean = statistics.geometric_mean(known)
    return [mean / (len(known) * (own or mean)) for own in seconds]


def _axes(signature: Signature) -> Iterator[tuple[str, int, Symbol]]:
    """Yields each input axis that has a range: the input's name, the axis and its symbol."""
    for name, dims in signature.inputs.items():
        for axis, dim in enumerate(dims):
            if isinstance(dim, Size) and dim.symbol:
                yield name, axis, dim.symbol


def _given_symbols(signature: Signature) -> set[str]:
    """The names of the symbols whose lengths show in the inputs that a caller gives."""
    return {symbol.name for name, _, symbol in _axes(signature) if name not in signature.state}


def _with_long_masks(signature: Signature) -> Signature:
    """A signature in which any input that may be a mask is as long as the state that it covers.

    A model may read its mask by indices, and then has no condition that says how long it must be.
    An axis counts as a mask's if no output depends on it, and it can outgrow a state that grows.
    """
    shown = symbols_of(*itertools.chain(*signature.outputs.values()))
    masks = [x for x in signature.symbols if x.name in _given_symbols(signature) and x not in shown]
    growing = {
        (old, new): None
        for name, source in signature.state.items()
        for old, new in zip(signature.inputs[name], signature.outputs[source], strict=True)
        if old != new
    }
    implied = (
        SizeCondition(new, Size.of(mask), is_equality=False, node="")
        for mask, (old, new) in itertools.product(masks, growing)
        if mask.high >= bounds(old)[1]
    )
    return replace(signature, conditions=(*signature.conditions, *implied))


def _contains(wide: Signature, narrow: Signature) -> bool:
    return all(
        bounds(outer)[0] <= bounds(inner)[0] and bounds(inner)[1] <= bounds(outer)[1]
        for name, dims in wide.inputs.items()
        for outer, inner in zip(dims, narrow.inputs[name], strict=False)
    )


def _intervals(
    signature: Signature, given: NamedShapes, state: NamedShapes | None
) -> Intervals | None:
    """What some known shapes leave of each symbol's range, or None if they do not fit."""
    free = _given_symbols(signature)
    intervals = {
        x.name: (x.low, x.low if state is None and x.name not in free else x.high)
        for x in signature.symbols
    }
    for name, shape in {**given, **(state or {})}.items():
        if len(shape) != len(signature.inputs[name]):
            return None
        for dim, length in zip(signature.inputs[name], shape, strict=True):
            symbol = dim.symbol if isinstance(dim, Size) else None
            low, high = intervals[symbol.name] if symbol else bounds(dim)
            if not low <= length <= high:
                return None
            if symbol:
                intervals[symbol.name] = length, length
    return intervals


def _solutions(
    signature: Signature, intervals: Intervals | None, aim: Lengths
) -> Iterator[dict[str, int]]:
    """Yields the lengths that meet a signature's conditions, those nearest to `aim` first.

    It halves one interval at a time, and leaves a half in which a condition cannot hold.
    """
    if intervals is None:
        return
    for condition in signature.conditions:
        low, high = bounds(_within(condition.first - condition.second, intervals))
        if low > 0 or (condition.is_equality and high < 0):
            return
    name = next((x for x in (*aim, *intervals) if intervals[x][0] < intervals[x][1]), None)
    if name is None:
        yield {name: low for name, (low, _) in intervals.items()}
        return
    low, high = intervals[name]
    middle = (low + high) // 2
    halves = [(low, middle), (middle + 1, high)]
    for half in halves if aim.get(name, low) <= middle else halves[::-1]:
        yield from _solutions(signature, {**intervals, name: half}, aim)


def _within(dim: Dim, intervals: Intervals) -> Dim:
    """A size whose symbols have other ranges. It serves only to find bounds."""

    def narrowed(atom: Atom) -> Atom:
        if isinstance(atom, Symbol):
            return Symbol(atom.name, *intervals[atom.name])
        if isinstance(atom, Quotient):
            return replace(atom, dividend=narrowed_size(atom.dividend))
        first, second = (_within(x, intervals) for x in (atom.first, atom.second))
        return replace(atom, first=first, second=second)

    def narrowed_size(size: Size) -> Size:
        return Size(tuple((tuple(map(narrowed, atoms)), n) for atoms, n in size.terms))

    return narrowed_size(dim) if isinstance(dim, Size) else dim
