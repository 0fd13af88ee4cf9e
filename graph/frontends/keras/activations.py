"""Keras's activations: as functions that a setting names, and as layers."""

from typing import Any

from tilewright.graph.frontends.keras.config import is_marked_custom, plain
from tilewright.graph.frontends.keras.converter import Kind, LayerScope, counted
from tilewright.graph.frontends.onnx.activations import prelu
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

AS_IN_ONNX: dict[str, tuple[str, dict[str, float]]] = {
    "celu": ("Celu", {}),
    "elu": ("Elu", {}),
    "exponential": ("Exp", {}),
    "gelu": ("Gelu", {}),
    "hard_silu": ("HardSwish", {}),
    "hard_swish": ("HardSwish", {}),
    "hard_tanh": ("Clip", {"min": -1, "max": 1}),
    "leaky_relu": ("LeakyRelu", {"alpha": 0.2}),
    "linear": ("Identity", {}),
    "log_softmax": ("LogSoftmax", {}),
    "mish": ("Mish", {}),
    "relu": ("Relu", {}),
    "relu6": ("Clip", {"min": 0, "max": 6}),
    "selu": ("Selu", {}),
    "sigmoid": ("Sigmoid", {}),
    "silu": ("Swish", {}),
    "softmax": ("Softmax", {}),
    "softplus": ("Softplus", {}),
    "softsign": ("Softsign", {}),
    "swish": ("Swish", {}),
    "tanh": ("Tanh", {}),
}
FUNCTIONS = sorted([*AS_IN_ONNX, "hard_sigmoid"])
KEEP_INTEGERS = ("linear", "relu", "relu6", "hard_tanh")  # the others give floats
IN_TENSORFLOW = (
    "elu",
    "gelu",
    "leaky_relu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "softmax_v2",
    "tanh",
)


def activation_name(setting: Any) -> str:
    match setting:
        case {"class_name": "function", "config": str(name), "module": str(module)} if (
            module.startswith("tensorflow.") and name in IN_TENSORFLOW
        ):
            return name.removesuffix("_v2")
        case {"class_name": "function", "config": name}:
            return f"{name} (custom)"
        case {"class_name": name}:
            return f"{name} (custom)" if is_marked_custom(setting) else str(name)
    return "linear" if setting is None else str(setting)


def is_supported(setting: Any) -> bool:
    """Whether an activation setting is supported. It may be a function or a weightless layer."""
    name = activation_name(setting)
    return name in (_PLAIN_LAYERS if is_layer(setting) else FUNCTIONS)


def is_layer(setting: Any) -> bool:
    return isinstance(setting, dict) and isinstance(setting.get("config"), dict)


def activated(g: LayerScope, x: Node, setting: Any) -> Node:
    name = activation_name(setting)
    if is_layer(setting):
        kind, given = _PLAIN_LAYERS[name], setting["config"]
        settings = {key: plain(given[key]) for key in kind.settings & given.keys()}
        y = kind.convert(g, x if kind.any_type else g.cast(x, "float32"), **settings)
        assert isinstance(y, Node)
        return y
    x = x if name in KEEP_INTEGERS else g.cast(x, "float32")
    if name == "hard_sigmoid":
        return g.onnx("HardSigmoid", x, alpha=0.2 if g.dialect.version < (3,) else 1 / 6)
    twin, attributes = AS_IN_ONNX[name]
    return g.onnx(twin, x, **attributes)


def relu(
    g: LayerScope,
    x: Node,
    *,
    max_value: float | None,
    negative_slope: float = 0,
    threshold: float = 0,
) -> Node:
    if x.dtype != "float32" and negative_slope != 0:
        if max_value is not None or threshold != 0:
            raise Unsupported(f"a slope and a bound on {x.dtype} (cast to float32 first)")
        x = g.cast(x, "float32")
    if threshold != 0:
        below = g.math("mul", g.math("sub", x, float(threshold)), float(negative_slope))
        # With an upper bound, Keras also clips at 0 what passes the threshold.
        above = g.math("max", x, 0) if threshold < 0 and max_value is not None else x
        y = g.math("where", g.math("less", float(threshold), x), above, below)
    else:
        y = prelu(g, x, float(negative_slope)) if negative_slope != 0 else g.math("max", x, 0)
    return y if max_value is None else g.math("min", y, float(max_value))


def leaky_relu(
    g: LayerScope, x: Node, *, alpha: float = 0.3, negative_slope: float | None = None
) -> Node:
    return prelu(g, x, float(alpha if negative_slope is None else negative_slope))


def softmax(g: LayerScope, x: Node, *, axis: int | Shape) -> Node:
    first, *more = [axis] if isinstance(axis, int) else axis
    if more:
        raise Unsupported("several axes")
    return g.onnx("Softmax", x, axis=first)


def learnt_slopes(g: LayerScope, x: Node) -> Node:
    y = prelu(g, x, g.weights[0])
    require(y.shape == x.shape, f"its slopes do not fit the input {list(x.shape)}")
    return y


def elu(g: LayerScope, x: Node, *, alpha: float = 1) -> Node:
    return g.onnx("Elu", x, alpha=float(alpha))


_PLAIN_LAYERS = {
    "ELU": Kind(elu),
    "LeakyReLU": Kind(leaky_relu),
    "ReLU": Kind(relu, any_type=True),
    "Softmax": Kind(softmax, ignored=("robust_masking",)),
    "ThresholdedReLU": Kind(
        lambda g, x, *, theta: relu(g, x, max_value=None, threshold=theta), any_type=True
    ),
}
LAYERS = {
    **_PLAIN_LAYERS,
    "Activation": Kind(lambda g, x: x, always_saved=("activation",), activated=True, any_type=True),
    "PReLU": Kind(
        learnt_slopes, counted(1), ignored=("shared_axes",), always_saved=("shared_axes",)
    ),
}
