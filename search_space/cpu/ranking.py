"""What sorting and non-maximum suppression share: a filter over a row, and a stable sort."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import View

FEW = 40  # entries, up to which inserting each is faster than a radix sort
BUCKETS = 256  # of a radix sort, which takes a byte of the key in each pass
BLOCK = 32  # elements that a filter tests at once, with a bit for each
_BITS = ir.Type("uint32")


@contextmanager
def each_passing(
    rows: View, row: Index, length: Index, passes: Callable[[Value], Condition], lanes: int
) -> Iterator[tuple[Index, Value]]:
    """Loops over those of a row's first elements that pass a test. Yields a position and a value.

    Vectors rule out most elements. The test may become stricter while the loop runs.
    """
    b = rows.builder
    with _each_likely(rows, row, length, passes, lanes) as position:
        value = rows.load((row, position))
        with b.when(passes(value)):
            yield position, value


@contextmanager
def _each_likely(
    rows: View, row: Index, length: Index, passes: Callable[[Value], Condition], lanes: int
) -> Iterator[Index]:
    b = rows.builder
    if lanes == 1 or rows.shape[1] < BLOCK:
        with b.loop(length) as position:
            yield position
        return
    with b.loop((length + (BLOCK - 1)) // BLOCK) as block:
        first, left = block * BLOCK, b.variable(ir.constant(0, _BITS))
        for is_whole in b.branches(first + BLOCK <= length):
            if is_whole:
                passing = ir.as_value(passes(rows.load((row, first), BLOCK)), ir.Type("bool"))
                left.set(ir.bit_mask(ir.splat(passing, BLOCK)))
            else:
                count = ir.cast(ir.as_value(length - first), _BITS.dtype)
                left.set(ir.binary("shift_left", 1, count) - 1)
        with b.loop_while(lambda: left.get() > 0):
            bits = left.get()
            left.set(bits & (bits - 1))
            yield first + b.as_index(ir.lowest_set_bit(bits))


class Ranking:
    """A list in a thread's scratch, whose entries are an integer key and a position."""

    def __init__(self, b: KernelBuilder, dtype: str, capacity: int, lanes: int) -> None:
        self._b, self._dtype, self._capacity, self._lanes = b, dtype, capacity, lanes
        self._lowest, self._bytes = int(np.iinfo(dtype).min), np.dtype(dtype).itemsize
        # A radix sort moves the entries between two halves.
        self._entries = b.local(dtype, 2 + 2 * capacity * (2 if capacity > FEW else 1)) + 2
        self._buckets = b.local("int32", self._bytes * BUCKETS * (capacity > FEW))
        # The key before the first entry stops every insertion.
        b.store(self._entry(-1), ir.constant(self._lowest, ir.Type(dtype)))
        self.count = b.variable(b.as_index(0))

    def key(self, rank: Index) -> Value:
        return self._b.load(self._entry(rank))

    def position(self, rank: Index) -> Value:
        return self._b.as_index(self._b.load(self._entry(rank) + 1))

    def append(self, key: Value, position: Index) -> None:
        count = self.count.get()
        self._b.store(self._entry(count), self._pair(key, position))
        self.count.set(count + 1)

    def insert(self, key: Value, position: Index) -> None:
        """Adds an entry to a sorted list, behind those with the same key."""
        count = self.count.get()
        self._sink(self._pair(key, position), count)
        self.count.set(count + 1)

    def sort(self) -> None:
        """Sorts the entries by rising key. Those with the same key keep their order."""
        b, count = self._b, self.count.get()
        for are_few in b.branches(self._capacity <= FEW or count <= FEW):
            if are_few:
                with b.loop(count) as rank:
                    self._sink(b.load(self._entry(rank), 2), rank)
            else:
                self._radix_sort(count)

    def _entry(self, rank: Index) -> Value:
        return self._entries + rank * 2

    def _pair(self, key: Value, position: Index) -> Value:
        return ir.vector([key, ir.cast(self._b.as_index(position), self._dtype)])

    def _sink(self, entry: Value, count: Index) -> None:
        """Puts an entry in its place among the first `count`, which are sorted."""
        b = self._b
        place = b.variable(b.as_index(count))
        with b.loop_while(lambda: ir.pick(entry, 0) < self.key(place.get() - 1)):
            rank = place.get()
            b.store(self._entry(rank), b.load(self._entry(rank - 1), 2))
            place.set(rank - 1)
        b.store(self._entry(place.get()), entry)

    def _bucket(self, key: Value, byte: Index) -> Value:
        """The address of the counter for one byte of a key."""
        shift = ir.cast(self._b.as_index(byte * 8), self._dtype)
        digit = ir.binary("shift_right", ir.binary("xor", key, self._lowest), shift) & (BUCKETS - 1)
        return self._buckets + byte * BUCKETS + self._b.as_index(digit)

    def _radix_sort(self, count: Value) -> None:
        """Sorts by each byte from the lowest on, but for those in which all keys agree."""
        b = self._b
        for first, lanes in b.spans(self._bytes * BUCKETS, self._lanes):
            b.store(self._buckets + first, ir.constant(0, ir.Type("int32", lanes)))
        with b.loop(count) as rank:
            key = self.key(rank)
            for bucket in (self._bucket(key, byte) for byte in range(self._bytes)):
                b.store(bucket, b.load(bucket) + 1)
        half = b.variable(b.as_index(0))  # where the entries start
        with b.loop(self._bytes) as byte:
            source = half.get()
            with b.when(b.as_index(b.load(self._bucket(self.key(source), byte))) < count):
                half.set(self._capacity - source)
                self._distribute(count, byte, source, half.get())
        source = half.get()
        with b.when(source > 0), b.loop(count) as rank:
            b.store(self._entry(rank), b.load(self._entry(source + rank), 2))

    def _distribute(self, count: Value, byte: Index, source: Value, destination: Value) -> None:
        """One pass of the radix sort. The sizes of its buckets first become their starts."""
        b = self._b
        start = b.variable(ir.cast(destination, "int32"))
        with b.loop(BUCKETS) as digit:
            bucket = self._buckets + byte * BUCKETS + digit
            size = b.load(bucket)
            b.store(bucket, start.get())
            start.set(start.get() + size)
        with b.loop(source, source + count) as rank:
            bucket = self._bucket(self.key(rank), byte)
            place = b.load(bucket)
            b.store(bucket, place + 1)
            b.store(self._entry(b.as_index(place)), b.load(self._entry(rank), 2))
