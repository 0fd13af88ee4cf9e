"""A model's own functions."""

import itertools

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

from support.nets import Net
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model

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


def call(name, source="a", result="b", **attributes):
    return helper.make_node(name, [source], [result], domain="mine", **attributes)


def with_body(name, *nodes, **options):
    opsets = [helper.make_opsetid("", 17), MINE]
    return helper.make_function("mine", name, ["a"], ["b"], nodes, opsets, **options)


def branch(node):
    return helper.make_graph([node], "branch", [], [helper.make_empty_tensor_value_info("t")])


def twice_in_a_row(name):
    return [call(name, "a", "t"), call(name, "t", "b")]


def once_in_each_branch(name):
    inner = branch(call(name, "a", "t"))
    return [helper.make_node("If", ["a"], ["b"], then_branch=inner, else_branch=inner)]


def nested(depth, calls, *innermost):
    """Functions from `outer` down, each of which has `calls` of the next as its body."""
    names = ["outer", *(f"level{i}" for i in range(depth))]
    outer = [with_body(name, *calls(inner)) for name, inner in itertools.pairwise(names)]
    return [*outer, with_body(names[-1], *innermost)]


NEGATION = helper.make_node("Neg", ["a"], ["b"])


def test_nested_functions_within_the_limit_are_inlined(tmp_path):
    assert of_minus_one(tmp_path, nested(6, twice_in_a_row, NEGATION), {}) == [-1]


@pytest.mark.parametrize("innermost", [[NEGATION], []], ids=["one node", "empty"])
@pytest.mark.parametrize("calls", [twice_in_a_row, once_in_each_branch])
def test_nodes_are_counted_before_they_are_inlined(calls, innermost, tmp_path):
    with pytest.raises(InputError, match="nodes, over the limit of 20,000"):
        of_minus_one(tmp_path, nested(40, calls, *innermost), {})


def test_constants_are_counted_before_they_are_inlined(tmp_path):
    megabyte = numpy_helper.from_array(np.zeros(2**18, np.float32))
    constant = helper.make_node("Constant", [], ["b"], value=megabyte)
    with pytest.raises(InputError, match="MiB, over the limit"):
        of_minus_one(tmp_path, nested(13, twice_in_a_row, constant), {})


def using_its_graph_twice(**options):
    node = helper.make_node("If", ["a"], ["b"])
    for name in ("then_branch", "else_branch"):
        node.attribute.add(name=name, ref_attr_name="body", type=AttributeProto.GRAPH)
    return with_body("outer", node, **options)


def test_graphs_that_are_passed_to_functions_are_counted(tmp_path):
    body = branch(helper.make_node("Neg", ["x0"], ["t"]))
    for _ in range(25):
        body = branch(call("outer", "x0", "t", body=body))
    with pytest.raises(InputError, match="nodes, over the limit"):
        of_minus_one(tmp_path, [using_its_graph_twice(attributes=["body"])], {"body": body})


def test_a_function_that_calls_itself_from_a_default_is_refused(tmp_path):
    default = helper.make_attribute("body", branch(call("outer", "a", "t")))
    with pytest.raises(InputError, match="functions that are not valid"):
        of_minus_one(tmp_path, [using_its_graph_twice(attribute_protos=[default])], {})


def test_functions_that_are_nested_too_deeply_are_refused(tmp_path):
    with pytest.raises(InputError, match="limit of 100 levels"):
        of_minus_one(tmp_path, nested(1000, lambda name: [call(name)], NEGATION), {})
