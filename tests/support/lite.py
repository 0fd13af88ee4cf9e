"""Writes TFLite models for tests, and runs them on LiteRT's reference kernels."""

import re

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from support import in_process
from support.nets import assert_same
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
TABLES = {name.lower(): name for name in vars(schema.BuiltinOptions) if name.endswith("Options")}
TABLES |= dict.fromkeys(("averagepool2doptions", "maxpool2doptions"), "Pool2DOptions")
TABLES |= {
    f"{name}options": "ReducerOptions"
    for name in ("mean", "sum", "reducemax", "reducemin", "reduceprod", "reduceany", "reduceall")
}
TABLES["conv3dtransposeoptions"] = "Conv3DOptions"
TABLES["l2normalizationoptions"] = "L2NormOptions"


def invoked(content, calls, kernels=OpResolverType.BUILTIN_REF):
    """The outputs of successive calls of one new interpreter."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    results = []
    for feeds in calls:
        for spec in interpreter.get_input_details():
            interpreter.set_tensor(spec["index"], feeds[spec["name"]])
        interpreter.invoke()
        results.append(
            [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]
        )
    return results


class Tensor(int):
    """Its position in the model."""


class Lite:
    """`lite.ADD(a, b, fused_activation_function=1)` adds an operator. Lists become constants.

    Inputs have the model's `dtype`, and a result has its first operand's. Each has a random grid if
    it is quantised, unless `grid` is a scale and a zero point, or a tensor to take those from.
    """

    def __init__(self, dtype="float32", seed=0):
        self.dtype, self.rng, self.feeds = dtype, np.random.default_rng(seed), {}
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])
        self.dtypes = []
        self.index = 0  # among the model's subgraphs

    def subgraph(self):
        """A builder for a further subgraph of the same model."""
        inner = Lite(self.dtype, self.rng.integers(1000))
        inner.model, inner.index = self.model, len(self.model.subgraphs)
        self.model.subgraphs.append(inner.graph)
        return inner

    def variable(self, name):
        return self.VAR_HANDLE(dtype="resource", shared_name=name)

    def assign(self, name, value):
        self.ASSIGN_VARIABLE(self.variable(name), value, count=0)

    def read(self, name, dtype=None, grid=None):
        return self.READ_VARIABLE(self.variable(name), dtype=dtype or self.dtype, grid=grid)

    def tensor(self, dtype, shape=(), value=None, grid=None, axis=0, **fields):
        code, name = getattr(schema.TensorType, dtype.upper()), f"t{len(self.dtypes)}"
        tensor = schema.TensorT(shape=list(shape), type=code, name=name, **fields)
        if value is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(value.tobytes(), np.uint8)))
        if grid is None and dtype in ("int8", "uint8"):
            grid = self.rng.uniform(0.02, 0.06), self.middle(dtype) + self.rng.integers(-30, 30)
        if grid is not None:
            scale, zero = self.grid(grid) if isinstance(grid, Tensor) else grid
            scale = np.ravel(scale).astype(np.float32)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=np.full(scale.shape, zero, np.int64), quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        self.dtypes.append(dtype)
        return Tensor(len(self.dtypes) - 1)

    def middle(self, dtype=None):
        return 128 * ((dtype or self.dtype) == "uint8")

    def grid(self, tensor):
        own = self.graph.tensors[tensor].quantization
        return own and (own.scale, own.zeroPoint[0])

    def _random(self, shape, dtype):
        if dtype.startswith("float"):
            return self.rng.normal(size=shape).astype(dtype)
        if dtype == "bool":
            return self.rng.random(shape) < 0.5
        return (self.rng.integers(-127, 128, shape) + self.middle(dtype)).astype(dtype)

    def input(self, *shape, dtype=None, values=None, grid=None, **fields):
        dtype = dtype or self.dtype
        values = self._random(shape, dtype) if values is None else np.asarray(values, dtype)
        made = self.tensor(dtype, values.shape, grid=self._own(grid, dtype), **fields)
        self.graph.inputs.append(made)
        self.feeds[f"t{made}"] = values
        return made

    def _own(self, grid, dtype):
        return grid if dtype in ("int8", "uint8") else None

    def constant(self, *shape, dtype=None, grid=None):
        dtype = dtype or self.dtype
        return self.tensor(dtype, shape, self._random(shape, dtype), self._own(grid, dtype))

    def weights(self, *shape, axis=None, dtype=None):
        """Signed ones have a scale for each channel along `axis`, if that is given."""
        dtype, terms = dtype or self.dtype, np.prod(shape) / shape[axis or 0]
        values, size = self._random(shape, dtype), terms**-0.5
        if dtype.startswith("float"):
            return self.tensor(dtype, shape, values * np.asarray(size, dtype))
        count = shape[axis] if dtype == "int8" and axis is not None else 1
        scales = self.rng.uniform(0.5, 1, count) * size / 100
        return self.tensor(dtype, shape, values, (scales, 121 * (dtype == "uint8")), axis or 0)

    def sparse(self, weights, block=(), listed=(-1,)):
        """Keeps some blocks of a constant, and stores only those, as the converter does.

        `block` has a size for each of the last axes. The axes in `listed` get lists of indices.
        """
        tensor = self.graph.tensors[weights]
        rank, buffer = len(tensor.shape), self.model.buffers[tensor.buffer]
        sizes = [*[1] * (rank - len(block)), *block]
        levels, count = [], 1
        for axis, blocks in enumerate(np.floor_divide(tensor.shape, sizes).tolist()):
            if axis - rank not in listed:
                levels.append(schema.DimensionMetadataT(denseSize=blocks))
                count *= blocks
                continue
            kept = self.rng.random((count, blocks)) < 0.4
            segments = schema.Uint16VectorT(values=[0, *np.cumsum(kept.sum(1)).tolist()])
            indices = schema.Uint8VectorT(values=np.nonzero(kept)[1].tolist())
            kinds = schema.SparseIndexVector
            tables = kinds.Uint16Vector, segments, kinds.Uint8Vector, indices
            levels.append(schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR, 0, *tables))
            count = len(indices.values)
        blocked = [axis for axis, size in enumerate(sizes) if size > 1]
        levels += [schema.DimensionMetadataT(denseSize=sizes[axis]) for axis in blocked]
        tensor.sparsity = schema.SparsityParametersT(list(range(len(levels))), blocked, levels)
        buffer.data = buffer.data[
            : count * np.prod(sizes) * np.dtype(self.dtypes[weights]).itemsize
        ]
        return weights

    def bias(self, count, x, w):
        if not self.grid(x):
            return self.constant(count, dtype="float32")
        values = self.rng.integers(-9000, 9000, count, np.int32)
        return self.tensor("int32", [count], values, (self.grid(x)[0] * self.grid(w)[0], 0))

    def __getattr__(self, name):
        def add(*operands, dtype=None, grid=None, count=None, **options):
            inputs = list(map(self._operand, operands))
            dtype = dtype or self.dtypes[next(x for x in operands if isinstance(x, Tensor))]
            results = range(1 if count is None else count)
            made = [self.tensor(dtype, grid=self._own(grid, dtype)) for _ in results]
            number = getattr(schema.BuiltinOperator, name)
            code = schema.OperatorCodeT(
                min(number, 127), version=1 + (name == "BROADCAST_TO"), builtinCode=number
            )
            self.model.operatorCodes.append(code)
            operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, made)
            if table := TABLES.get(f"{name.replace('_', '').lower()}options"):
                fields = {re.sub("_(.)", lambda m: m[1].upper(), k): v for k, v in options.items()}
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
                operator.builtinOptions = getattr(schema, f"{table}T")(**fields)
            self.graph.operators.append(operator)
            return made[0] if count is None else made

        return add

    def _operand(self, operand):
        if operand is None or isinstance(operand, Tensor):
            return -1 if operand is None else operand
        value = np.asarray(operand)
        value = value.astype("int32" if value.dtype.kind == "i" else "float32")
        return self.tensor(value.dtype.name, value.shape, value)

    def returning(self, *outputs):
        self.graph.outputs += outputs
        return self

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path

    def expected(self, kernels=OpResolverType.BUILTIN_REF):
        return invoked(self.content(), [self.feeds], kernels)[0]

    def stream(self, count):
        """Random inputs for so many calls."""
        kinds = {name: (x.shape, x.dtype.name) for name, x in self.feeds.items()}
        return [{name: self._random(*kind) for name, kind in kinds.items()} for _ in range(count)]

    def compiled(self, folder, link=True, **flags):
        return in_process.outputs(self.save(folder / "net.tflite"), self.feeds, link, **flags)

    def evaluated(self, folder):
        """The outputs of the imported graph in NumPy, which is much quicker than compiling it."""
        graph = load_model(self.save(folder / "net.tflite")).graph
        return list(graph.evaluate(self.feeds).values())

    def agrees(self, folder, *outputs):
        """Asserts that with these further outputs, the imported graph gives what LiteRT does."""
        self.returning(*outputs)
        assert_same(self.evaluated(folder), self.expected())

    def refusal(self, folder, *outputs):
        """The message that the model is refused with, once it has these further outputs."""
        with pytest.raises(InputError) as error:
            self.returning(*outputs).evaluated(folder)
        return str(error.value)

    def check(self, folder, levels=(0, 3), steps=0, **flags):
        """Codes may be off by `steps`."""
        expected = self.expected()
        for level in levels:
            assert_same(
                self.compiled(folder, link=False, opt_level=level, **flags), expected, steps
            )
