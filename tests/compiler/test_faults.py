"""The faults that fail a run on the values of its inputs."""

import numpy as np
import pytest

from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.faults import Checked, Fault
from tilewright.graph.tensor import ShapeError, TensorType
from tilewright.runtime.library import FAULTS


def test_the_runtime_knows_every_fault():
    assert set(FAULTS) == set(Fault)


def test_the_reference_fails_where_a_condition_does_not_hold():
    g = Builder("count")
    count = g.apply(Input(TensorType((1,), "int64")))
    checked = g.apply(Checked(Fault.OVER_BOUND), count, g.math("less_equal", count, 4))
    graph = Graph({"count": count}, {"checked": checked})
    assert graph.evaluate({"count": np.array([4])})["checked"] == 4
    with pytest.raises(ShapeError, match="passes its bound"):
        graph.evaluate({"count": np.array([5])})
