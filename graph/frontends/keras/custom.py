"""Tells the user's own layers and activations from the built-in ones whose names they have.

A `.keras` file names each layer's module. An `.h5` mostly does not, and most versions save an
activation by its name alone. The version of Keras and a layer's settings may still tell them apart.
"""

from collections.abc import Iterator

from tilewright.graph.frontends.keras.applications import is_namesake
from tilewright.graph.frontends.keras.config import KerasLayer
from tilewright.graph.frontends.keras.converter import Kind
from tilewright.graph.frontends.keras.dialect import Dialect, Version

_AUGMENTATIONS = "RandomContrast RandomFlip RandomRotation RandomTranslation RandomZoom"

# The layers and activations that each version added. All the others are in Keras 2.1.0.
ADDED: dict[Version, str] = {
    (2, 1, 3): "SeparableConv1D Softmax",
    (2, 2): "ReLU",
    (2, 2, 3): "exponential",
    (2, 4): "Conv1DTranspose LayerNormalization MultiHeadAttention Normalization Rescaling "
    f"Resizing {_AUGMENTATIONS} gelu swish",
    (2, 6): "leaky_relu log_softmax relu6 silu",
    (2, 7): "DepthwiseConv1D",
    (2, 9): "RandomBrightness UnitNormalization",
    (2, 11): "GroupNormalization",
    (2, 12): "Identity",
    (2, 13): "mish",
    (3, 0, 1): "hard_silu hard_swish",
    (3, 7): "celu hard_tanh",
}
# TensorFlow's copy of Keras had these under an earlier version number.
ADDED_TO_TF_KERAS: dict[Version, str] = {
    (2, 1, 2): "SeparableConv1D Softmax",
    (2, 1, 6): "ReLU exponential",
    (2, 2, 4): "LayerNormalization Normalization Resizing",
    (2, 3): f"Rescaling {_AUGMENTATIONS} swish",
}
NEWEST_KNOWN: Version = (3, 16)  # a later Keras may write settings that are not listed here


def is_built_in(name: str, dialect: Dialect) -> bool:
    """Whether that Keras already had the supported layer or activation of this name."""
    if name == "relu6" and dialect.version < (2, 2, 1):
        return True  # it came with Keras's own MobileNet
    tables = (ADDED, ADDED_TO_TF_KERAS) if dialect.is_tf_keras else (ADDED,)
    since = [first for table in tables for first, names in table.items() if name in names.split()]
    return dialect.version >= min(since, default=())


def signs_of_custom_layer(
    layer: KerasLayer, kind: Kind, unknown_settings: list[str], dialect: Dialect
) -> Iterator[str]:
    """The reasons why a layer cannot be the built-in one of its name."""
    if is_namesake(layer):
        yield "it is not the one in a model of keras.applications"
    if "module" in layer.entry or not layer.entry or layer.is_operation:
        return  # a module settles it, and an operation's settings are its arguments
    if not is_built_in(layer.kind, dialect):
        yield f"Keras {dialect.name} had no built-in one"
    required = kind.required
    if layer.kind == "LeakyReLU":
        required = {"alpha" if dialect.version < (3,) else "negative_slope"}
    for name in sorted(required - layer.settings.keys()):
        yield f"the built-in one has the setting {name}"
    if dialect.version[:2] <= NEWEST_KNOWN:
        for name in unknown_settings:
            yield f"the built-in one has no setting {name}"
