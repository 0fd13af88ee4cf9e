"""Cuts a Keras model at the results of its outermost layers, which go by the layers' names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilewright.errors import InputError
from tilewright.graph.frontends.common.dataflow import Dataflow, FileNode
from tilewright.graph.frontends.common.diagnostics import distinct
from tilewright.graph.frontends.keras.config import INPUT, KerasLayer, TensorRef
from tilewright.graph.frontends.keras.dtypes import WHOLE, input_dtype
from tilewright.graph.frontends.keras.file import KerasFile, input_shape_of

LAYER_WORDS = ("Conv", "Dense", "Attention", "LSTM", "GRU", "RNN", "Dot", "Matmul", "matmul")


def dataflow_of(file: KerasFile) -> Dataflow:
    nodes = [
        FileNode(
            frozenset(own.name for own in layer.descendants()),
            tuple(link.layer for call in layer.calls for link in call.links),
            (layer.name,),
            layers=sum(any(word in x.kind for word in LAYER_WORDS) for x in layer.descendants()),
        )
        for layer in file.model.inner
        if layer.kind != INPUT
    ]
    return Dataflow(nodes, file.model.inputs, tuple(y.layer for y in file.model.outputs.values()))


def cut_keras(file: KerasFile) -> KerasFile:
    """The part of a file that its options ask for. A layer to start at becomes an input layer."""
    flow, model, options = dataflow_of(file), file.model, file.options
    part = flow.chosen_part(file.path, options)
    layers = {layer.name: layer for layer in model.inner}
    for name in (*options.start_at, *options.stop_at):
        if len(layers[name].calls) > 1:
            raise InputError(
                f"{file.path} calls the layer {name!r} several times, so its name does not say "
                "where to cut. Choose a layer that is called once."
            )
    for name in set(options.start_at) - set(model.inputs):
        if len(_results(file, layers[name])) > 1:
            raise InputError(
                f"{file.path} uses several results of the layer {name!r}, and an input is one "
                "tensor. Start at the layers that read them."
            )
        before = (x for at in flow.part((), [name]).nodes for x in flow.nodes[at].makes)
        if any(_makes_mask(own) for x in before for own in layers[x].descendants()):
            raise InputError(
                f"{file.path}: the result of {name!r} may carry a mask, which an input cannot. "
                "Export the model to ONNX or TFLite, where a mask is a tensor."
            )
    new = {x: _input_layer(model, layers[x]) for x in options.start_at if x not in model.inputs}
    links = [link for name in options.stop_at for link in _results(file, layers[name])]
    outputs = dict(zip(distinct([link.layer for link in links]), links, strict=True))
    layers |= new
    cut = replace(
        model,
        inner=tuple(layers.values()),
        inputs=part.inputs,
        outputs=outputs or model.outputs,
        uncut=model,
    )
    shapes = {name: input_shape_of(layers[name]) for name in part.inputs}
    return replace(file, model=cut, input_shapes=shapes)


def _makes_mask(layer: KerasLayer) -> bool:
    return layer.kind == "Masking" or bool(layer.settings.get("mask_zero"))


def _results(file: KerasFile, layer: KerasLayer) -> list[TensorRef]:
    """The results that the model uses of a layer that it calls once, as its outputs list them."""
    model = file.model
    read = (link for own in model.inner for call in own.calls for link in call.links)
    links = {x.result: x for x in (*read, *model.outputs.values()) if x.layer == layer.name}
    if file.dialect.version >= (3,) and all("output_layers" in x.settings for x in (model, layer)):
        # Only among a model's outputs does Keras 3 count the calls of a Functional from 1.
        return [TensorRef(layer.name, 1, result) for result in sorted(links)]
    return [links[result] for result in sorted(links)] or [TensorRef(layer.name)]


def _input_layer(model: KerasLayer, layer: KerasLayer) -> KerasLayer:
    """An input layer for a layer's result, with what its readers have saved of that tensor."""
    settings = {"dtype": input_dtype(layer), "batch_shape": None}
    for reader in model.inner:
        if [link.layer for call in reader.calls for link in call.links] == [layer.name]:
            built = reader.entry.get("build_config") or {}
            settings["batch_shape"] = built.get("input_shape") or settings["batch_shape"]
    for tensor in _saved_tensors([reader.entry.get("inbound_nodes") for reader in model.inner]):
        if tensor["keras_history"][0] == layer.name:
            dtype = tensor["dtype"] if tensor["dtype"] in WHOLE else settings["dtype"]
            settings = {"dtype": dtype, "batch_shape": tensor["shape"]}
    return KerasLayer(INPUT, layer.name, settings)


def _saved_tensors(nest: Any) -> Iterator[dict[str, Any]]:
    """The shape, the type and the origin of each tensor, as Keras 3 writes them into a call."""
    match nest:
        case {"config": {"keras_history": [str(), *_], "shape": list(), "dtype": str()} as tensor}:
            yield tensor
        case dict() | list():
            for part in nest.values() if isinstance(nest, dict) else nest:
                yield from _saved_tensors(part)
