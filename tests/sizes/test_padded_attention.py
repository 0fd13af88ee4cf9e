"""Attention over a run-time number of keys and queries is one kernel, which ignores the padding."""

import random

import numpy as np
import pytest

from support import arm, in_process
from support.draws import draw_attention
from support.padded import PaddedGraph, ranged
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.choose import choose_all
from tilewright.compiler.job import CompileJob, CompilePlan, write_library
from tilewright.compiler.memory import plan_memory
from tilewright.compiler.workload import Workload
from tilewright.graph.compare import relative_distance
from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.frontends.onnx.normalisations import softmax
from tilewright.graph.model import Graph
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.layers import Dense
from tilewright.graph.ops.padded import COUNT, Append
from tilewright.search_space.registry import BUILT_IN

SIZE = 12  # of a head


def attend(p, queries, keys, values, count, bias=None, zeroes_nan=False, value_count=None):
    """Attention on [batch, heads, tokens, size], with the masks that the importer adds."""
    g = p.g
    scores = g.math("mul", g.apply(Dense(), queries, g.transpose(keys, (0, 1, 3, 2))), 0.125)
    scores = g.math("add", scores, bias) if bias else scores
    weights = softmax(g, p.mask(scores, 3, count, -np.inf), 3)
    if zeroes_nan:
        is_nan = g.math("xor", g.math("equal", weights, weights), True)
        weights = g.math("where", is_nan, 0, weights)
    return g.apply(Dense(), p.mask(weights, 3, count), p.mask(values, 2, value_count or count))


def cross_attention(queries, capacity, **options):
    """Two heads, and a bias that is the fourth input."""
    p, keys = PaddedGraph(), ranged("keys", 0, capacity)
    operands = [p.input(1, 2, tokens, SIZE) for tokens in (queries, keys, keys)]
    p.output(attend(p, *operands, keys, p.input(1, 1, 1, keys), **options), 1, 2, queries, SIZE)
    return p


def in_format(workload, name):
    nodes = enumerate(workload.graph.nodes)
    return workload.with_formats({at: name for at, x in nodes if x.op.name == "attention"})


def kernels(graph):
    return [step.op.name for step in plan_memory(graph).steps]


def test_an_encoder_attends_in_place_at_every_size():
    p, batch, tokens = PaddedGraph(), ranged("batch", 1, 3), ranged("tokens", 1, 35)
    operands = [p.g.transpose(p.input(batch, tokens, 2, SIZE), (0, 2, 1, 3)) for _ in range(3)]
    y = attend(p, *operands, tokens, p.input(batch, 1, 1, tokens))
    p.output(p.g.transpose(y, (0, 2, 1, 3)), batch, tokens, 2, SIZE)
    graph = p.check()
    assert kernels(graph) == ["attention"]
    assert len(graph.outputs["y0"].task.extents) == 2
    assert [region.alternatives for region in p.workload().regions] == [("fused",)]


@pytest.mark.parametrize("most_tokens", [1, 5, 40])
def test_grouped_heads_read_a_cache_in_place(most_tokens):
    p, past = PaddedGraph(), ranged("past", 0, 70)
    tokens = ranged("tokens", 1, most_tokens) if most_tokens > 1 else 1
    capacity = 70 + most_tokens

    def cache():
        both = p.input(1, 2, past, SIZE), p.input(1, 2, tokens, SIZE)
        counts = [p.count(past), p.count(tokens) if most_tokens > 1 else p.g.constant([1], "int64")]
        joined = p.g.apply(Append(2, capacity), *both, *counts)
        repeated = p.g.expand(p.g.reshape(joined, (2, 1, capacity, SIZE)), (2, 3, capacity, SIZE))
        return p.g.reshape(repeated, (1, 6, capacity, SIZE))

    queries, bias = p.input(1, 6, tokens, SIZE), p.input(1, 1, tokens, past + tokens)
    p.output(attend(p, queries, cache(), cache(), past + tokens, bias), 1, 6, tokens, SIZE)
    lengths = {1, most_tokens // 2 + 1, most_tokens}
    graph = p.check([{"past": n, "tokens": m} for n in (0, 7, 8, 31, 64, 70) for m in lengths])
    assert kernels(graph) == ["append", "append", "attention"]


@pytest.mark.parametrize("zeroes_nan", [False, True])
@pytest.mark.parametrize("queries", [2, 9])
def test_hidden_keys_and_no_keys_give_what_the_unfused_graph_does(queries, zeroes_nan):
    p = cross_attention(queries, 501, zeroes_nan=zeroes_nan)
    workload = p.workload()
    with in_process.loaded(workload) as run:
        for keys, seen in [(0, 0), (5, 0), (300, 0), (300, 7), (501, 130), (501, 501)]:
            for hidden in (-np.inf, np.finfo("float32").min):
                feeds = p.feeds(workload.graph, {"keys": keys})
                feeds["x3"][..., seen:keys] = hidden
                (expected,) = workload.model.graph.evaluate(feeds).values()
                assert np.isnan(expected).any() == (
                    keys > 0 == seen and hidden == -np.inf and not zeroes_nan
                )
                np.testing.assert_allclose(*run(feeds), expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("name", "allowed"), [("int16", 1e-3), ("int8", 0.05)])
def test_narrow_products_ignore_the_padding(name, allowed):
    p = cross_attention(9, 150)
    workload = p.workload()
    with in_process.loaded(in_format(workload, name)) as run:
        for keys in (3, 64, 65, 150):
            feeds = p.feeds(workload.graph, {"keys": keys})
            (expected,) = workload.model.graph.evaluate(feeds).values()
            assert 1e-6 < relative_distance(*run(feeds), expected) < allowed
        assert not run(p.feeds(workload.graph, {"keys": 0}))[0].any()


@pytest.mark.usefixtures("arm_linux")
@pytest.mark.parametrize(("queries", "name"), [(2, None), (41, None), (9, "int16")])
def test_padded_keys_on_arm(queries, name, tmp_path):
    """The count is an ordinary input here, so that the C example can run the library."""
    p, target = cross_attention(queries, 501), make_target("aarch64", 2)
    padded = p.workload().model
    count = p.g.apply(Input(COUNT))
    graph = padded.graph.with_nodes(
        [count if x.op.name == "sizeinput" else x for x in padded.graph.nodes]
    )
    inputs = {key: count if key in padded.graph.sizes else x for key, x in graph.inputs.items()}
    workload = Workload.of(LoadedModel("padded", "", Graph(inputs, graph.outputs)), target=target)
    if name:
        workload = in_format(workload, name)
    job = CompileJob(tmp_path, tmp_path / "model.so", cross_compiler=arm.LINUX[1])
    write_library(job, [CompilePlan(workload, target, choose_all(None, workload, target))])
    for keys in (0, 3, 130, 501):
        feeds = p.feeds(padded.graph, {"keys": keys})
        (expected,) = workload.graph.evaluate(feeds).values()
        (got,) = arm.on_linux(tmp_path, "cortex-a72", {x: feeds[x] for x in inputs}, [expected])
        np.testing.assert_allclose(got, expected, 1e-3, 1e-3, equal_nan=False)


def test_masks_with_different_counts_stay_apart():
    p = cross_attention(9, 6, value_count=ranged("keys", 0, 6) // 2)
    assert "attention" not in kernels(p.check())


@pytest.mark.parametrize("seed", range(6))
def test_the_key_of_an_attention_can_be_read_back(seed):
    task = draw_attention(random.Random(seed), make_target(), padded=seed % 2)
    assert BUILT_IN.read_task(task.key) == task.without_epilogue
    assert task.without_epilogue.op == task.op
