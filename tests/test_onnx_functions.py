"""A model's own functions."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

from support.nets import Net
from tilewright.errors import InputError
from tilewright.graph.load import load_model

MINE = helper.make_opsetid("mine", 1)


def function(name, body, passes_as=None, default=None, opset=17):
    """Its one node gets the function's attribute `slope` under the name `passes_as`."""
    node = helper.make_node(body, ["a"], ["b"], domain="mine" * body.islower())
    if passes_as:
        node.attribute.add(name=passes_as, ref_attr_name="slope", type=AttributeProto.FLOAT)
    own = {"attribute_protos": [helper.make_attribute("slope", default)]} if default else {}
    opsets = [helper.make_opsetid("", opset), MINE]
    return helper.make_function("mine", name, ["a"], ["b"], [node], opsets, **own)


def of_minus_one(folder, functions, *calls):
    """Each call of `outer` is given as its attributes."""
    n = Net()
    x = n.input(values=[-1])
    model = n.returning(*(n.outer(x, domain="mine", **given) for given in calls)).proto()
    model.functions.extend(functions)
    model.opset_import.append(MINE)
    (path := folder / "net.onnx").write_bytes(model.SerializeToString())
    return np.concatenate(list(load_model(path).graph.evaluate(n.feeds).values())).tolist()


@pytest.mark.parametrize(
    ("outer", "inner", "slope"), [(0.5, 0.25, 0.5), (None, 0.25, 0.25), (None, None, 0.01)]
)
def test_an_attribute_that_a_call_lacks_takes_the_nearest_default(outer, inner, slope, tmp_path):
    functions = [
        function("inner", "LeakyRelu", "alpha", inner),
        function("outer", "inner", "slope", outer),
    ]
    assert of_minus_one(tmp_path, functions, {}, {"slope": 2.0}) == pytest.approx([-slope, -2])


def test_a_function_of_another_opset_is_taken_only_if_it_means_the_same(tmp_path):
    assert of_minus_one(tmp_path, [function("outer", "Neg", opset=14)], {}) == [1]
    with pytest.raises(InputError, match=r"the operator mine\.outer"):
        of_minus_one(tmp_path, [function("outer", "Softmax", opset=11)], {})


@pytest.mark.parametrize(
    "bodies",
    [
        [("outer", "outer")],
        [("outer", "inner"), ("inner", "outer")],
        [("outer", "Neg"), ("outer", "Abs")],
    ],
)
def test_functions_that_never_end_or_share_a_name_are_refused(bodies, tmp_path):
    with pytest.raises(InputError, match="functions that are not valid"):
        of_minus_one(tmp_path, [function(*own) for own in bodies], {})
