"""Seeded graphs with branches, shared values, broadcasts and changes of layout, at every level.

Set TILEWRIGHT_TEST_DRAWS for a longer hunt.
"""

from dataclasses import replace

import pytest

from support import in_process
from support.cases.random_graphs import DrawOfMoves, drawn_net
from support.draws import DRAWS
from support.nets import assert_same
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.quick_sample(3)
def test_every_level_agrees_with_both_references(seed, tmp_path):
    net, expected = drawn_net(seed)
    graph = load_model(net.save(tmp_path / "net.onnx")).graph
    assert_same(graph.evaluate(net.feeds).values(), expected)
    for level in range(4):
        assert_same(net.compiled(tmp_path, opt_level=level), expected)


@pytest.mark.parametrize("seed", range(DRAWS * 3 // 5))
@pytest.mark.quick_sample(3)
def test_chains_of_moves_agree_with_onnx_runtime_at_every_width(seed, tmp_path):
    net, expected = drawn_net(seed, DrawOfMoves)
    target = make_target(threads=2)
    target = replace(target, isa=replace(target.isa, lanes=(4, 8, 16)[seed % 3]))
    workload = Workload.of(load_model(net.save(tmp_path / "net.onnx")), target=target)
    assert_same(workload.graph.evaluate(net.feeds).values(), expected)
    assert_same(in_process.run(workload, net.feeds), expected)
