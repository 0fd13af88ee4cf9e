"""Finds what is unsupported about a Keras layer, whatever its operands are.

A setting that is not known is refused, so none can be dropped by mistake.
"""

from collections.abc import Iterator
from typing import Any

from tilewright.graph.frontends.keras.activations import activation_name, is_layer, is_supported
from tilewright.graph.frontends.keras.catalogue import LAYERS
from tilewright.graph.frontends.keras.config import MODEL, KerasLayer
from tilewright.graph.frontends.keras.converter import NO_WEIGHTS, Kind
from tilewright.graph.frontends.keras.custom import is_built_in, signs_of_custom_layer
from tilewright.graph.frontends.keras.dialect import Dialect
from tilewright.graph.frontends.keras.dtypes import FLOATS, WHOLE, compute_dtype, policy_name

# Any layer may have these settings, and one with weights those that have these endings.
COMMON = (
    *("name", "trainable", "dtype", "dynamic", "activity_regularizer"),
    *("input_shape", "batch_input_shape"),
)
ENDINGS = ("_initializer", "_regularizer", "_constraint")
# Features of built-in layers that are supported only while they are off.
SWITCHES = (
    *("adjustment", "antialias", "crop_to_aspect_ratio", "lora_alpha", "lora_rank", "mask_zero"),
    *("num_constants", "pad_to_aspect_ratio", "quantization_config", "renorm", "renorm_clipping"),
    *("rms_scaling", "sliding_window", "sparse", "stateful", "time_major", "use_gate"),
)
WEIGHT_POLICIES = (None, "float32", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")


def problems(layer: KerasLayer, dialect: Dialect) -> Iterator[str]:
    """All that is unsupported about a layer, each as a phrase for the list of refusals."""
    kind = LAYERS.get(layer.kind)
    if kind is None and layer.kind != MODEL:
        yield f"the layer {layer.kind}"
        return
    keywords = [pair for call in layer.calls for pair in call.keywords.items()]
    if any(name == "training" and _is_on(value) for name, value in keywords):
        yield f"{layer.kind} with training=True"
    if kind is None or kind.ignored is None:
        return
    unknown = [name for name in layer.settings if not _is_known(name, layer, kind)]
    if sign := next(signs_of_custom_layer(layer, kind, unknown, dialect), None):
        yield f"a custom layer named {layer.kind} ({sign})"
        return
    if not _has_supported_policy(layer, kind, dialect):
        yield f"{layer.kind} with the type {policy_name(layer)}"
    if layer.kind == "TimeDistributed" and dialect.version >= (3,):
        # Keras 3 bypasses the automatic cast of the layer within, but not one of its own.
        (inner,) = layer.inner
        if compute_dtype(inner) in WHOLE:
            yield f"TimeDistributed around a layer with the type {policy_name(inner)}"
    if dialect.backend == "theano" and _differs_on_theano(layer, kind):
        yield f"{layer.kind} on Theano (load and save it with the TensorFlow backend)"
    for name, value in layer.settings.items():
        if (name in unknown and _is_given(value)) or (name in SWITCHES and _is_on(value)):
            yield _with_setting(layer, name, value)
        elif name in ("activation", "recurrent_activation"):
            yield from _activation_problems(value, dialect)
    for name, value in keywords:
        if name not in (*kind.settings, "training", "name") and _is_given(value):
            yield _with_setting(layer, name, value)


def _is_known(name: str, layer: KerasLayer, kind: Kind) -> bool:
    """Whether the built-in layer may have a setting of this name."""
    if name == "autocast":  # Keras 3 writes its default, True, only for a class of the user's
        return layer.settings[name] is False
    return (
        name in (*COMMON, *SWITCHES, *kind.settings, *(kind.ignored or ()))
        or (name == "data_format" and kind.images)
        or (name == "activation" and kind.activated)
        or (name.endswith(ENDINGS) and kind.trained is not NO_WEIGHTS)
    )


def _has_supported_policy(layer: KerasLayer, kind: Kind, dialect: Dialect) -> bool:
    if layer.is_operation:
        return True  # it follows its operands
    if kind.trained(layer.settings):
        return policy_name(layer) in WEIGHT_POLICIES
    if (dtype := compute_dtype(layer)) in WHOLE:
        return kind.any_type or not kind.casts(dialect.version)
    return dtype in (None, *FLOATS)


def _differs_on_theano(layer: KerasLayer, kind: Kind) -> bool:
    """Whether the layer computes something else on the Theano backend.

    Theano mirrors a convolution's kernel, and pads and interpolates in its own way.
    """
    return kind.images and (
        kind.trained is not NO_WEIGHTS
        or layer.settings.get("padding") == "same"
        or layer.settings.get("interpolation") == "bilinear"
    )


def _activation_problems(setting: Any, dialect: Dialect) -> Iterator[str]:
    name = activation_name(setting)
    if not is_supported(setting):
        yield f"the activation {name}"
    elif is_layer(setting):
        layer = KerasLayer(name, name, setting["config"], setting)
        yield from problems(layer, dialect)
        if dialect.version >= (3,) and compute_dtype(layer) in WHOLE:
            yield f"the activation {name} with the type {policy_name(layer)}"
    elif isinstance(setting, str) and not is_built_in(name, dialect):
        yield f"a custom activation named {name} (Keras {dialect.name} had no built-in one)"


def _with_setting(layer: KerasLayer, name: str, value: Any) -> str:
    return f"{layer.kind} with {name}" + f"={value}" * isinstance(value, str | int | float)


def _is_given(value: Any) -> bool:
    """Whether a setting of unknown meaning may have an effect. A 0 may, as in `initial=0`."""
    if isinstance(value, list) and value:
        return any(map(_is_given, value))  # a layer with several inputs has a mask for each
    return value is not None and value is not False


def _is_on(value: Any) -> bool:
    """Whether a switch is on. Python, and so Keras, also takes a 0 for off."""
    return bool(value) if isinstance(value, int | float | dict) else _is_given(value)
