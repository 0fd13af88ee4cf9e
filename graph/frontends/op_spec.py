"""One operator written as text, such as `dense m=128 k=768 n=3072`."""

import hashlib
from collections.abc import Mapping

import numpy as np

from tilewright.errors import InputError, suggestion
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.layers import Conv, ConvTranspose, Dense, WindowAxis
from tilewright.graph.tensor import Shape, ShapeError, TensorType, require

_CONV = {"h": None, "w": None, "cin": None, "cout": None, "kernel": None, "batch": "1"}
_CONV |= {"stride": "1", "pad": "0", "dilation": "1", "groups": "1", "tail": ""}
# Each operator's fields and their defaults. None marks a field that must be given.
FIELDS: Mapping[str, Mapping[str, str | None]] = {
    "dense": {"m": None, "k": None, "n": None, "batch": "1", "tail": ""},
    "conv2d": _CONV,
    "conv2d_transpose": {**_CONV, "output_padding": "0"},
    "conv3d": {"d": None, **_CONV},
    "conv3d_transpose": {"d": None, **_CONV, "output_padding": "0"},
}
TAILS = ("bias", "residual", "relu", "relu6")


def model_of_op(spec: str) -> LoadedModel:
    """A model that holds just the operator, with constant weights."""
    name, *words = spec.split() or [""]
    if name not in FIELDS:
        raise InputError(
            f"There is no operator {name!r}.{suggestion(name, FIELDS)} "
            f'Use one of {", ".join(FIELDS)}, as in --op "dense m=128 k=768 n=3072".'
        )
    try:
        graph = _graph(name, _fields(name, words))
    except ShapeError as error:
        usage = " ".join(f"{k}=" if v is None else f"[{k}=]" for k, v in FIELDS[name].items())
        raise InputError(f"Cannot use --op {spec!r}: {error}. Write: {name} {usage}") from None
    text = " ".join([name, *sorted(words)])
    return LoadedModel(text, hashlib.sha256(text.encode()).hexdigest(), graph)


def _fields(name: str, words: list[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for word in words:
        key, _, value = word.partition("=")
        require(key in FIELDS[name], f"it has no field {key!r}")
        require(key not in given, f"{key} is given twice")
        given[key] = value
    fields = {**FIELDS[name], **given}
    missing = [key for key, value in fields.items() if value is None]
    require(not missing, f"it lacks {', '.join(missing)}")
    return {key: value or "" for key, value in fields.items()}


def _graph(name: str, fields: Mapping[str, str]) -> Graph:
    g = Builder(name)
    inputs: dict[str, Node] = {}

    def sizes(key: str, count: int, least: int = 1) -> Shape:
        parts = fields.get(key, "0").split("x")
        valid = len(parts) in (1, count) and all(p.isdecimal() and int(p) >= least for p in parts)
        each = f" or {'x'.join('ABC'[:count])}" * (count > 1)
        require(valid, f"{key} must be a whole number from {least} up" + each)
        return tuple(map(int, parts)) * (count // len(parts))

    def variable(key: str, *shape: int) -> Node:
        inputs[key] = g.apply(Input(TensorType(shape, "float32")))
        return inputs[key]

    def weights(*shape: int) -> Node:
        g.check_size(shape)
        return g.constant(np.broadcast_to(np.float32(1), shape))

    if name == "dense":
        (m,), (k,), (n,), batch = (sizes(key, 1) for key in ("m", "k", "n", "batch"))
        batch = () if batch == (1,) else batch
        y = g.apply(Dense(), variable("x", *batch, m, k), weights(*batch, k, n))
    else:
        keys = ("batch", "cin", "cout", "groups")
        (n,), (cin,), (cout,), (groups,) = (sizes(key, 1) for key in keys)
        require(cin % groups == cout % groups == 0, "groups must divide cin and cout")
        rank = len(size := [sizes(key, 1)[0] for key in "dhw" if key in fields])
        kernel, stride, dilation = (sizes(key, rank) for key in ("kernel", "stride", "dilation"))
        before, extras = sizes("pad", rank, 0), sizes("output_padding", rank, 0)
        after = [pad - extra for pad, extra in zip(before, extras, strict=True)]
        window = tuple(map(WindowAxis, kernel, stride, dilation, before, after))
        x = variable("x", n, *size, cin)
        if not name.endswith("transpose"):
            y = g.apply(Conv(window, groups), x, weights(cout, cin // groups, *kernel))
        else:
            y = g.apply(ConvTranspose(window, groups), x, weights(cin, cout // groups, *kernel))

    for step in filter(None, fields["tail"].split(",")):
        require(step in TAILS, f"tail is a list from {', '.join(TAILS)}, joined by commas")
        if step == "bias":
            y = g.math("add", y, weights(y.shape[-1]))
        elif step == "residual":
            y = g.math("add", y, variable(f"residual{len(inputs)}", *y.shape))
        else:
            y = g.math("max", y, 0)
            y = g.math("min", y, 6) if step == "relu6" else y
    return Graph(inputs, {"y": y})
