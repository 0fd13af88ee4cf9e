"""Lays out the constants of a library, one after another."""

from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.program import Place
from tilewright.errors import InputError
from tilewright.graph.strided import joined
from tilewright.graph.tensor import MAX_WEIGHT_BYTES, Array

SAMPLED = 256  # elements of a constant, by which those that may be equal are found


class WeightLayout:
    """Gives each constant a place of its own."""

    def __init__(self, granule: int) -> None:
        self._granule = granule
        self.arrays: list[Array] = []
        self._places: dict[Hashable, Place] = {}
        self._size = 0

    def add(self, identity: Hashable, make: Callable[[], Array]) -> Place:
        """The place of a constant. It is made once, though each step of an RNN asks for it."""
        if identity not in self._places:
            self._places[identity] = self._place(make())
        if self._size > MAX_WEIGHT_BYTES:
            raise InputError(
                f"Once packed, the weights are over the limit of {MAX_WEIGHT_BYTES >> 20:,} MiB. "
                "Split the model into smaller ones."
            )
        return self._places[identity]

    def _place(self, array: Array) -> Place:
        place = Place("weights", self._size)
        self.arrays.append(array)
        self._size += aligned(array.nbytes, self._granule)
        return place


class DistinctWeights(WeightLayout):
    """Gives constants with the same bytes one place, within a variant and across variants."""

    def __init__(self, granule: int) -> None:
        super().__init__(granule)
        self._similar: dict[Hashable, list[tuple[Array, Place]]] = defaultdict(list)

    def _place(self, array: Array) -> Place:
        # A packed array is often a view, which is slow to read whole. A sample tells most apart.
        sample = array.flat[np.arange(0, array.size, array.size // SAMPLED + 1)]
        similar = self._similar[array.nbytes, sample.tobytes()]
        for other, place in similar:
            if _have_same_bytes(other, array):
                return place
        similar.append((array, place := super()._place(array)))
        return place


def memory_of(array: Array) -> Hashable:
    """The addresses of an array's elements, in order. It stands for the array while that lives."""
    runs = joined(list(zip(array.shape, array.strides, strict=True)))
    return array.ctypes.data, array.itemsize, runs


def _have_same_bytes(a: Array, b: Array) -> bool:
    """Compares two arrays of one size. Views of the same memory are not read, nor any copied."""
    if memory_of(a) == memory_of(b):
        return True
    if a.shape != b.shape:
        return a.tobytes() == b.tobytes()
    return bool(np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")))
