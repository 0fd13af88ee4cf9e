"""An ONNX operator without a converter is imported through the function body of its schema."""

import numpy as np
import pytest

from support.cases.ranges import RangedCase, fitting, ints, true_outputs
from support.nets import Net, assert_same
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model, load_variants


def losses(n):
    x, labels = n.input("b", 4, "t"), n.input("b", "t", dtype="int64")
    weighted = n.SoftmaxCrossEntropyLoss(x, labels, np.abs(n.weights(4)), count=2)
    return [*weighted, n.NegativeLogLikelihoodLoss(x, labels, reduction="none", ignore_index=1)]


def gated(n):
    x = n.input("b", "t", 4)
    return [n.SwiGLU(n.GeGLU(x, n.Neg(x)), x)]


def causal(n):
    x, state = n.input("b", 3, "t"), n.input("b", 3, 2)
    return n.CausalConvWithState(x, n.weights(3, 1, 3), "", state, activation="silu", count=2)


def cropped(n):
    return [n.CenterCropPad(n.input("b", "t", 6, 3), ints(3, 5), axes=[2, 3])]


@pytest.mark.parametrize(
    ("make", "opset"), [(losses, 21), (gated, 29), (causal, 29), (cropped, 18)]
)
def test_a_defined_operator_takes_ranges(make, opset, tmp_path):
    n = Net(opset)
    case = RangedCase(n.returning(*make(n)), {"b": range(1, 3), "t": range(1, 5)})
    variants = load_variants(n.save(tmp_path / "net.onnx"), case.input_shapes)
    for n.feeds in case.all_inputs():
        expected = n.expected(onnx_reference=opset == 29)  # which ONNX Runtime does not know
        for variant in fitting(variants, n.feeds):
            assert_same(true_outputs(variant, n.feeds), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda n: n.SwiGLU(n.input(2, 3), n.input(2, 4), output="mine"),
            r"at the SwiGLU node 'mine', in the Mul of its definition, the shapes \[2, 3\]",
        ),
        (
            lambda n: n.SwiGLU(*[np.ones(2, np.complex64)] * 2, output="mine"),
            "complex64 data in the definition of SwiGLU, at 'mine'",
        ),
        (
            lambda n: n.SwiGLU(n.input(2), n.input(2), secret=1, output="mine"),
            "SwiGLU with the attribute secret, at 'mine'",
        ),
        (
            lambda n: n.CausalConvWithState(n.input(4), n.input(4), output="mine", count=2)[0],
            "at the CausalConvWithState node 'mine', ",
        ),
    ],
)
def test_a_problem_in_a_definition_names_the_node_of_the_file(make, message, tmp_path):
    n = Net(opset=29)
    with pytest.raises(InputError, match=message):
        load_model(n.returning(make(n)).save(tmp_path / "net.onnx"))


def test_a_log_probability_near_zero_keeps_its_digits(tmp_path):
    n = Net()
    n.returning(n.LogSoftmax(n.input(values=[[0, -18, -30], [2, 2, -np.inf]])))
    expected = [-np.log1p(np.exp(-18) + np.exp(-30)), -np.log(2)]
    np.testing.assert_allclose(n.compiled(tmp_path)[0][:, 0], expected, rtol=1e-6)
