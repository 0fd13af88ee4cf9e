"""TFLite's operators that draw random numbers."""

from tilewright.graph.frontends.onnx import random
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.operator import Operator
from tilewright.graph.model import Node


def uniform(g: OnnxOpBuilder, shape: Node, *, seed: int = 0, seed2: int = 0) -> Node:
    return random.uniform(g, g.integers(shape, "shape"), "float32", 0, 1, (seed, seed2))


def standard_normal(g: OnnxOpBuilder, shape: Node, *, seed: int = 0, seed2: int = 0) -> Node:
    return random.normal(g, g.integers(shape, "shape"), "float32", 0, 1, (seed, seed2))


OPERATORS = {
    "RANDOM_STANDARD_NORMAL": Operator(standard_normal),
    "RANDOM_UNIFORM": Operator(uniform),
}
