"""Padded graphs that are built by hand, and a check of their kernels against the reference."""

import itertools

import numpy as np

from support import in_process
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.model import Graph
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.padded import COUNT, Append, Mask, SizeInput
from tilewright.graph.signature import Signature
from tilewright.graph.sizes import Size, Symbol, bounds, symbols_of, value_of
from tilewright.graph.tensor import TensorType


def ranged(name, low, high):
    return Size.of(Symbol(name, low, high))


class PaddedGraph:
    """Collects the inputs and the outputs of a padded graph, each with its true shape."""

    def __init__(self):
        self.g, self._rng = Builder("padded"), np.random.default_rng(0)
        self._inputs, self._input_dims, self._outputs, self._output_dims = {}, {}, {}, {}

    def input(self, *dims, dtype="float32"):
        name, shape = f"x{len(self._input_dims)}", tuple(bounds(dim)[1] for dim in dims)
        self._input_dims[name] = dims
        return self._inputs.setdefault(name, self.g.apply(Input(TensorType(shape, dtype))))

    def weights(self, *shape):
        return self.g.constant(self._rng.normal(size=shape), "float32")

    def count(self, size):
        op = SizeInput(COUNT, size)
        return self._inputs.setdefault(op.input_name, self.g.apply(op))

    def mask(self, x, axis, size, value=0):
        return self.g.apply(Mask(axis, value), x, self.count(size))

    def append(self, first, second, axis, sizes, capacity):
        return self.g.apply(Append(axis, capacity), first, second, *map(self.count, sizes))

    def output(self, node, *dims):
        name = f"y{len(self._outputs)}"
        self._outputs[name], self._output_dims[name] = node, dims or node.shape

    def workload(self, level=3):
        signature = Signature(self._input_dims, self._output_dims)
        graph = Graph(self._inputs, self._outputs)
        model = LoadedModel("padded", "", graph, signature=signature)
        return Workload.of(model, level, make_target(threads=2))

    def every_size(self):
        symbols = symbols_of(*itertools.chain(*self._input_dims.values()))
        for values in itertools.product(*(range(x.low, x.high + 1) for x in symbols)):
            yield {x.name: value for x, value in zip(symbols, values, strict=True)}

    def feeds(self, graph, lengths):
        """Random inputs, whose padding is NaN or an index far out of range."""
        feeds = {name: np.array([value_of(size, lengths)]) for name, size in graph.sizes.items()}
        for name, dims in self._input_dims.items():
            node = graph.inputs[name]
            poison = np.nan if node.dtype == "float32" else 99
            feeds[name] = np.full(node.shape, poison).astype(node.dtype)
            true = feeds[name][corner(dims, lengths)]
            true[...] = self._rng.uniform(-3, 3, true.shape).astype("float32").astype(int) + (
                self._rng.random(true.shape) if node.dtype == "float32" else 0
            )
        return feeds

    def check(self, sizes=None, level=3):
        """Compares the true part of each output with the reference. Returns the final graph."""
        workload = self.workload(level)
        with in_process.loaded(workload) as run:
            for lengths in sizes or self.every_size():
                feeds = self.feeds(workload.graph, lengths)
                expected = workload.model.graph.evaluate(feeds)
                for (name, dims), got in zip(self._output_dims.items(), run(feeds), strict=True):
                    true = corner(dims, lengths)
                    np.testing.assert_allclose(
                        got[true], expected[name][true], 1e-4, 1e-3, False, f"{name} at {lengths}"
                    )
        return workload.graph


def corner(dims, lengths):
    return tuple(slice(value_of(dim, lengths)) for dim in dims)
