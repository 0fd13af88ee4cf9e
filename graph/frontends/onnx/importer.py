"""Turns an ONNX file into a graph, or into one list of all that is unsupported."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.errors import InputError
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.common.diagnostics import Diagnostics
from tilewright.graph.frontends.onnx.declared import declared_dtype, dtype_name
from tilewright.graph.frontends.onnx.file import OnnxFile
from tilewright.graph.frontends.onnx.qdq import with_integer_layers
from tilewright.graph.frontends.onnx.ranged_walk import RangedWalk
from tilewright.graph.frontends.onnx.structure import Container
from tilewright.graph.frontends.onnx.walk import Walk
from tilewright.graph.frontends.ranges.interface import PaddedModel, RangedInputs
from tilewright.graph.frontends.ranges.tensor import capacity_of
from tilewright.graph.model import Graph
from tilewright.graph.tensor import Shape


def import_onnx(file: OnnxFile, input_shapes: Mapping[str, Shape]) -> Graph:
    diagnostics = Diagnostics(file.path)
    graph = _walked(file, input_shapes, Walk(file, diagnostics), diagnostics)
    return with_integer_layers(graph)


def import_padded_onnx(file: OnnxFile, inputs: RangedInputs) -> PaddedModel:
    """Imports a file whose open axes have ranges, or that has sizes which depend on the data."""
    diagnostics, axes = Diagnostics(file.path), {name: inputs.axes(name) for name in inputs.dims}
    walk = RangedWalk(file, diagnostics, axes)
    shapes = {name: tuple(map(capacity_of, own)) for name, own in axes.items()}
    graph = _walked(file, shapes, walk, diagnostics)
    results = {name: walk.tensor(name, y) for name, y in graph.outputs.items()}
    model = inputs.model(walk.sizes, graph.inputs, results)
    return replace(model, graph=with_integer_layers(model.graph))


def _walked(
    file: OnnxFile, shapes: Mapping[str, Shape], walk: Walk, diagnostics: Diagnostics
) -> Graph:
    inputs, values = {}, {}
    for spec in file.inputs:
        name, dtype = spec.name, dtype_name(spec.type.tensor_type.elem_type)
        inputs[name] = values[name] = x = diagnostics.input(name, shapes[name], dtype)
        if x and not x.size:
            values[name] = Builder(name).constant(np.empty(x.shape, dtype))
    results = walk.through(file.graph, values)
    outputs = dict(zip((spec.name for spec in file.graph.output), results, strict=True))
    for name, y in outputs.items():
        if y and isinstance(y.op, Container):
            diagnostics.refuse("a sequence or an optional as an output", name)
            outputs[name] = None
    graph = diagnostics.graph(inputs, outputs)
    _check_output_types(file, graph)
    return graph


def _check_output_types(file: OnnxFile, graph: Graph) -> None:
    """Checks that each output has the element type that the file declares.

    Declared shapes are not checked: as in ONNX Runtime, they are only hints, and often stale.
    """
    for spec in file.graph.output:
        y, declared = graph.outputs[spec.name], declared_dtype(spec)
        if declared not in (None, y.dtype):
            raise InputError(
                f"{file.path} declares the output {spec.name!r} as {declared}, but the node "
                f"{y.name!r} gives {y.dtype}. Correct the declaration, or add a Cast."
            )
