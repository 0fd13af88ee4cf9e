"""Converts one call of an operator: checks its options and types, and picks the kernel's form."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.graph.frontends.onnx.expansion import Expansion
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.catalogue import OPERATORS
from tilewright.graph.frontends.tflite.file import OperatorCall, Tensor, dtype_name
from tilewright.graph.frontends.tflite.operator import Operator
from tilewright.graph.frontends.tflite.quantisation import (
    HIGHEST,
    Quantisation,
    QuantisedTensor,
    Value,
    from_stored,
    looked_up,
    stored,
)
from tilewright.graph.integer_layers import BYTES, SIGN
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported, require

ACTIVATION, NONE, TANH = "fused_activation_function", 0, 4
BOUNDS = {NONE: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}  # by activation
RESULT_TYPES = ("out_type", "output_type")
# These say what the operands show anyway, or concern only 16-bit models.
REDUNDANT = {"depth_multiplier", "values_count", "num", "num_splits", "pot_scale_int16"}
REDUNDANT |= {"quantized_bias_type", "in_data_type", "out_data_type"}
TAKE_ANY_FLOAT = ("CAST", "RESHAPE")  # the others know only float32 and float16

Operands = Sequence[Value | None]


def convert_call(
    call: OperatorCall, operands: Operands, results: Sequence[Tensor], expansion: Expansion
) -> list[Value]:
    """The values of a call's results, in the types that the file declares for them."""
    identity = expansion.new_identity(call.outputs)
    g = OnnxOpBuilder(results[0].name, outputs=len(results), expansion=expansion, identity=identity)
    operator = OPERATORS[call.operator]
    _check_options(call, operator, results[0])
    _check_operands(call.operator, operator, operands)
    options = {name: call.options[name] for name in operator.options & call.options.keys()}
    activation = NONE if ACTIVATION in options else _activation(call, results[0])
    # Operators on float16 compute in float32, and round their results.
    widened = [x and _retyped(g, x, "float16", "float32") for x in operands]
    made = _Kernel(g, operator, options).results(widened, results)
    require(len(made) == len(results), f"it gives {len(made)} results, not {len(results)}")
    made = [activated(g, y, activation) for y in made]
    if results[0].dtype == "float16" and any(x and _type_of(x) == "float16" for x in operands):
        made = [_retyped(g, y, "float32", "float16") for y in made]
    return [declared(g, y, result) for y, result in zip(made, results, strict=True)]


def _listed(made: Node | Sequence[Node]) -> Sequence[Node]:
    return [made] if isinstance(made, Node) else made


def _retyped(g: OnnxOpBuilder, x: Value, old: str, new: str) -> Value:
    """A value of the type `old` as `new`, and any other as it is."""
    return g.cast(x, new) if isinstance(x, Node) and x.dtype == old else x


def _check_options(call: OperatorCall, operator: Operator, result: Tensor) -> None:
    for name, setting in call.options.items():
        if setting and name in RESULT_TYPES:
            _check_type(dtype_name(setting), result)
    check_understood(call, {*operator.options, *RESULT_TYPES, ACTIVATION, *REDUNDANT})


def check_understood(call: OperatorCall, understood: Collection[str]) -> None:
    """Refuses a call that sets any other option than these."""
    for name, setting in call.options.items():
        if setting and name not in understood:
            raise Unsupported(f"{name}={setting!r}" if name.isidentifier() else name)


def _check_operands(name: str, operator: Operator, operands: Operands) -> None:
    dtypes = {x.dtype for x in operands if isinstance(x, Node)}
    if unscaled := dtypes.intersection(operator.needs_scale):
        raise Unsupported(f"{min(unscaled)} data that has no scale")
    if (others := dtypes & {"float64", "bfloat16"}) and name not in TAKE_ANY_FLOAT:
        raise Unsupported(f"{min(others)} data")
    if dtypes >= {"float16", "float32"}:
        raise Unsupported("operands of both float16 and float32")


def _check_type(dtype: str, result: Tensor) -> None:
    require(dtype == result.dtype, f"it gives {dtype}, and the file says {result.dtype}")


def _type_of(x: Value) -> str:
    return x.grid.dtype if isinstance(x, QuantisedTensor) else x.dtype


def _activation(call: OperatorCall, result: Tensor) -> int:
    """The fused activation that LiteRT applies."""
    activation: int = call.options.get(ACTIVATION, NONE)
    if activation == TANH and call.operator != "FULLY_CONNECTED":
        return NONE  # the other kernels can only clamp, and skip a tanh
    if activation not in BOUNDS and (activation != TANH or result.dtype != "float32"):
        raise Unsupported(f"the fused activation number {activation}")
    return activation


@dataclass(frozen=True)
class _Kernel:
    """An operator with the options of one call."""

    g: OnnxOpBuilder
    operator: Operator
    options: Mapping[str, Any]

    def results(self, operands: Operands, results: Sequence[Tensor]) -> Sequence[Value]:
        """Builds the call's results, in the form of the operator that fits their types.

        Quantised results are in uint8, or in int32 if they are not clamped yet.
        """
        g, operator, result = self.g, self.operator, results[0]
        grids = [Quantisation.of(tensor) for tensor in results]
        coded = any(isinstance(x, QuantisedTensor) for x in operands)
        if operator.ignores_scales or not (coded or any(grids)):
            made = self._real([stored(g, x) if x else None for x in operands])
            return [self._cast(y, result) for y in made]
        gives_codes = result.dtype in BYTES and (operator.integer or operator.moves)
        if coded and operator.from_quantised and not gives_codes:
            made = _listed(operator.from_quantised(g, *operands, **self.options))
            return [self._cast(y, result) for y in made]
        if not operator.quantises:
            self._check_codes(operands, result)
        if operator.moves:
            return self._moved(operands, grids[0] or Quantisation.absent(result.dtype))
        if not grids[0]:
            raise Unsupported(f"quantised operands and a result of {result.dtype} without a scale")
        return [QuantisedTensor(self._computed(operands, grids[0]), grids[0])]

    def _real(self, operands: Sequence[Node | None]) -> Sequence[Node]:
        return _listed(self.operator.real(self.g, *operands, **self.options))

    def _cast(self, y: Node, result: Tensor) -> Node:
        return self.operator.cast(self.g, y, result.dtype) if self.operator.cast else y

    def _check_codes(self, operands: Operands, result: Tensor) -> None:
        """Requires that the data of a quantised call has the type of its result."""
        types = [_type_of(x) for x in operands if x]
        # Indices, sizes, biases and conditions have types of their own.
        for dtype in [own for own in types if own in (*BYTES, "float32")] or types:
            if dtype != result.dtype:
                raise Unsupported(f"an operand of {dtype} and a result of {result.dtype}")

    def _moved(self, operands: Operands, grid: Quantisation) -> list[Value]:
        g, moves, at = self.g, self.operator.moves, self.operator.fill_operand
        assert moves

        def codes(x: Value | None) -> Node | None:
            if isinstance(x, Node) and x.dtype in BYTES:
                x = from_stored(g, x, Quantisation.absent(x.dtype))
            return moves(g, x, grid) if isinstance(x, QuantisedTensor) else x

        nodes = [codes(x) for x in operands]
        if at is not None and not any(nodes[at:]):
            # LiteRT pads signed data that has no scale as plain integers.
            plain = isinstance(operands[0], Node) and grid.signed
            nodes[at:] = [g.number(SIGN if plain else grid.zero, "uint8")]
        return [QuantisedTensor(y, grid) for y in self._real(nodes)]

    def _computed(self, operands: Operands, grid: Quantisation) -> Node:
        g, operator = self.g, self.operator
        if any(isinstance(x, Node) and x.dtype in BYTES for x in operands):
            raise Unsupported("8-bit data that has no scale")
        coded = [x for x in operands if isinstance(x, QuantisedTensor)]
        if coded and operator.integer:
            return g.math("add", operator.integer(g, grid, *operands, **self.options), grid.zero)

        def real(*values: Value | None) -> Node:
            floats = [x.decoded(g) if isinstance(x, QuantisedTensor) else x for x in values]
            return self._real(floats)[0]

        if operator.pointwise:
            # LiteRT's tables multiply by the inverse of the scale, which matters at a tie.
            inverse = float(1 / grid.scale)
            return looked_up(
                g, coded[0], lambda x: grid.round_to_quantised(g, g.math("mul", real(x), inverse))
            )
        return grid.encoded(g, real(*operands))


def activated(g: OnnxOpBuilder, y: Value, activation: int) -> Value:
    if isinstance(y, QuantisedTensor):
        return QuantisedTensor(_clamped(g, y, activation), y.grid)
    if activation == NONE:
        return y
    if y.dtype in BYTES:
        raise Unsupported(f"a fused activation on {y.dtype} data that has no scale")
    if activation == TANH:
        return g.math("tanh", y)
    for function, bound in zip(("max", "min"), BOUNDS[activation], strict=True):
        y = g.math(function, y, bound) if math.isfinite(bound) else y
    return y


def _clamped(g: OnnxOpBuilder, y: QuantisedTensor, activation: int) -> Node:
    """The quantised values in uint8, clamped to the activation's bounds."""
    ends, codes = (0, HIGHEST), y.codes
    bounds = ends if activation == NONE else map(y.grid.quantise_scalar, BOUNDS[activation])
    for function, code, end in zip(("max", "min"), bounds, ends, strict=True):
        if code != end or codes.dtype == "int32":
            codes = g.math(function, codes, code)
    return g.cast(codes, "uint8")


def declared(g: OnnxOpBuilder, y: Value, result: Tensor) -> Value:
    """A result with the scale and zero point that the file declares. Its integers are kept."""
    _check_type(_type_of(y), result)
    grid = Quantisation.of(result)
    if grid and isinstance(y, QuantisedTensor):
        return QuantisedTensor(y.codes, grid)
    return from_stored(g, stored(g, y), grid)
