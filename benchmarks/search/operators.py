"""The operators whose spaces are recorded: some to learn the prior from, and others to test it."""

import math
import random
from dataclasses import dataclass, replace

from tilewright.compiler.workload import Workload
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.frontends.onnx.normalisations import softmax
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.graph.model import Graph
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.layers import Dense
from tilewright.graph.ops.padded import COUNT, Mask, SizeInput
from tilewright.graph.sizes import Size, Symbol
from tilewright.graph.tensor import TensorType

COLD = 48 << 20  # bytes of other weights, as in a model of middling size


@dataclass(frozen=True)
class Operator:
    spec: str  # as for `tune --op`, or "attention" and the arguments of `attention_task`
    threads: int = 2
    passing_bytes: int = COLD
    planar: bool = False  # its image is channels-first, as a model's input usually is
    run_time_weights: bool = False

    def task(self):
        name, *fields = self.spec.split()
        if name == "attention":
            return attention_task(**{k: int(v) for k, v in (x.split("=") for x in fields)})
        (task,) = Workload.of(model_of_op(self.spec)).tasks
        data, weights = task.operands
        data = replace(data, layout=(0, 3, 1, 2)) if self.planar else data
        return replace(task, operands=(data, replace(weights, constant=not self.run_time_weights)))


def attention_task(heads, queries, keys, size, group=1, padded=False):
    """Attention with a bias. Each head of the keys and values serves a `group` of the `heads`."""
    g = Builder("attention")

    def tensor(*shape):
        return g.apply(Input(TensorType(shape, "float32")))

    count = g.apply(SizeInput(COUNT, Size.of(Symbol("keys", 1, keys))))

    def masked(x, axis, value):
        return g.apply(Mask(axis, value), x, count) if padded else x

    own_keys, values = (tensor(heads // group, 1, keys, size) for _ in "kv")
    rows = tensor(heads // group, group, queries, size)
    products = g.apply(Dense(), rows, g.transpose(own_keys, (0, 1, 3, 2)))
    weights = softmax(g, masked(g.math("add", products, tensor(queries, keys)), 3, -math.inf), 3)
    y = g.apply(Dense(), masked(weights, 3, 0), masked(values, 2, 0))
    (task,) = Workload.of(LoadedModel("attention", "", Graph({}, {"y": y}))).tasks
    return task


def conv(size, cin, cout, kernel, stride=1, more="", epilogue="bias,relu", name="conv2d", pad=None):
    pad = kernel // 2 if pad is None else pad
    fields = f"h={size} w={size} cin={cin} cout={cout} kernel={kernel} stride={stride} pad={pad}"
    return " ".join(f"{name} {fields} {more} tail={epilogue}".split())


def deconv(size, cin, cout, kernel, epilogue="bias,relu"):
    return conv(size, cin, cout, kernel, 2, "", epilogue, "conv2d_transpose", (kernel - 1) // 2)


HELD_OUT = {
    "stem_7x7": Operator(conv(224, 3, 64, 7, 2), planar=True),
    "conv_3x3_56": Operator(conv(56, 64, 64, 3)),
    "conv_3x3_14": Operator(conv(14, 256, 256, 3, epilogue="bias,residual,relu")),
    "conv_3x3_strided": Operator(conv(28, 128, 256, 3, 2)),
    "conv_5x5_odd": Operator(conv(17, 37, 53, 5), threads=1, passing_bytes=0),
    "conv_1x1_wide": Operator(conv(7, 512, 2048, 1, epilogue="bias,residual,relu")),
    "conv_1x1_thin": Operator(conv(56, 24, 144, 1, epilogue="bias,relu6"), passing_bytes=14 << 20),
    "depthwise": Operator(conv(28, 192, 192, 3, more="groups=192"), passing_bytes=14 << 20),
    "deconv_4x4": Operator(deconv(16, 128, 64, 4), passing_bytes=14 << 20),
    "deconv_to_rgb": Operator(deconv(32, 64, 3, 4, "bias"), threads=1, passing_bytes=0),
    "dense_tokens": Operator("dense m=128 k=768 n=768 tail=bias"),
    "dense_one_row": Operator("dense m=1 k=2048 n=1000 tail=bias"),
    "dense_odd": Operator("dense m=97 k=389 n=211", threads=1, passing_bytes=0),
    "attention": Operator("dense batch=12 m=128 k=64 n=128", 2, 0, run_time_weights=True),
}

ATTENTION_FOR_THE_PRIOR = {
    "attention_fixed": Operator("attention heads=8 queries=150 keys=150 size=48", 2, 0),
    "attention_padded": Operator(
        "attention heads=8 group=4 queries=48 keys=700 size=64 padded=1", 2, 0
    ),
    "attention_one_query": Operator(
        "attention heads=20 group=4 queries=1 keys=800 size=64 padded=1"
    ),
}

LEAST_MULTIPLIES, MOST_MULTIPLIES = 200_000, 130_000_000


def for_the_prior(count, seed=0):
    """Random operators of every kind, by name. None has the shape of a held-out one."""
    rng, found = random.Random(seed), {}
    unseen = {_shapes(operator.task()) for operator in HELD_OUT.values()}
    while len(found) < count:
        kind = KINDS[len(found) % len(KINDS)]
        operator = kind(rng)
        task = operator.task()
        if LEAST_MULTIPLIES < task.multiplies < MOST_MULTIPLIES and _shapes(task) not in unseen:
            passing = rng.choice([0, 12 << 20, COLD, 2 * COLD])
            if operator.run_time_weights or passing < 2 * task.operands[1].nbytes:
                passing = 0
            threads = rng.choice([1, 2, 2])
            name = f"{len(found):03}_{kind.__name__.lstrip('_')}"
            found[name] = replace(operator, threads=threads, passing_bytes=passing)
    return found


def _shapes(task):
    return tuple(operand.shape for operand in task.operands)


def _between(rng, low, high):
    return round(low * (high / low) ** rng.random())


def _channels(rng, low, high):
    """Mostly a round number."""
    step = rng.choice([1, 8, 16, 32, 32, 64])
    return max(low, round(_between(rng, low, high) / step) * step)


def _tail(rng):
    return rng.choice(["bias", "bias,relu", "bias,relu", "bias,relu6", "bias,residual,relu"])


def _layer(rng, widening=1):
    """As in most networks, a smaller image has more channels."""
    size = _between(rng, 5, 100)
    middle = 2600 // size
    cin, cout = (_channels(rng, middle // 2 // widening + 4, middle * 2 * widening) for _ in "io")
    return size, cin, cout


def _square(rng):
    return Operator(conv(*_layer(rng), rng.choice([3, 3, 3, 3, 5]), epilogue=_tail(rng)))


def _strided(rng):
    return Operator(conv(*_layer(rng), rng.choice([1, 3, 3, 3, 4]), 2, epilogue=_tail(rng)))


def _pointwise(rng):
    return Operator(conv(*_layer(rng, widening=3), 1, epilogue=_tail(rng)))


def _stem(rng):
    shape = _between(rng, 60, 260), rng.choice([1, 3, 3, 4]), _channels(rng, 16, 80)
    return Operator(conv(*shape, rng.choice([3, 5, 7]), rng.choice([1, 2, 2])), planar=True)


def _depthwise(rng):
    size, channels, _ = _layer(rng, widening=3)
    kernel, stride = rng.choice([3, 3, 5]), rng.choice([1, 1, 2])
    return Operator(conv(size, channels, channels, kernel, stride, f"groups={channels}"))


def _transposed(rng):
    size, cin, cout = _layer(rng)
    return Operator(deconv(size // 2 + 1, cin, cout, rng.choice([2, 3, 4, 4]), _tail(rng)))


def _narrow(rng):
    size, cin, cout = _between(rng, 16, 120), _channels(rng, 8, 96), rng.randint(1, 6)
    rows = f"dense m={_between(rng, 8, 900)} k={_channels(rng, 64, 2048)} n={cout}"
    return Operator(rng.choice([conv(size, cin, cout, 3), deconv(size, cin, cout, 4), rows]))


def _dense(rng):
    m, k, n = _between(rng, 8, 600), _channels(rng, 64, 3000), _channels(rng, 64, 3000)
    return Operator(f"dense m={m} k={k} n={n} tail={_tail(rng)}")


def _few_rows(rng):
    m, k, n = rng.choice([1, 1, 1, 2, 4]), _channels(rng, 200, 4000), _channels(rng, 100, 3000)
    return Operator(f"dense m={m} k={k} n={n} tail=bias")


def _batched(rng):
    m, k, n = _between(rng, 16, 256), _channels(rng, 16, 256), _channels(rng, 16, 256)
    return Operator(f"dense batch={rng.randint(2, 16)} m={m} k={k} n={n}", run_time_weights=True)


KINDS = (
    *(_square, _pointwise, _strided, _depthwise, _dense, _square, _transposed, _pointwise),
    *(_stem, _few_rows, _square, _narrow, _batched),
)
