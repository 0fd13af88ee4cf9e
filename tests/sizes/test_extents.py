"""Which run-time bounds each task gets."""

import numpy as np
import pytest

from support.padded import PaddedGraph, ranged
from tilewright.graph.ops.basic import Gather
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Conv, Dense, WindowAxis
from tilewright.graph.ops.padded import Append, Mask
from tilewright.graph.rewrites.bounds import Bound, in_source
from tilewright.graph.strided import Strided
from tilewright.graph.task import Extent

BATCH, TOKENS = ranged("batch", 1, 3), ranged("tokens", 1, 12)


def extents(graph, kind):
    """For each node of a kind, its extents as (stride, padded size, true size)."""
    return [
        [
            (extent.stride, extent.size, x.op.size)
            for extent, x in zip(node.task.extents[::-1], node.inputs[::-1], strict=False)
        ][::-1]
        for node in graph.nodes
        if isinstance(node.op, kind)
    ]


def drawn_access(rng, shape):
    """Some reshapes, transposes and slices of a tensor, as far as one access can hold them."""
    access = Strided.whole(shape)
    for _ in range(3):
        size, sizes = int(np.prod(access.shape)), []
        for _ in range(2):
            sizes.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
            size //= sizes[-1]
        access = (access.reshaped((*sizes, size)) or access).transposed(rng.permutation(3))
        starts = [int(rng.integers(n)) * (rng.random() < 0.2) for n in access.shape]
        steps = [int(rng.choice([1, 1, 1, 1, 2])) for _ in starts]
        lengths = [len(range(*own)) for own in zip(starts, access.shape, steps, strict=True)]
        access = access.sliced(starts, steps, lengths) or access
    return access


def is_padding(bound, size):
    return np.arange(size) // bound.stride % bound.size >= bound.count


def test_a_bound_through_any_access_covers_only_padding():
    rng, shape, kept = np.random.default_rng(0), (4, 12, 6), 0
    for _ in range(1500):
        axis, access = rng.integers(3), drawn_access(rng, shape)
        bound = Bound(int(np.prod(shape[axis + 1 :])), shape[axis], int(rng.integers(shape[axis])))
        if seen := bound.through(access):
            padding = access.read(is_padding(bound, 288).reshape(shape)).ravel()
            assert padding[is_padding(seen, padding.size)].all(), (bound, access)
            kept += 1
    assert kept > 500


def test_a_bound_in_the_source_of_any_access_covers_only_what_is_read_beyond_it():
    rng, shape, kept = np.random.default_rng(0), (4, 12, 6), 0
    for _ in range(1500):
        access = drawn_access(rng, shape)
        repeated = access.reshaped((*access.shape[:2], 1, access.shape[2]))
        access = repeated.broadcast((*access.shape[:2], int(rng.integers(1, 4)), access.shape[2]))
        size, divisors = int(np.prod(access.shape)), [1, 2, 3, 4, 6, 12]
        bound = Bound(*map(int, rng.choice(divisors, 2)), int(rng.integers(4)))
        needed = access.read(np.arange(288).reshape(shape)).ravel()[~is_padding(bound, size)]
        for stored in in_source([bound], access) if size % bound.period == 0 else ():
            assert not is_padding(stored, 288)[needed].any(), (bound, access)
            kept += 1
    assert kept > 50


def test_rows_keep_both_bounds_through_a_gather_by_masked_indices_and_a_reshape():
    p = PaddedGraph()
    ids = p.mask(p.mask(p.input(BATCH, TOKENS, dtype="int64"), 0, BATCH), 1, TOKENS)
    rows = p.g.reshape(p.g.gather(p.weights(5, 16), ids, 0), (36, 16))
    p.output(p.g.apply(Dense(), rows, p.weights(16, 8)))
    graph = p.workload().graph
    assert extents(graph, Mask) == [[(12, 3, BATCH), (1, 12, TOKENS)]] * 2
    assert extents(graph, Gather) == [[(192, 3, BATCH), (16, 12, TOKENS)]]
    assert extents(graph, Dense) == [[(96, 3, BATCH), (8, 12, TOKENS)]]


def test_an_append_has_the_sum_of_its_counts_which_becomes_an_input():
    p, past = PaddedGraph(), ranged("past", 0, 8)
    p.output(p.append(p.input(past, 4), p.input(TOKENS, 4), 0, (past, TOKENS), 20))
    graph = p.workload().graph
    assert extents(graph, Append) == [[(4, 20, past + TOKENS)]]
    assert list(graph.sizes.values()) == [past, TOKENS, past + TOKENS]


@pytest.mark.parametrize("slide", [WindowAxis(3, 2, 1, 1, 1), WindowAxis(), WindowAxis(2, 1, 2, 2)])
def test_a_window_over_a_mask_has_its_number_of_positions(slide):
    p = PaddedGraph()
    x = p.mask(p.input(BATCH, TOKENS, 8), 1, TOKENS)
    y = p.g.apply(Conv((slide,)), x, p.weights(8, 8, slide.kernel))
    count = (TOKENS + slide.before + slide.after - slide.reach) // slide.stride + 1
    p.output(y, BATCH, count, 8)
    assert extents(p.check(), Conv) == [[(y.size // 3, 3, BATCH), (8, y.shape[1], count)]]


def test_a_gather_of_blocks_keeps_the_digit_that_it_leaves_alone():
    p = PaddedGraph()
    blocks = p.g.reshape(p.input(TOKENS, 5, 8), (60, 8))
    table = np.arange(60).reshape(12, 5)[:, [3, 0, 4]]
    p.output(p.g.gather(blocks, p.g.constant(table), 0), TOKENS, 3, 8)
    assert extents(p.check(), Gather) == [[(24, 12, TOKENS)]]


def test_a_value_that_no_input_pads_is_bounded_by_what_all_its_readers_need():
    p = PaddedGraph()
    g, x = p.g, p.input(TOKENS, TOKENS)
    table = g.math("mul", p.weights(12, 12), g.cast(p.count(TOKENS), "float32"))
    p.output(g.math("add", x, g.transpose(table, (1, 0))), TOKENS, TOKENS)
    p.output(g.reduce("sum", table, [0]), 1, TOKENS)
    products = [n for n in p.check(level=0).nodes if n.op == Elementwise("mul", "float32")]
    assert [node.task.extents for node in products] == [(Extent(1, 12),)]
