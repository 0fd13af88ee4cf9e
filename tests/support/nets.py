"""Writes ONNX models for tests, and runs them in ONNX Runtime for an independent answer."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from support import in_process


class Net:
    """`net.Conv(x, w, strides=[2, 2])` adds a node. Arrays among the operands become weights."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.graph = helper.make_graph([], "test", [], [])
        self.feeds = {}

    def input(self, *shape, name=None, dtype="float32", values=None):
        name = name or f"x{len(self.feeds)}"
        if values is None:
            sizes = [size if isinstance(size, int) else 1 for size in shape]
            floats = dtype.startswith("float")
            values = self.rng.normal(size=sizes) if floats else self.rng.integers(256, size=sizes)
        self.feeds[name] = np.asarray(values).astype(dtype)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        declared = shape or self.feeds[name].shape
        self.graph.input.append(helper.make_tensor_value_info(name, code, declared))
        return name

    def weights(self, *shape):
        fan_in = max(1, np.prod(shape[1:]))
        return np.asarray(self.rng.normal(size=shape) / fan_in**0.5, np.float32)

    def __getattr__(self, op_type):
        def add(*operands, output=None, count=None, **attributes):
            """With `count`, it returns a list of so many outputs."""
            output = output or f"{op_type.lower()}{len(self.graph.node)}"
            made = [output, *(f"{output}_{i}" for i in range(1, count or 1))]
            names = [self._name(operand) for operand in operands]
            self.graph.node.append(helper.make_node(op_type, names, made, output, **attributes))
            return made if count else output

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"w{len(self.graph.initializer)}"
        array = np.float32(operand) if type(operand) is float else operand
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def returning(self, *outputs):
        self.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        return self

    def proto(self):
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(4, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=version)

    def save(self, path, **options):
        onnx.save(self.proto(), path, **options)
        return path

    def expected(self, onnx_reference=False):
        if onnx_reference:
            return ReferenceEvaluator(self.proto()).run(None, self.feeds)
        return onnxruntime_outputs(self.proto().SerializeToString(), self.feeds)

    def compiled(self, folder, **flags):
        """The outputs of the model, compiled into `folder`/net.so."""
        return in_process.outputs(self.save(folder / "net.onnx"), self.feeds, link=True, **flags)

    def check(self, folder, levels=(0, 3), onnx_reference=False, **flags):
        expected, path = self.expected(onnx_reference), self.save(folder / "net.onnx")
        for level in levels:
            assert_same(in_process.outputs(path, self.feeds, opt_level=level, **flags), expected)


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def assert_same(results, expected, steps=0):
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"output {index}"
        if want.dtype.kind == "f":
            bound = 1e-4 * np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=f"output {index}")
        elif steps:
            assert np.abs(got.astype(int) - want).max() <= steps, f"output {index}"
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"output {index}")


def small_net():
    """Three tasks, one of which runs twice."""
    n = Net()
    x = n.input(1, 3, 24, 24, name="image")
    x = n.Relu(n.Conv(x, n.weights(16, 3, 3, 3), n.weights(16), pads=[1] * 4, output="stem"))
    for _ in range(2):
        x = n.Relu(n.Add(n.Conv(x, n.weights(16, 16, 3, 3), n.weights(16), pads=[1] * 4), x))
    x = n.Flatten(n.MaxPool(x, kernel_shape=[4, 4], strides=[4, 4]))
    return n.returning(n.Gemm(x, n.weights(10, 576), n.weights(10), transB=1, output="logits"))
