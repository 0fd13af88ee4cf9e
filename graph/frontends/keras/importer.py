"""Turns a Keras file into a graph, or into one list of all that is unsupported."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.common.diagnostics import Diagnostics, well_formed
from tilewright.graph.frontends.keras.activations import activated
from tilewright.graph.frontends.keras.catalogue import LAYERS
from tilewright.graph.frontends.keras.config import MODEL, KerasLayer, TensorRef, leaves, plain
from tilewright.graph.frontends.keras.converter import NO_WEIGHTS, Kind, LayerScope
from tilewright.graph.frontends.keras.dialect import Dialect
from tilewright.graph.frontends.keras.dtypes import (
    FLOATS,
    TENSOR_TYPES,
    WHOLE,
    compute_dtype,
    input_dtype,
    widest_float,
)
from tilewright.graph.frontends.keras.file import KerasFile
from tilewright.graph.frontends.keras.refusals import problems
from tilewright.graph.frontends.keras.weights import weights_of
from tilewright.graph.frontends.onnx.expansion import Expansion
from tilewright.graph.model import Graph, Node
from tilewright.graph.tensor import Array, Shape, Unsupported, require

LEFT = "its layers form a loop, or read what nothing makes"


class _Stopped(Exception):
    """A layer could not be converted. The diagnostics hold the reason."""


def import_keras(file: KerasFile, input_shapes: Mapping[str, Shape]) -> Graph:
    diagnostics, model = Diagnostics(file.path, TENSOR_TYPES), file.model
    refused = [
        (what, layer.name)
        for layer in model.descendants()
        for what in problems(layer, file.dialect)
    ]
    for what, where in refused:
        diagnostics.refuse(what, where)
    dtypes = {layer.name: input_dtype(layer) for layer in model.inner}
    inputs = {
        name: diagnostics.input(name, input_shapes[name], dtypes[name]) for name in model.inputs
    }
    outputs: dict[str, Node | None] = {}
    if not refused and all(inputs.values()):
        with suppress(_Stopped):
            walk = _Walk(file.dialect, weights_of(file), diagnostics)
            outputs |= zip(model.outputs, walk.call(model, list(inputs.values())), strict=True)
    return diagnostics.graph(inputs, outputs)


class _Walk:
    def __init__(
        self, dialect: Dialect, weights: Mapping[KerasLayer, list[Array]], diagnostics: Diagnostics
    ) -> None:
        self._dialect, self._arrays, self._diagnostics = dialect, weights, diagnostics
        self._weights: dict[KerasLayer, list[Node]] = {}  # all calls of a layer share its constants
        self._uncast: dict[Node, Node] = {}
        self._expansion = Expansion()

    def call(self, layer: KerasLayer, *arguments: Any, **keywords: Any) -> list[Node]:
        with self._diagnostics.converting(layer.kind, layer.name, "layer"), well_formed():
            if layer.kind == MODEL:
                return self._through(layer, _in_order(layer, *arguments))
            return self._converted(layer, list(arguments), keywords)
        raise _Stopped

    def _through(self, model: KerasLayer, operands: Sequence[Node]) -> list[Node]:
        require(len(operands) == len(model.inputs), f"it takes {len(model.inputs)} inputs")
        layers = {layer.name: layer for layer in model.inner}
        made = {
            (name, 0): [self._conformed(x, layers[name])]
            for name, x in zip(model.inputs, operands, strict=True)
        }
        firsts = _first_calls(model.uncut or model) if self._dialect.version < (3,) else {}

        def key(link: TensorRef) -> tuple[str, int]:
            return link.layer, link.call - firsts.get(link.layer, 0)

        def value(link: TensorRef) -> Node:
            return made[key(link)][link.result]

        waiting = [(layer, *own) for layer in model.needed for own in enumerate(layer.calls)]
        while waiting:  # a layer that is called twice may need what a later one makes
            later = []
            for layer, number, call in waiting:
                if all(key(link) in made for link in call.links):
                    arguments, keywords = _mapped(value, TensorRef, [call.arguments, call.keywords])
                    made[layer.name, number] = self.call(layer, *arguments, **keywords)
                else:
                    later.append((layer, number, call))
            require(len(later) < len(waiting), LEFT)
            waiting = later
        # Only among a model's outputs does Keras 3 count the calls of a Functional from 1.
        if self._dialect.version >= (3,) and "output_layers" in model.settings:
            firsts = {x.name: 1 for x in model.inner if "output_layers" in x.settings}
            firsts = {name: 1 for name in firsts if TensorRef(name) not in model.outputs.values()}
        return list(map(value, model.outputs.values()))

    def _conformed(self, x: Node, input_layer: KerasLayer) -> Node:
        """An operand of a nested model, cast to the type of the input layer that takes it."""
        dtype, dialect = compute_dtype(input_layer), self._dialect
        casts = dialect.version >= ((2, 3) if dialect.is_tf_keras else (2, 4))
        if not casts or not input_layer.entry or dtype is None or dtype == x.dtype:
            return x
        g = LayerScope(input_layer.name, dialect=dialect, uncast=self._uncast)
        x = g.cast(g.as_computed(x), "float32" if dtype in FLOATS else dtype)
        return g.as_declared(x, dtype)

    def _converted(
        self, layer: KerasLayer, arguments: list[Any], keywords: dict[str, Any]
    ) -> list[Node]:
        kind = LAYERS[layer.kind]
        g = LayerScope(
            layer.name,
            dialect=self._dialect,
            uncast=self._uncast,
            expansion=self._expansion,
            weights=self._constants(layer, kind),
            inner=[partial(self.call, own) for own in layer.inner],
        )
        given = {name: plain(setting) for name, setting in layer.settings.items()} | keywords
        turned = kind.images and given.get("data_format") == "channels_first"

        def taken(x: Node) -> Node:
            x = _as_operand(g, layer, kind, x)
            return g.channels_last(x) if turned and x.rank > 2 else x

        settings = {name: given[name] for name in kind.settings & given.keys()}
        made = kind.convert(g, *_mapped(taken, Node, arguments), **_mapped(taken, Node, settings))
        results = [made] if isinstance(made, Node) else list(made)
        if turned:
            results = [g.channels_first(y) if y.rank > 2 else y for y in results]
        if kind.activated:
            results = [activated(g, y, given.get("activation")) for y in results]
        if kind.own_dtype(g.dialect.version, given):
            return results
        dtype = _float_result(g, layer, kind, leaves([arguments, keywords]))
        return [g.as_declared(y, dtype) for y in results]

    def _constants(self, layer: KerasLayer, kind: Kind) -> list[Node]:
        if layer not in self._weights:
            g, arrays = Builder(layer.name), self._arrays.get(layer, [])
            if any(array.dtype.kind not in "fiu" for array in arrays):
                raise Unsupported("weights that are not plain numbers")
            weightless = kind.trained is kind.fixed is NO_WEIGHTS
            # Integers are the state of the random numbers of Dropout and its like.
            if weightless and any(array.dtype.kind == "f" for array in arrays):
                raise Unsupported("weights (it is a custom layer, as the built-in one has none)")
            self._weights[layer] = [_in_float32(g, array) for array in arrays]
        return self._weights[layer]


def _in_float32(g: Builder, array: Array) -> Node:
    """A weight as a float32 constant. One of float16 is cast, so that it keeps its compact form."""
    if array.dtype == "float16":
        return g.cast(g.constant(array), "float32")
    return g.constant(array, "float32")


def _autocasts(layer: KerasLayer) -> bool:
    """Whether Keras casts float operands to the type of the layer's policy before it is called."""
    return not layer.is_operation and layer.settings.get("autocast") is not False


def _as_operand(g: LayerScope, layer: KerasLayer, kind: Kind, x: Node) -> Node:
    """A tensor in the type that the layer computes with."""
    x, policy = g.as_computed(x), compute_dtype(layer) or "float32"
    # Keras 2 casts automatically only from one float type to another.
    automatic = g.dialect.version >= (3,) and _autocasts(layer) and x.dtype == "float32"
    if automatic or kind.casts(g.dialect.version):
        x = g.cast(x, policy if policy in WHOLE else "float32")
    return x if kind.any_type else g.cast(x, "float32")


def _float_result(g: LayerScope, layer: KerasLayer, kind: Kind, operands: list[Any]) -> str:
    """The type that a result of the layer has in Keras, if it is a float."""
    policy = compute_dtype(layer)
    has_floats = any(isinstance(x, Node) and x.dtype in FLOATS for x in operands)
    follows_policy = (
        g.weights or kind.casts(g.dialect.version) or (has_floats and _autocasts(layer))
    )
    return policy if policy and policy in FLOATS and follows_policy else widest_float(operands)


def _in_order(model: KerasLayer, given: Any, *more: Any) -> list[Node]:
    """The operands of a nested model, in the order of its inputs.

    A dict goes by the names of the input layers, unless the model has keys of its own.
    """
    if isinstance(given, dict) and not isinstance(model.settings.get("input_layers"), dict):
        given = [given[name] for name in model.inputs] if len(model.inputs) > 1 else given
    return list(filter(None, leaves([given, *more])))


def _first_calls(model: KerasLayer) -> dict[str, int]:
    """The number of each layer's first call, taken as the lowest that is read.

    Keras 2 counts the calls of most nested models from 1. Every call that it saves is read.
    """
    read = [link for layer in model.inner for call in layer.calls for link in call.links]
    links = sorted([*read, *model.outputs.values()], key=lambda link: -link.call)
    return {link.layer: link.call for link in links}


def _mapped(function: Any, kind: type, nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _mapped(function, kind, part) for key, part in nest.items()}
    if isinstance(nest, list):
        return [_mapped(function, kind, part) for part in nest]
    return function(nest) if isinstance(nest, kind) else nest
