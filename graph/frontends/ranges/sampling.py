"""Chooses the sizes at which a piece of a model is converted, to learn how it depends on them.

Sizes that are equal or in proportion at all sampled lengths could be taken for each other. So
lengths are added until the samples have no linear relation that the whole ranges lack.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.graph.sizes import Dim, Lengths, Size, Symbol, value_of, values_of
from tilewright.graph.tensor import Array

SCATTERED = 64  # random combinations of lengths
SWEPT = 4096  # consecutive lengths at each end of a range, among which every remainder occurs


@dataclass(frozen=True)
class LengthPool:
    """Many combinations of lengths for some symbols, of which the first has the largest ones."""

    lengths: Mapping[str, Array]  # by symbol, with one element for each combination

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(*symbols: Symbol) -> "LengthPool":
        rng = np.random.default_rng(0)
        spans = list(map(_span, symbols))
        largest = [symbol.high for symbol in symbols]
        below = [span[max(len(span) - 2 - at, 0)] for at, span in enumerate(spans)]
        scattered = np.stack([rng.integers(s.start, s.stop, SCATTERED) for s in spans], axis=1)
        blocks = [np.array([largest, below]), scattered, np.array([[s.start for s in spans]])]
        for at, span in enumerate(spans):
            swept = np.union1d(span[:SWEPT], span[-SWEPT:])
            block = np.resize(scattered, (len(swept), len(symbols)))
            block[:, at] = swept
            blocks.append(block)
        names = [symbol.name for symbol in symbols]
        return LengthPool(dict(zip(names, np.concatenate(blocks).T, strict=True)))

    def first_samples(self, sizes: Sequence[Size]) -> list[Lengths]:
        """The largest lengths, some just below, some in between, and the smallest above 1."""
        usable, _ = self._usable(sizes)
        totals = self._table(sizes).sum(axis=1)[usable]
        chosen = [0, *usable[:4], *usable[np.argsort(totals)[:1]]]
        distinct = {tuple(self._at(at).values()): self._at(at) for at in chosen}
        return list(distinct.values())

    def breaking_a_relation(
        self, sizes: Sequence[Size], samples: Sequence[Lengths]
    ) -> Lengths | None:
        """Lengths at which a linear relation fails that the sizes have in all samples, if any."""
        known = np.array([[1, *(value_of(size, at) for size in sizes)] for at in samples], float)
        table = self._table(sizes)
        unexplained = np.abs(table - table @ (np.linalg.pinv(known, 1e-11) @ known)).max(axis=1)
        return self._first(sizes, unexplained > 1e-3)

    def telling_apart(self, sizes: Sequence[Size], a: Dim, b: Dim) -> Lengths | None:
        """Lengths at which two expressions in the sizes differ, if any."""
        return self._first(sizes, values_of(a, self.lengths) != values_of(b, self.lengths))

    def _first(self, sizes: Sequence[Size], is_wanted: Array) -> Lengths | None:
        candidates = np.concatenate(self._usable(sizes))
        found = candidates[is_wanted[candidates]]
        return self._at(found[0]) if len(found) else None

    def _usable(self, sizes: Sequence[Size]) -> tuple[Array, Array]:
        """The combinations in which all sizes are above 1, and those in which the least is 1.

        The former are better, since the builder leaves out moves along an axis of size 1.
        """
        least = self._table(sizes)[:, 1:].min(axis=1)
        return np.flatnonzero(least > 1), np.flatnonzero(least == 1)

    def _table(self, sizes: Sequence[Size]) -> Array:
        """A row for each combination: 1, and then the value of each size."""
        columns: list[Dim] = [1, *sizes]
        return np.stack([values_of(size, self.lengths) for size in columns], axis=1)

    def _at(self, index: int) -> Lengths:
        return {name: int(lengths[index]) for name, lengths in self.lengths.items()}


def _span(symbol: Symbol) -> range:
    """The lengths to sample: those of its range, and more if that has only one above 1."""
    return range(max(symbol.low, 1), max(symbol.high, 3) + 1)
