"""ONNX's own node tests and networks. Each gives the right answer, or is refused."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import DATA_DIR

from support.backend import TilewrightBackend
from support.cases.onnx_nodes import node_cases, outcome, passing_names
from support.nets import assert_same

PARTS = 6  # so that several processes can share the work, and `make test` can take one part
LIGHT = sorted(Path(DATA_DIR, "light").glob("*.onnx"))


def check_node_tests(cases, **flags):
    outcomes = {case.name: outcome(case, **flags) for case in cases}
    assert {name: why for name, (kind, why) in outcomes.items() if kind == "wrong"} == {}
    passed = {name for name, (kind, _) in outcomes.items() if kind == "passed"}
    assert passed == passing_names() & outcomes.keys(), "if more pass, run `make snapshot`"


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.quick_sample(1)
def test_no_node_test_is_wrong_and_the_listed_ones_pass(part):
    check_node_tests(node_cases()[part::PARTS])


@pytest.mark.slow
def test_so_it_is_for_a_sample_of_them_in_linked_libraries():
    check_node_tests(node_cases()[::12], link=True)


def test_every_listed_node_test_exists():
    assert passing_names() <= {case.name for case in node_cases()}


def with_weights(model, rng):
    """As shipped, every weight of these networks is the same, and a softmax hides the rest."""
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    # Variances and scales lie around one, or the input would fade away within a few layers.
    factors = set()
    for node in reversed(graph.node):
        if node.op_type == "BatchNormalization":
            factors |= {node.input[1], node.input[4]}
        elif node.op_type == "Mul" or (node.op_type == "Unsqueeze" and node.output[0] in factors):
            factors.add(node.input[node.op_type == "Mul"])
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(shapes[node.input[0]])
        values = rng.random(shape, np.float32) - np.float32(0.5)
        values *= np.float32(math.sqrt(24 / math.prod(shape[1:])) if len(shape) > 1 else 0.2)
        values += np.float32(node.output[0] in factors)
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    model.ir_version = 4  # so that the new weights need not be inputs
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(graph.node[-1].input[0]))
    weights = {tensor.name for tensor in graph.initializer}
    (image,) = [value for value in graph.input if value.name not in weights]
    del graph.input[:]
    graph.input.append(image)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_a_light_network_has_the_logits_of_onnx_runtime(path):
    rng = np.random.default_rng(0)
    model = with_weights(onnx.load(path), rng)
    image, options = rng.standard_normal((1, 3, 224, 224), np.float32), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    expected, other = (
        session.run(None, {model.graph.input[0].name: x}) for x in (image, 0 * image)
    )
    assert np.abs(expected[0] - other[0]).max() > 1e-3 * np.abs(expected[0]).max()
    assert_same(TilewrightBackend.run_model(model, [image]), expected)
