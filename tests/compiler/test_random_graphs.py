"""Seeded graphs with branches, shared values, broadcasts and changes of layout, at every level.

Set TILEWRIGHT_TEST_DRAWS for a longer hunt.
"""

import pytest

from support.cases.random_graphs import drawn_net
from support.draws import DRAWS
from support.nets import assert_same
from tilewright.graph.frontends.load import load_model


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.quick_sample(3)
def test_every_level_agrees_with_both_references(seed, tmp_path):
    net, expected = drawn_net(seed)
    graph = load_model(net.save(tmp_path / "net.onnx")).graph
    assert_same(graph.evaluate(net.feeds).values(), expected)
    for level in range(4):
        assert_same(net.compiled(tmp_path, opt_level=level), expected)
