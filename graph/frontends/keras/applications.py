"""The layers that `keras.applications` defines for its own models.

They are not in `keras.layers`, and users often write classes of the same names. So one counts as
Keras's only where the file shows that it is.
"""

import re
from collections.abc import Sequence

from tilewright.graph.frontends.keras.config import KerasLayer
from tilewright.graph.frontends.keras.converter import Kind, LayerScope, counted
from tilewright.graph.model import Node
from tilewright.graph.tensor import require

_CONVNEXT_BLOCK = r".+_stage_\d+_block_\d+"
# For each, the name that its model gives the layer that makes its last operand.
_SOURCES = {
    "CustomScaleLayer": r"block(35|17|8)_\d+_conv",
    "LayerScale": rf"{_CONVNEXT_BLOCK}_pointwise_conv_2",
    "StochasticDepth": rf"{_CONVNEXT_BLOCK}_(layer_scale|pointwise_conv_2)",
}


def is_namesake(layer: KerasLayer) -> bool:
    """Whether a layer has the name of one of these, and no sign that it comes from Keras.

    A `.keras` file names its module. In an `.h5`, it must stand where Keras's model has it.
    """
    if layer.kind not in _SOURCES:
        return False
    if "module" in layer.entry:
        return "applications" not in str(layer.entry["module"]).split(".")
    sources = [link.layer for call in layer.calls for link in call.links[-1:]]
    return not (sources and all(re.fullmatch(_SOURCES[layer.kind], name) for name in sources))


def layer_scale(g: LayerScope, x: Node, *, projection_dim: int) -> Node:
    (gamma,) = g.weights
    require(gamma.shape == (projection_dim,), f"its weights are not {projection_dim} values")
    return g.math("mul", x, gamma)


def scaled_residual(g: LayerScope, pair: Sequence[Node], *, scale: float) -> Node:
    x, residual = pair
    return g.math("add", x, g.math("mul", residual, scale))


_ONLY_THEIRS = "Only as `keras.applications` has it"
LAYERS = {
    "CustomScaleLayer": Kind(scaled_residual, limits=_ONLY_THEIRS),
    "LayerScale": Kind(
        layer_scale,
        counted(1),
        ignored=("init_values",),
        always_saved=("init_values",),
        limits=_ONLY_THEIRS,
    ),
    "StochasticDepth": Kind(
        lambda g, x: x,
        ignored=("drop_path_rate",),
        always_saved=("drop_path_rate",),
        limits=_ONLY_THEIRS,
    ),
}
