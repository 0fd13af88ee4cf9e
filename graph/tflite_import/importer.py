"""Turns a TFLite file into a graph, or into one list of all that is unsupported."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.importing import Findings, well_formed
from tilewright.graph.integer_layers import signed, unsigned
from tilewright.graph.model import Graph, Node
from tilewright.graph.spelling import Speller
from tilewright.graph.tensor import DTYPES, Shape, Unsupported, require
from tilewright.graph.tflite_import.catalogue import OPERATORS
from tilewright.graph.tflite_import.codes import HIGHEST, Coded, Grid, Value, node_of
from tilewright.graph.tflite_import.file import ABSENT, Call, Tensor, TfliteFile
from tilewright.graph.tflite_import.operator import Operator
from tilewright.graph.tflite_import.pointwise import looked_up

ACTIVATION, TANH = "fused_activation_function", 4
BOUNDS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}  # by activation
# These say what the operands show anyway, or concern only 16-bit models.
REDUNDANT = {"depth_multiplier", "values_count", "num", "num_splits", "pot_scale_int16"}
REDUNDANT |= {"quantized_bias_type", "in_data_type", "out_data_type", "out_type", "output_type"}


def import_tflite(file: TfliteFile, input_shapes: Mapping[str, Shape]) -> Graph:
    findings, tensors = Findings(file.path), file.tensors
    inputs = {
        name: findings.input(name, input_shapes[name], tensors[at].dtype)
        for name, at in file.inputs.items()
    }
    values: dict[int, Value | None] = dict.fromkeys(file.inputs.values())

    def value(at: int) -> Value | None:
        """None stands for one that comes from something unsupported."""
        if at not in values:
            values[at] = _taken_in(_constant(tensors[at]), tensors[at])
        return values[at]

    for name, at in file.inputs.items():
        with findings.converting("an input", name, "named"):
            values[at] = (node := inputs[name]) and _taken_in(node, tensors[at])
    for call in _needed(file):
        results = [tensors[at] for at in call.outputs]
        made: Sequence[Value | None] = [None] * len(results)
        if call.operator not in OPERATORS:
            hint = " (for a recurrent layer, compile the Keras file)" * (call.operator == "WHILE")
            findings.refuse(f"the operator {call.operator}{hint}", results[0].name)
        else:
            with findings.converting(call.operator, results[0].name), well_formed():
                operands = {at: value(at) for at in call.inputs if at != ABSENT}
                if all(operands.values()):
                    made = _converted(call, list(map(operands.get, call.inputs)), results)
        values |= zip(call.outputs, made, strict=True)
    outputs: dict[str, Node | None] = dict.fromkeys(file.outputs)
    for name, at in file.outputs.items():
        with findings.converting("an output", name, "named"):
            outputs[name] = _given_out(name, x) if (x := value(at)) else None
    return findings.graph(inputs, outputs)


def _needed(file: TfliteFile) -> list[Call]:
    """Those that the outputs depend on. One that is unknown may have other effects, so it stays."""
    calls, read = [], set(file.outputs.values())
    for call in reversed(file.calls):
        if read.intersection(call.outputs) or call.operator not in OPERATORS:
            calls.append(call)
            read.update(call.inputs)
    return calls[::-1]


def _constant(tensor: Tensor) -> Node:
    g = Builder(tensor.name)
    if tensor.is_sparse or tensor.dtype not in DTYPES:
        raise Unsupported("sparse weights" if tensor.is_sparse else f"{tensor.dtype} data")
    if tensor.is_state:
        return g.expand(g.number(0, tensor.dtype), tensor.shape)
    require(tensor.value is not None, f"it reads {tensor.name!r} before anything makes it")
    return g.constant(np.array(tensor.value))


def _taken_in(x: Node, tensor: Tensor) -> Value:
    grid = Grid.of(tensor)
    return Coded(unsigned(Builder(tensor.name), x), grid) if grid else x


def _given_out(name: str, x: Value) -> Node:
    return signed(Builder(name), x.codes) if isinstance(x, Coded) and x.grid.signed else node_of(x)


def _converted(
    call: Call, operands: Sequence[Value | None], results: Sequence[Tensor]
) -> list[Value]:
    g, operator = Speller(results[0].name, outputs=len(results)), OPERATORS[call.operator]
    for name, setting in call.options.items():
        if setting and name not in {*operator.options, ACTIVATION, *REDUNDANT}:
            raise Unsupported(f"{name}={setting!r}")
    options = {name: call.options[name] for name in operator.options & call.options.keys()}
    activation = 0 if ACTIVATION in options else call.options.get(ACTIVATION, 0)
    grid = Grid.of(results[0])
    if activation not in BOUNDS and (grid or activation != TANH):
        raise Unsupported(f"the fused activation number {activation}")
    made = _results(g, operator, operands, grid, options)
    require(len(made) == len(results), f"it gives {len(made)} results, not {len(results)}")
    if grid:
        return [Coded(_clamped(g, y, grid, *BOUNDS[activation]), grid) for y in made]
    if operator.casts:
        made = [g.cast(y, results[0].dtype) for y in made]
    for y, tensor in zip(made, results, strict=True):
        require(y.dtype == tensor.dtype, f"it gives {y.dtype}, and the file says {tensor.dtype}")
    return [_activated(g, y, activation) for y in made]


def _results(
    g: Speller,
    operator: Operator,
    operands: Sequence[Value | None],
    grid: Grid | None,
    options: Mapping[str, Any],
) -> Sequence[Node]:
    """With a grid they are its codes, in uint8 or not yet clamped in int32."""

    def real(nodes: Sequence[Node | None]) -> Sequence[Node]:
        made = operator.real(g, *nodes, **options)
        return [made] if isinstance(made, Node) else made

    def on_grid(x: Coded, grid: Grid) -> Node:
        return x.codes if x.grid.matches(grid) else grid.encoded(g, x.decoded(g))

    coded = [x for x in operands if isinstance(x, Coded)]
    if coded and operator.integer:
        y = operator.integer(g, grid, *operands, **options)
        return [g.math("add", y, grid.zero) if grid else y]
    if coded and grid and operator.moves:
        codes = [on_grid(x, grid) if isinstance(x, Coded) else x for x in operands]
        return real([*codes, g.number(grid.zero, "uint8")] if operator.fills else codes)
    if coded and grid and operator.pointwise:
        return [looked_up(g, coded[0], lambda x: grid.encoded(g, real([x.decoded(g)])[0]))]
    made = real([x.decoded(g) if isinstance(x, Coded) else x for x in operands])
    return [grid.encoded(g, y) for y in made] if grid else made


def _clamped(g: Speller, y: Node, grid: Grid, low: float, high: float) -> Node:
    for function, code, end in (
        ("max", grid.code_of(low), 0),
        ("min", grid.code_of(high), HIGHEST),
    ):
        if code != end or y.dtype == "int32":
            y = g.math(function, y, code)
    return g.cast(y, "uint8")


def _activated(g: Speller, y: Node, activation: int) -> Node:
    if activation == TANH:
        return g.math("tanh", y)
    for function, bound in zip(("max", "min"), BOUNDS[activation], strict=True):
        y = g.math(function, y, bound) if math.isfinite(bound) else y
    return y
