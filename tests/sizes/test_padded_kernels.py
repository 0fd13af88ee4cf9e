"""The kernels of padded graphs give the reference's true part at every size."""

import numpy as np
import pytest

from support import in_process
from support.padded import PaddedGraph, ranged
from tilewright.graph.ops.layers import Dense
from tilewright.graph.ops.padded import Append
from tilewright.graph.rewrites.in_place import updates_in_place

BATCH, TOKENS, PAST = ranged("batch", 1, 3), ranged("tokens", 0, 11), ranged("past", 0, 5)


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_a_mask_fills_any_axis(dtype):
    p = PaddedGraph()
    p.output(p.mask(p.input(BATCH, TOKENS, dtype=dtype), 1, TOKENS, 1), BATCH, 11)
    p.output(p.mask(p.input(TOKENS, BATCH, 9, dtype=dtype), 0, TOKENS, 0), 11, BATCH, 9)
    p.check()


@pytest.mark.parametrize("inner", [1, 3, 20])
def test_append_joins_the_true_parts_and_takes_an_epilogue(inner):
    p = PaddedGraph()
    first, second = p.input(BATCH, PAST, inner), p.input(BATCH, TOKENS, inner)
    joined = p.append(first, second, 1, (PAST, TOKENS), 16)
    p.output(p.g.math("mul", joined, p.weights(inner)), BATCH, PAST + TOKENS, inner)
    (node,) = (node for node in p.check().nodes if isinstance(node.op, Append))
    assert node.task.epilogue


def cache(reader=lambda p, old, new: new):
    p, past = PaddedGraph(), ranged("past", 0, 16)
    old = p.input(2, past, 8)
    new = p.append(old, p.input(2, TOKENS, 8), 1, (past, TOKENS), 16)
    p.output(new, 2, past + TOKENS, 8)
    p.output(p.g.math("neg", reader(p, old, new)))
    return p


def test_append_in_place_writes_only_the_new_part():
    workload = (p := cache()).workload()
    assert updates_in_place(workload.graph, "x0", "y0")
    feeds = p.feeds(workload.graph, {"past": 4, "tokens": 3})
    expected = feeds["x0"].copy()
    expected[:, 4:7] = feeds["x1"][:, :3]
    with in_process.loaded(workload) as run:
        np.testing.assert_array_equal(run(feeds, in_place={"y0": "x0"})[0], expected)


def test_state_that_is_read_after_its_update_is_not_updated_in_place():
    graph = cache(lambda p, old, new: p.g.math("add", old, new)).workload().graph
    assert not updates_in_place(graph, "x0", "y0")
    assert not updates_in_place(graph, "x0", "y1")


@pytest.mark.parametrize("count", [-3, 1 << 40])
def test_no_count_leads_outside_a_buffer(count):
    workload = (p := cache()).workload()
    feeds = p.feeds(workload.graph, {"past": 16, "tokens": 11})
    feeds |= {name: np.array([count]) for name in workload.graph.sizes}
    with in_process.loaded(workload) as run:
        got = run(feeds)[0]
    assert np.array_equal(got, feeds["x0"]) if count > 0 else np.isnan(got).all()


@pytest.mark.parametrize("level", [0, 3])
def test_an_encoder_in_small_is_right_at_every_size(level):
    p = PaddedGraph()
    g, ids = p.g, p.input(BATCH, TOKENS, dtype="int64")
    safe = p.mask(p.mask(ids, 0, BATCH), 1, TOKENS)
    x = g.gather(p.weights(5, 24), safe, 0)
    x = g.math("sub", x, g.reduce("mean", x, [2]))
    y = g.reshape(g.apply(Dense(), g.reshape(x, (33, 24)), p.weights(24, 24)), x.shape)
    heads = g.reshape(g.math("add", x, y), (3, 11, 2, 12))
    halves = [g.sliced(heads, {3: range(6, 12)}), g.math("neg", g.sliced(heads, {3: range(6)}))]
    turned = g.transpose(g.concat(halves, 3), (0, 2, 3, 1))
    p.output(turned, BATCH, 2, 12, TOKENS)
    p.output(g.reduce("sum", p.mask(turned, 3, TOKENS), [3]), BATCH, 2, 12, 1)
    p.output(g.padded(y, 2, 1, 2), BATCH, TOKENS, 27)
    p.check(level=level)


def test_sweeps_that_threads_share_are_right():
    p, tokens = PaddedGraph(), ranged("tokens", 0, 150)
    g, x = p.g, p.input(BATCH, tokens, 101)
    p.output(g.math("exp", x), BATCH, tokens, 101)
    p.output(g.transpose(x, (0, 2, 1)), BATCH, 101, tokens)
    p.output(g.reduce("max", x, [2]), BATCH, tokens, 1)
    p.check([{"batch": b, "tokens": t} for b in (1, 3) for t in (0, 1, 41, 65, 149, 150)])
