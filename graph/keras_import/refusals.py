"""What rules a Keras layer out, whatever it is given. No setting can be dropped by mistake."""

from collections.abc import Iterator
from typing import Any

from tilewright.graph.keras_import.activations import activation_name, is_supported
from tilewright.graph.keras_import.catalogue import LAYERS
from tilewright.graph.keras_import.config import MODEL, Layer, Link

# These concern training or bookkeeping, or say what the weights show anyway.
ENDINGS = ("_initializer", "_regularizer", "_constraint")
IGNORED = {"name", "trainable", "dtype", "autocast", "seed", "batch_input_shape", "function"}
IGNORED |= {"use_bias", "units", "filters", "kernel_size", "dropout", "recurrent_dropout"}
TYPES = ("float32", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")  # all run as float32


def problems(layer: Layer) -> Iterator[str]:
    kind = LAYERS.get(layer.kind)
    if kind is None and layer.kind != MODEL:
        yield f"the layer {layer.kind}"
        return
    keywords = [pair for call in layer.calls for pair in call.keywords.items()]
    if any(name == "training" and _is_on(value) for name, value in keywords):
        yield f"{layer.kind} with training=True"
    if kind is None or kind.ignored is None:
        return
    if kind.trained(layer.settings) and type_name(layer) not in TYPES:
        yield f"{layer.kind} with the type {type_name(layer)}"
    known = {*IGNORED, *kind.ignored, *kind.settings, "training"}
    known |= {*["data_format"] * kind.images, *["activation"] * kind.activated}
    for name, value in (*layer.settings.items(), *keywords):
        if name in ("activation", "recurrent_activation") and not is_supported(value):
            yield f"the activation {activation_name(value)}"
        elif name not in known and not name.endswith(ENDINGS) and _is_on(value):
            yield f"{layer.kind} with {name}" + f"={value}" * isinstance(value, str | int | float)


def type_name(layer: Layer) -> str:
    match layer.settings.get("dtype"):
        case {"config": {"mode": str(mode), "source_name": str(source)}}:
            return f"{mode}_from_{source}"
        case {"config": {"name": str(name)}} | str(name):
            return name
    return "float32"


def _is_on(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_on, value))
    return isinstance(value, Link) or not (
        value is None or (isinstance(value, int | float | dict) and not value)
    )
