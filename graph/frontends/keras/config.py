"""A model's JSON, in the dialects of Keras 2.1 to 3, as one tree of layers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.graph.frontends.common.diagnostics import distinct

MODEL, INPUT = "Model", "InputLayer"  # kinds
CONSTANT = "_CONSTANT_VALUE"  # Keras 2 writes it in place of a layer's name
FIRST = ("inputs", "query", "sequences", "x")  # what layers call their first argument
OPERATION_PREFIXES = ("ops.", "tf.")  # of the kinds that are no layers


@dataclass(frozen=True)
class TensorRef:
    """One result of one call of a layer."""

    layer: str
    call: int = 0
    result: int = 0


@dataclass(frozen=True)
class LayerCall:
    """The arguments of one call of a layer.

    A `TensorRef` may stand anywhere in them, also within lists.
    """

    arguments: list[Any]
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def links(self) -> list[TensorRef]:
        return [x for x in leaves([self.arguments, self.keywords]) if isinstance(x, TensorRef)]


@dataclass(frozen=True, eq=False)
class KerasLayer:
    """A layer, an operation or a whole model, as parsed from the file's JSON."""

    kind: str
    name: str
    settings: Mapping[str, Any]
    entry: Mapping[str, Any] = field(default_factory=dict)  # as the file has it
    calls: tuple[LayerCall, ...] = ()
    inner: tuple["KerasLayer", ...] = ()  # of a model, or a wrapper
    inputs: tuple[str, ...] = ()  # of a model
    outputs: Mapping[str, TensorRef] = field(default_factory=dict)
    uncut: "KerasLayer | None" = None  # the model that it is a part of, if it was cut

    @property
    def is_operation(self) -> bool:
        return self.kind.startswith(OPERATION_PREFIXES)

    def descendants(self) -> Iterator["KerasLayer"]:
        """Yields this layer, and recursively the inner layers that it needs."""
        yield self
        for layer in self.needed:
            yield from layer.descendants()

    @cached_property
    def needed(self) -> tuple["KerasLayer", ...]:
        """The inner layers that its results depend on. Others may serve a loss."""
        if self.kind != MODEL:
            return self.inner
        by_name = {layer.name: layer for layer in self.inner}
        reached, waiting = set(), {link.layer for link in self.outputs.values()}
        while waiting:
            reached.add(name := waiting.pop())
            calls = by_name[name].calls if name in by_name else ()
            waiting |= {link.layer for call in calls for link in call.links} - reached
        return tuple(layer for layer in self.inner if layer.name in reached)


def leaves(nest: Any) -> list[Any]:
    """Flattens nested lists and dicts in Keras's order, in which dicts go by sorted key."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    return [x for part in nest for x in leaves(part)] if isinstance(nest, list) else [nest]


def parse_layer(entry: Mapping[str, Any]) -> KerasLayer:
    kind, settings = str(entry["class_name"]), entry["config"]
    if isinstance(settings, list):  # a Sequential, before Keras 2.2.3
        settings = {"layers": settings}
    settings = dict(settings)
    name = str(entry.get("name") or settings.get("name") or kind.lower())
    layer = KerasLayer(
        kind, name, settings, entry, tuple(map(_call, entry.get("inbound_nodes", ())))
    )
    if is_marked_custom(entry):
        return replace(layer, kind=f"{kind} (custom)")
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        return replace(layer, kind=f"tf.{settings['function']}")
    if kind == "Sequential":
        return _sequential(layer)
    if kind in (MODEL, "Functional"):
        return _functional(layer)
    if _is_operation(entry):
        return replace(layer, kind=f"ops.{kind}")
    if kind == "TimeDistributed":
        return replace(layer, inner=(parse_layer(settings["layer"]),))
    if kind == "Bidirectional":
        forward = parse_layer(settings["layer"])
        turned = {**forward.settings, "go_backwards": not forward.settings.get("go_backwards")}
        given = settings.get("backward_layer")
        backward = parse_layer(given) if given else replace(forward, settings=turned)
        return replace(layer, inner=(forward, backward))
    return layer


def is_marked_custom(entry: Mapping[str, Any]) -> bool:
    """Whether the module or the registered name of a saved class says that it is not Keras's."""
    package = str(entry.get("module", "keras")).partition(".")[0]
    registered = entry.get("registered_name") not in (None, entry["class_name"])
    return registered or package not in ("keras", "tf_keras")


def _is_operation(entry: Mapping[str, Any]) -> bool:
    """Whether a saved entry is one of `keras.ops`, and not a layer.

    Some operations have a layer's name, and an `.h5` does not say which it is.
    """
    if "module" in entry:
        return ".ops." in entry["module"]
    in_keras_3 = any("args" in node for node in entry.get("inbound_nodes", ()))
    # Every layer but the spatial dropouts saves whether it is trainable.
    is_layer = "trainable" in entry["config"] or entry["class_name"].startswith("SpatialDropout")
    return in_keras_3 and not is_layer


def declared_shape(layer: KerasLayer) -> Any:
    return layer.settings.get("batch_shape") or layer.settings.get("batch_input_shape")


def _sequential(model: KerasLayer) -> KerasLayer:
    chain = list(map(parse_layer, model.settings["layers"]))
    if chain[0].kind != INPUT:
        first = next(x for x in chain[0].descendants() if x.kind != MODEL)
        built = model.entry.get("build_config") or {}
        shape = model.settings.get("build_input_shape") or built.get("input_shape")
        settings = {"batch_shape": shape}
        if declared_shape(first):
            settings = {"batch_shape": declared_shape(first), "dtype": first.settings.get("dtype")}
        chain.insert(0, KerasLayer(INPUT, f"{chain[0].name}_input", settings))
    for at in range(1, len(chain)):
        chain[at] = replace(chain[at], calls=(LayerCall([TensorRef(chain[at - 1].name)]),))
    ends = {"inputs": (chain[0].name,), "outputs": {chain[-1].name: TensorRef(chain[-1].name)}}
    return replace(model, kind=MODEL, inner=tuple(chain), **ends)  # type: ignore[arg-type]


def _functional(model: KerasLayer) -> KerasLayer:
    inner = list(map(parse_layer, model.settings["layers"]))
    inputs, outputs = (_decoded(model.settings[key]) for key in ("input_layers", "output_layers"))
    links = leaves(outputs)
    keyed = isinstance(outputs, dict) and len(outputs) == len(links)
    names = sorted(outputs) if keyed else distinct([link.layer for link in links])
    return replace(
        model,
        kind=MODEL,
        inner=tuple(inner),
        inputs=tuple(link.layer for link in leaves(inputs)),
        outputs=dict(zip(names, links, strict=True)),
    )


def _call(node: Any) -> LayerCall:
    if isinstance(node, dict) and "args" in node:  # Keras 3
        arguments, named = list(_decoded(node["args"])), dict(_decoded(node["kwargs"]))
        return LayerCall([named.pop(name) for name in FIRST if name in named] + arguments, named)
    keywords: dict[str, Any] = {}

    def first_argument(nest: Any) -> Any:
        """Decodes a Keras 2 call's first argument, and collects its keywords.

        Keras 2 repeats the other arguments behind each tensor of the first.
        """
        if isinstance(nest, dict):
            return {key: first_argument(part) for key, part in nest.items()}
        if not isinstance(nest[0], str):
            return list(map(first_argument, nest))
        keywords.update(_decoded(nest[3]) if len(nest) > 3 else {})
        return _decoded(nest[2] if nest[0] == CONSTANT else nest[:3])

    first = first_argument(node)
    return LayerCall([first[0] if isinstance(first, list) and len(first) == 1 else first], keywords)


def _decoded(nest: Any) -> Any:
    match nest:
        case [str(layer), int(call), int(result)]:
            return TensorRef(layer, call, result)
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return _decoded(history)
        case {"class_name": "__tuple__"}:
            return _decoded(plain(nest))
        case {"class_name": "__numpy__" | "__tensor__"}:
            return plain(nest)
        case dict():
            return {key: _decoded(part) for key, part in nest.items()}
        case list():
            return list(map(_decoded, nest))
    return nest


def plain(setting: Any) -> Any:
    """A setting without the wrappers in which Keras's JSON keeps tuples and arrays."""
    match setting:
        case {"class_name": "__tuple__", "config": {"value": items}}:
            return plain(items)
        case {"class_name": "__tuple__", "items": items} | {"type": "ndarray", "value": items}:
            return plain(items)
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": value} as saved}:
            dtype = saved.get("dtype")
            return np.asarray(value, "float32" if dtype == "bfloat16" else dtype)
        case list():
            return list(map(plain, setting))
    return setting
