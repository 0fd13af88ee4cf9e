"""Sizes that are known only at run time, as polynomials in symbols.

A symbol is the length of one of a model's input axes, or a count that it computes from its data.
Arithmetic on a `Size` gives a plain integer wherever the result is constant. So `==` tells whether
two sizes are equal for all inputs, as far as their expressions show it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.graph.tensor import Array

MOST_ENUMERATED = 1 << 17  # combinations of lengths that are all tried, to bound a size


@dataclass(frozen=True)
class Symbol:
    """The length of an input axis that has a range. Both bounds are inclusive."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class DataSymbol(Symbol):
    """A count that a node computes from the data, so that it is known only during a run."""

    node: str
    bound: int  # the most that a run may give it. `high` is more where an axis needs more room.


@dataclass(frozen=True)
class Quotient:
    """A size over a positive number, rounded down."""

    dividend: "Size"
    divisor: int


@dataclass(frozen=True)
class Minimum:
    """The smaller of two sizes, neither of which is always the smaller."""

    first: "Dim"
    second: "Dim"


Atom: TypeAlias = Symbol | Quotient | Minimum
Monomial: TypeAlias = tuple[Atom, ...]  # a product, in the order of the atoms' texts


@dataclass(frozen=True)
class Size:
    """A sum of monomials with integer coefficients. It is never constant."""

    terms: tuple[tuple[Monomial, int], ...]  # the highest degree first

    @staticmethod
    def of(atom: Atom) -> "Dim":
        low, high = _atom_bounds(atom)
        return low if low == high else Size((((atom,), 1),))

    @property
    def symbol(self) -> Symbol | None:
        """The symbol that it stands for, if it is nothing more."""
        match self.terms:
            case (((Symbol() as symbol,), 1),):
                return symbol
        return None

    def __add__(self, other: "Dim") -> "Dim":
        return _summed([*self.terms, *_terms(other)])

    def __mul__(self, other: "Dim") -> "Dim":
        pairs = itertools.product(self.terms, _terms(other))
        return _summed((a + b, m * n) for (a, m), (b, n) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: int) -> "Dim":
        return -self + other

    def __floordiv__(self, divisor: int) -> "Dim":
        """The size over a positive number, rounded down."""
        whole = _summed((atoms, n // divisor) for atoms, n in self.terms)
        rest = self - whole * divisor
        return whole + (0 if isinstance(rest, int) else Size.of(Quotient(rest, divisor)))

    def __str__(self) -> str:
        # Exporters give axes names such as "past + 1", which must not read as a sum.
        return written(self, lambda s: s.name if s.name.isidentifier() else repr(s.name))


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]
Lengths: TypeAlias = Mapping[str, int]  # by the name of a symbol


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = dim if total == 1 else total * dim
    return total


def smaller(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else Size.of(Minimum(*sorted((a, b), key=str)))


def larger(a: Dim, b: Dim) -> Dim:
    return -smaller(-a, -b)


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives the dividend when multiplied by the divisor, if there is one."""
    if divisor == 0:
        return None
    (lead, factor), *_ = _terms(divisor)
    quotient: Dim = 0
    while dividend != 0:
        (atoms, coefficient), *_ = _terms(dividend)
        if coefficient % factor or Counter(lead) - Counter(atoms):
            return None
        step = _summed(
            [(tuple((Counter(atoms) - Counter(lead)).elements()), coefficient // factor)]
        )
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def bounds(dim: Dim) -> tuple[int, int]:
    """An inclusive lower and upper bound. They are tight for all but very wide ranges."""
    return (dim, dim) if isinstance(dim, int) else _size_bounds(dim)


@functools.lru_cache(maxsize=4096)
def _size_bounds(dim: Size) -> tuple[int, int]:
    symbols, factors = symbols_of(dim), [atom for atoms, _ in dim.terms for atom in atoms]
    # The bounds of the terms add up exactly if no symbol occurs twice.
    combinations = math.prod(symbol.high + 1 - symbol.low for symbol in symbols)
    if factors != symbols and combinations <= MOST_ENUMERATED:
        grid = np.meshgrid(*(np.arange(symbol.low, symbol.high + 1) for symbol in symbols))
        # Python's integers cannot overflow, as the bound of a slice to the end would.
        lengths = {s.name: own.astype(object) for s, own in zip(symbols, grid, strict=True)}
        values = values_of(dim, lengths)
        return int(values.min()), int(values.max())
    low = high = 0
    for atoms, coefficient in _terms(dim):
        ends = [coefficient * math.prod(x) for x in itertools.product(*map(_atom_bounds, atoms))]
        low, high = low + min(ends), high + max(ends)
    return low, high


def value_of(dim: Dim, lengths: Mapping[str, int]) -> int:
    """The value of a size, given the length that each symbol's name stands for."""
    return int(_evaluated(dim, lengths))


def values_of(dim: Dim, lengths: Mapping[str, Array]) -> Array:
    """The values of a size for many lengths, which are arrays of one shape."""
    return np.broadcast_to(_evaluated(dim, lengths), next(iter(lengths.values())).shape)


def _evaluated(dim: Dim, lengths: Mapping[str, Any]) -> Any:
    def atom_value(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return lengths[atom.name]
        if isinstance(atom, Quotient):
            return _evaluated(atom.dividend, lengths) // atom.divisor
        return np.minimum(_evaluated(atom.first, lengths), _evaluated(atom.second, lengths))

    return sum(n * math.prod(map(atom_value, atoms)) for atoms, n in _terms(dim))


def symbols_of(*dims: Dim) -> list[Symbol]:
    """The distinct symbols of some sizes, in the order in which they occur."""
    found: list[Symbol] = []
    for atom in (atom for dim in dims for atoms, _ in _terms(dim) for atom in atoms):
        if isinstance(atom, Symbol):
            found.append(atom)
        elif isinstance(atom, Quotient):
            found += symbols_of(atom.dividend)
        else:
            found += symbols_of(atom.first, atom.second)
    return list(dict.fromkeys(found))


def depends_on_data(*dims: Dim) -> bool:
    return any(isinstance(symbol, DataSymbol) for symbol in symbols_of(*dims))


def written(dim: Dim, name_of: Callable[[Symbol], str], prefix: str = "") -> str:
    """A size as an expression that reads alike in C and in a message.

    It may call the functions `min` and `floor_div`, whose names then start with `prefix`.
    """

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return name_of(atom)
        if isinstance(atom, Quotient):
            return f"{prefix}floor_div({written(atom.dividend, name_of, prefix)}, {atom.divisor})"
        first, second = (written(x, name_of, prefix) for x in (atom.first, atom.second))
        return f"{prefix}min({first}, {second})"

    text = ""
    for atoms, n in _terms(dim):
        factors = [str(abs(n))] * (abs(n) != 1 or not atoms) + [*map(atom_text, atoms)]
        sign = (" - " if n < 0 else " + ") if text else "-" * (n < 0)
        text += sign + " * ".join(factors)
    return text or "0"


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Size) else (((), int(dim)),) * bool(dim)


def _summed(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """The canonical form of a sum of terms."""
    totals = Counter[Monomial]()
    for atoms, coefficient in terms:
        totals[tuple(sorted(atoms, key=repr))] += coefficient
    kept = [(atoms, n) for atoms, n in totals.items() if n]
    if not any(atoms for atoms, _ in kept):
        return totals[()]
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), [*map(repr, term[0])]))))


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if isinstance(atom, Quotient):
        low, high = bounds(atom.dividend)
        return low // atom.divisor, high // atom.divisor
    (a, b), (c, d) = bounds(atom.first), bounds(atom.second)
    return min(a, c), min(b, d)
