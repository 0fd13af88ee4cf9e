"""Models with ONNX Runtime's own operators: a function for each, and a table of its options."""

from functools import partial

import numpy as np
from onnx import TensorProto

from support.nets import Net

BATCH, TOKENS, PAST, HEADS, SIZE = 2, 9, 3, 2, 16
WIDTH = HEADS * SIZE
LOWEST = float(np.finfo(np.float32).min)


def own(n, op_type, *operands, **attributes):
    """Adds a node of ONNX Runtime's domain. An operand that is None is left out."""
    names = ["" if x is None else x for x in operands]
    return getattr(n, op_type)(*names, domain="com.microsoft", **attributes)


def integers(n, values, dtype="int32"):
    return n.input(values=values, dtype=dtype)


def codes(n, *shape, dtype="int8"):
    # ONNX Runtime's products of larger codes saturate on a CPU without VNNI.
    return n.rng.integers(
        -60 if dtype == "int8" else 70, 60 + 120 * (dtype != "int8"), shape
    ).astype(dtype)


def _mask(n, form, keys):
    ends, starts = [keys, keys - 2], [1, 3]
    values = {
        "ends": ends,
        "no keys": [0, keys + 5],
        "ends and starts": ends + starts,
        "cumulative": [*ends, 0, TOKENS, 2 * TOKENS, 0, keys, 2 * keys],
        "by key": n.rng.integers(-1, 3, (BATCH, keys)) | (np.arange(keys) == 0),
        "left padding": np.arange(keys) >= np.c_[starts],
        "by query": n.rng.integers(2, size=(BATCH, TOKENS, keys)) | (np.arange(keys) == 0),
        "one column": [[1], [0]],
    }
    return integers(n, values[form]) if form else None


def attention(mask=None, past=0, bias=None, present=False, **attributes):
    n = Net()
    total = sum(attributes.get("qkv_hidden_sizes", [3 * WIDTH]))
    operands = [n.input(BATCH, TOKENS, 24), n.weights(24, total) * 2, n.weights(total)]
    operands.append(_mask(n, mask, past + TOKENS))
    operands.append(n.input(2, BATCH, HEADS, past, SIZE) if past else None)
    operands.append(n.input(*bias, TOKENS, past + TOKENS) if bias else None)
    count = 2 if past or present else 1
    return n.returning(*own(n, "Attention", *operands, num_heads=HEADS, count=count, **attributes))


def quantised_attention(mask=None, past=0, by_column=False, dtype="int8", **attributes):
    n, columns = Net(), (3 * WIDTH,) * by_column
    x, x_scale, x_zero = n.DynamicQuantizeLinear(n.input(BATCH, TOKENS, 24), count=3)
    scale = np.asarray(n.rng.uniform(0.002, 0.006, columns), np.float32)
    zero = np.asarray(codes(n, *columns, dtype=dtype) // 8 + 110 * (dtype != "int8"), dtype)
    operands = [x, codes(n, 24, 3 * WIDTH, dtype=dtype), n.weights(3 * WIDTH), x_scale, scale]
    operands += [_mask(n, mask, past + TOKENS), x_zero, zero]
    operands += [n.input(2, BATCH, HEADS, past, SIZE)] if past else []
    count = 2 if past else 1
    return n.returning(*own(n, "QAttention", *operands, num_heads=HEADS, count=count, **attributes))


def multi_head(
    keys=TOKENS, mask=None, past=0, bias=None, by_head=False, value_size=SIZE, count=1, **attributes
):
    n, sizes = Net(), (SIZE, value_size)
    shapes = [(HEADS, keys, size) if by_head else (keys, HEADS * size) for size in sizes]
    operands = [n.input(BATCH, TOKENS, WIDTH), *(n.input(BATCH, *shape) for shape in shapes)]
    operands += [n.weights(2 * WIDTH + HEADS * value_size), _mask(n, mask, past + keys)]
    operands.append(n.input(*bias, TOKENS, past + keys) if bias else None)
    operands += [n.input(BATCH, HEADS, past, size) for size in sizes if past]
    made = own(n, "MultiHeadAttention", *operands, num_heads=HEADS, count=count, **attributes)
    n.returning(*made).graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    return n


def rotary_tables(n, pairs, length=32):
    angles = n.rng.uniform(-3, 3, (length, pairs)).astype(np.float32)
    return np.cos(angles), np.sin(angles)


def grouped(
    ends,
    tokens=TOKENS,
    past=0,
    packed=False,
    pairs=0,
    positions=False,
    bias=False,
    sink=False,
    known_total=True,
    **attributes,
):
    """Four heads of queries share two of keys. `ends` has the length of each sequence."""
    n, batch, total = Net(), len(ends), max(ends)
    widths = [4 * WIDTH] if packed else [2 * WIDTH, WIDTH, WIDTH]
    operands = [*(n.input(batch, tokens, width) for width in widths), None, None][:3]
    operands += [n.input(batch, HEADS, past, SIZE) if past else None for _ in range(2)]
    operands.append(integers(n, np.subtract(ends, 1)))
    operands.append(np.int32(total) if known_total else integers(n, [total]))
    operands += rotary_tables(n, pairs) if pairs else [None, None]
    operands.append(
        integers(n, n.rng.integers(20, size=(batch, tokens)), "int64") if positions else None
    )
    operands.append(n.input(batch, 1, tokens, total) if bias else None)
    operands.append(n.weights(2 * HEADS) if sink else None)
    attributes |= {"num_heads": 2 * HEADS, "kv_num_heads": HEADS, "do_rotary": int(pairs > 0)}
    y, *presents = own(n, "GroupQueryAttention", *operands, count=3, **attributes)
    if total == tokens:  # the results of a prompt's padding are not defined
        y = n.Where((np.arange(tokens) < np.c_[ends])[..., None], y, 0.0)
    return n.returning(y, *presents)


def rotary(by_head=False, first=None, pairs=SIZE // 2, **attributes):
    n = Net()
    x = n.input(BATCH, HEADS, TOKENS, SIZE) if by_head else n.input(BATCH, TOKENS, WIDTH)
    positions = n.rng.integers(32, size=(BATCH, TOKENS)) if first is None else [first]
    operands = x, integers(n, positions, "int64"), *rotary_tables(n, pairs)
    return n.returning(own(n, "RotaryEmbedding", *operands, **attributes))


def embedding(segments=True, mask=True, positions=0, quantised=False):
    n = Net()
    ids, kinds, shown = (integers(n, n.rng.integers(k, size=(BATCH, TOKENS))) for k in (11, 2, 3))
    shapes = [(11, WIDTH), (12, WIDTH), (2, WIDTH) if segments else None, (WIDTH,), (WIDTH,)]
    make = partial(codes, n, dtype="uint8") if quantised else n.weights
    operands = [ids, kinds if segments else None, *(shape and make(*shape) for shape in shapes)]
    operands.append(shown if mask else None)
    if quantised:
        operands += [shape and np.float32(n.rng.uniform(0.01, 0.02)) for shape in shapes]
        operands += [shape and make() for shape in shapes]
        return n.returning(*own(n, "QEmbedLayerNormalization", *operands, count=2, epsilon=1e-5))
    operands += [integers(n, n.rng.integers(12, size=(positions, TOKENS)))] if positions else []
    return n.returning(*own(n, "EmbedLayerNormalization", *operands, count=3, epsilon=1e-5))


def skip_norm(op_type, vectors, skip=(BATCH, TOKENS), dtype="float32", **attributes):
    n = Net()
    operands = [n.input(BATCH, TOKENS, WIDTH, dtype=dtype), n.input(*skip, WIDTH, dtype=dtype)]
    operands += [n.weights(WIDTH).astype(dtype) for _ in range(vectors)]
    made = own(n, op_type, *operands, count=4, **attributes)
    return n.returning(*made)


def norm_in_default_domain(op_type, opset, **attributes):
    n = Net(opset)
    shape = (BATCH, TOKENS, WIDTH)
    scale = n.weights(*shape[attributes.get("axis", -1) :])
    return n.returning(*getattr(n, op_type)(n.input(*shape), scale, count=2, **attributes))


def single(op_type, inputs, *weights, **attributes):
    n = Net()
    operands = [n.input(*shape) for shape in inputs] + [n.weights(*shape) for shape in weights]
    return n.returning(own(n, op_type, *operands, **attributes))


def fused_conv(residual=False, **attributes):
    n = Net()
    operands = [n.input(2, 3, 6, 6), n.weights(4, 3, 3, 3), n.weights(4)]
    operands += [n.input(2, 4, 6, 6)] if residual else []
    return n.returning(own(n, "FusedConv", *operands, pads=[1] * 4, **attributes))


def quantised_product(dynamic, by_column=False, zero=True, bias=True):
    n, columns = Net(), (7,) * by_column
    x, w = n.input(BATCH, TOKENS, 24), codes(n, 24, 7)
    scale = np.asarray(n.rng.uniform(0.002, 0.006, columns), np.float32)
    last = [np.int8(codes(n, *columns) // 16) if zero else None, n.weights(7) if bias else None]
    if dynamic:
        return n.returning(own(n, "DynamicQuantizeMatMul", x, w, scale, *last))
    x, x_scale, x_zero = n.DynamicQuantizeLinear(x, count=3)
    return n.returning(own(n, "MatMulIntegerToFloat", x, w, x_scale, scale, x_zero, *last))


def quantised_lstm(direction="forward", by_column=False, dtype="int8", lengths=None, batch=1):
    n, ways, units = Net(), 1 + (direction == "bidirectional"), 8
    operands = [
        n.input(5, batch, 6),
        *(codes(n, ways, k, 4 * units, dtype=dtype) for k in (6, units)),
    ]
    operands += [n.weights(ways, 8 * units), lengths and integers(n, lengths)]
    operands += [n.input(ways, batch, units), n.input(ways, batch, units), None]
    for _ in range(2):
        scale = np.float32(n.rng.uniform(0.004, 0.01, (ways, 4 * units)[: 1 + by_column]))
        operands += [scale, np.full(scale.shape, 121 * (dtype == "uint8"), dtype)]
    settings = {"direction": direction, "hidden_size": units, "count": 3}
    return n.returning(*own(n, "DynamicQuantizeLSTM", *operands, **settings))


def _grid(scale, zero):
    return np.float32(scale), np.uint8(zero)


def quantised_where():
    n = Net()
    x, y = (n.input(*shape, dtype="uint8") for shape in [(3, 8), (8,)])
    operands = [n.input(values=n.rng.integers(2, size=(3, 1)), dtype="bool")]
    operands += [x, *_grid(0.1, 100), y, *_grid(0.07, 130), *_grid(0.09, 120)]
    return n.returning(own(n, "QLinearWhere", *operands))


def channels_last():
    n, grid, window = Net(), _grid(0.05, 120), {"kernel_shape": [2, 2]}
    weights = codes(n, 8, 3, 3, 3), np.float32(0.002), np.int8(0)
    x = n.input(1, 7, 7, 3, dtype="uint8")
    x = own(n, "QLinearConv", x, *grid, *weights, *grid, channels_last=1, pads=[1] * 4)
    largest = own(n, "NhwcMaxPool", x, **window)
    mean = own(n, "QLinearAveragePool", x, *grid, *grid, channels_last=1, **window)
    return n.returning(
        largest, mean, own(n, "QLinearGlobalAveragePool", x, *grid, *grid, channels_last=1)
    )


def encoder(layers=2):
    """A BERT as the transformer optimiser leaves it."""
    n = Net()
    ids, mask = (n.input("batch", "tokens", name=x, dtype="int32") for x in ("ids", "mask"))
    tables = n.weights(11, WIDTH), n.weights(16, WIDTH), None, n.weights(WIDTH), n.weights(WIDTH)
    x, lengths = own(n, "EmbedLayerNormalization", ids, None, *tables, mask, count=2, epsilon=1e-5)
    for layer in range(layers):
        weights = n.weights(WIDTH, 3 * WIDTH) * 4, n.weights(3 * WIDTH)
        y = own(n, "Attention", x, *weights, mask if layer else lengths, num_heads=HEADS)
        y = own(n, "BiasGelu", n.MatMul(y, n.weights(WIDTH, WIDTH)), n.weights(WIDTH))
        x = own(n, "SkipLayerNormalization", y, x, n.weights(WIDTH), n.weights(WIDTH))
    return n.returning(x)


def _grouped_layer(n, x, mask, name):
    """GroupQueryAttention with the arithmetic on the mask that onnxruntime-genai writes."""
    pasts = [n.input("batch", HEADS, "past", SIZE, name=f"past.{name}.{kind}") for kind in "kv"]
    last = n.Cast(n.Sub(n.ReduceSum(mask, np.int64([1])), np.int64([1])), to=TensorProto.INT32)
    total = n.Cast(n.Gather(n.Shape(mask), np.int64(1)), to=TensorProto.INT32)
    operands = [n.MatMul(x, n.weights(WIDTH, 4 * WIDTH)), None, None, *pasts, last, total]
    settings = {"num_heads": 2 * HEADS, "kv_num_heads": HEADS, "do_rotary": 1, "count": 3}
    y, *presents = own(n, "GroupQueryAttention", *operands, *rotary_tables(n, 8), **settings)
    return n.MatMul(y, n.weights(2 * WIDTH, WIDTH)), zip(pasts, presents, strict=True)


def _multi_head_layer(n, x, mask, name):
    pasts = [n.input("batch", HEADS, "past", SIZE, name=f"past.{name}.{kind}") for kind in "kv"]
    q, k, v = (n.MatMul(x, n.weights(WIDTH, WIDTH)) for _ in range(3))
    first, tables = n.Shape(pasts[0], start=2, end=3), rotary_tables(n, 8)
    q, k = (own(n, "RotaryEmbedding", y, first, *tables) for y in (q, k))
    operands = q, k, v, None, n.Cast(mask, to=TensorProto.INT32), None, *pasts
    y, *presents = own(
        n, "MultiHeadAttention", *operands, num_heads=HEADS, unidirectional=1, count=3
    )
    return y, zip(pasts, presents, strict=True)


def _packed_layer(n, x, mask, name):
    past = n.input(2, "batch", HEADS, "past", SIZE, name=f"past.{name}.k")
    weights = n.weights(WIDTH, 3 * WIDTH), n.weights(3 * WIDTH)
    operands = x, *weights, n.Cast(mask, to=TensorProto.INT32), past
    y, present = own(n, "Attention", *operands, num_heads=HEADS, unidirectional=1, count=2)
    return y, [(past, present)]


DECODER_LAYERS = {
    "GroupQueryAttention": _grouped_layer,
    "MultiHeadAttention": _multi_head_layer,
    "Attention": _packed_layer,
}


def decoder(op_type, layers=2):
    """A decoder whose caches `past.*` come back as `present.*`."""
    n, presents = Net(), []
    ids = n.input("batch", "tokens", name="ids", dtype="int64")
    mask = n.input("batch", "total", name="mask", dtype="int64")
    x = total = n.Gather(4 * n.weights(11, WIDTH), ids)
    for layer in range(layers):
        y, caches = DECODER_LAYERS[op_type](n, x, mask, layer)
        presents += [n.Identity(new, output=old.replace("past", "present")) for old, new in caches]
        scale = 1 + n.weights(WIDTH)
        x, *_, total = own(n, "SkipSimplifiedLayerNormalization", y, total, scale, count=4)
    return n.returning(n.MatMul(x, n.weights(WIDTH, 11), output="logits"), *presents)


MASKS = ("ends", "ends and starts", "cumulative", "by key", "by query")
IMAGE = [(BATCH, TOKENS, WIDTH)]
ATTENTION = {
    "Attention": attention,
    **{f"Attention, mask {form}": partial(attention, form) for form in (*MASKS, "one column")},
    "Attention, no keys": partial(attention, "no keys", mask_filter_value=LOWEST),
    "Attention, a weak mask": partial(attention, "ends", mask_filter_value=-1.0, scale=0.4),
    "Attention, causal": partial(attention, unidirectional=1, present=True),
    "Attention, causal with a weak mask": partial(
        attention, "by key", unidirectional=1, mask_filter_value=-1.0
    ),
    "Attention, causal by query": partial(
        attention, "by query", unidirectional=1, mask_filter_value=-1.0
    ),
    "Attention, causal with left padding": partial(
        attention, "left padding", unidirectional=1, mask_filter_value=LOWEST
    ),
    "Attention, past": partial(attention, "by key", PAST, unidirectional=1),
    "Attention, bias": partial(attention, "ends", bias=(1, HEADS)),
    "Attention, bias by batch": partial(attention, bias=(BATCH, HEADS)),
    "Attention, narrow values": partial(attention, qkv_hidden_sizes=[WIDTH, WIDTH, 12]),
    "QAttention": partial(quantised_attention, "ends"),
    "QAttention by column": partial(quantised_attention, by_column=True, dtype="uint8"),
    "QAttention, past": partial(quantised_attention, "by key", PAST, unidirectional=1),
    "MultiHeadAttention": multi_head,
    **{
        f"MultiHeadAttention, mask {form}": partial(multi_head, 5, form)
        for form in ("ends", "cumulative", "by key", "by query")
    },
    "MultiHeadAttention by head": partial(multi_head, 5, by_head=True, scale=0.5),
    "MultiHeadAttention, narrow values": partial(multi_head, value_size=4, bias=(1, HEADS)),
    "MultiHeadAttention, past": partial(
        multi_head, mask="by key", past=PAST, count=3, unidirectional=1
    ),
    "GroupQueryAttention, prompt": partial(grouped, [9, 9]),
    "GroupQueryAttention, padded prompt": partial(grouped, [9, 4], pairs=8, local_window_size=3),
    "GroupQueryAttention, prompt into a buffer": partial(grouped, [9, 6], past=12, pairs=8),
    "GroupQueryAttention, growing": partial(grouped, [13], past=4, packed=True, pairs=8),
    "GroupQueryAttention, buffer": partial(grouped, [12], past=16, bias=True, softcap=1.5),
    "GroupQueryAttention, window": partial(grouped, [13], past=4, local_window_size=5, scale=0.5),
    "GroupQueryAttention, positions": partial(grouped, [13], past=4, pairs=8, positions=True),
    "GroupQueryAttention, positions of a prompt": partial(grouped, [9, 9], pairs=8, positions=True),
    "GroupQueryAttention, not causal": partial(grouped, [9, 5], causal=0),
}
OTHERS = {
    "MultiHeadAttention with its scores": partial(
        multi_head, mask="ends", count=4, mask_filter_value=-3.0
    ),
    "GroupQueryAttention, one token": partial(grouped, [6, 3], 1, 5, pairs=8, rotary_interleaved=1),
    "GroupQueryAttention, one token in a buffer": partial(
        grouped, [4, 7], 1, 12, local_window_size=2
    ),
    "GroupQueryAttention, total of a prompt at run time": partial(
        grouped, [9, 4], known_total=False
    ),
    "GroupQueryAttention, smooth": partial(grouped, [13], past=4, smooth_softmax=1),
    "GroupQueryAttention, sink": partial(grouped, [9, 9], sink=True),
    "RotaryEmbedding": rotary,
    "RotaryEmbedding by head": partial(rotary, by_head=True, interleaved=1),
    "RotaryEmbedding from one position": partial(rotary, first=5),
    "RotaryEmbedding in part": partial(rotary, pairs=2, rotary_embedding_dim=4, num_heads=HEADS),
    "EmbedLayerNormalization": embedding,
    "EmbedLayerNormalization, bare": partial(embedding, segments=False, mask=False),
    "EmbedLayerNormalization, positions": partial(embedding, positions=BATCH),
    "EmbedLayerNormalization, shared positions": partial(embedding, positions=1),
    "QEmbedLayerNormalization": partial(embedding, quantised=True),
    "QEmbedLayerNormalization, bare": partial(embedding, False, False, quantised=True),
    "SkipLayerNormalization": partial(skip_norm, "SkipLayerNormalization", 3, epsilon=0.1),
    "SkipLayerNormalization, bare": partial(skip_norm, "SkipLayerNormalization", 1, [TOKENS]),
    "SkipSimplifiedLayerNormalization": partial(skip_norm, "SkipSimplifiedLayerNormalization", 2),
    "SimplifiedLayerNormalization": partial(
        norm_in_default_domain, "SimplifiedLayerNormalization", 17, axis=1
    ),
    "LayerNormalization before its opset": partial(
        norm_in_default_domain, "LayerNormalization", 12
    ),
    "Gelu": partial(single, "Gelu", IMAGE),
    "BiasGelu": partial(single, "BiasGelu", IMAGE, [WIDTH]),
    "FastGelu": partial(single, "FastGelu", IMAGE),
    "FastGelu with a bias": partial(single, "FastGelu", IMAGE, [WIDTH]),
    "QuickGelu": partial(single, "QuickGelu", IMAGE),
    "QuickGelu as SiLU": partial(single, "QuickGelu", IMAGE, alpha=1.0),
    "FusedMatMul": partial(
        single, "FusedMatMul", [(2, 5, 3), (4, 5)], transA=1, transB=1, alpha=0.3
    ),
    "FusedMatMul with a vector": partial(single, "FusedMatMul", [(5,), (4, 5)], transA=1, transB=1),
    "FusedMatMul by batch": partial(
        single, "FusedMatMul", [(5, 2, 3, 4), (6, 2, 3, 4)], transBatchA=1, transBatchB=1, transB=1
    ),
    "FusedConv": partial(fused_conv, activation="Relu"),
    "FusedConv, Clip": partial(fused_conv, True, activation="Clip", activation_params=[-0.2, 0.7]),
    "FusedConv, HardSigmoid": partial(
        fused_conv, activation="HardSigmoid", activation_params=[0.3, 0.4]
    ),
    "FusedGemm": partial(single, "FusedGemm", [(3, 8)], (5, 8), (5,), transB=1, activation="Tanh"),
    "FusedGemm, LeakyRelu": partial(
        single, "FusedGemm", [(3, 8)], (8, 5), activation="LeakyRelu", activation_alpha=0.3
    ),
    "DynamicQuantizeMatMul": partial(quantised_product, True, by_column=True),
    "DynamicQuantizeMatMul, bare": partial(quantised_product, True, zero=False, bias=False),
    "MatMulIntegerToFloat": partial(quantised_product, False, by_column=True),
    "DynamicQuantizeLSTM": partial(quantised_lstm, "bidirectional", by_column=True),
    "DynamicQuantizeLSTM, unsigned": partial(quantised_lstm, "reverse", dtype="uint8", batch=3),
    "DynamicQuantizeLSTM, short": partial(quantised_lstm, "bidirectional", lengths=[3]),
    "QLinearWhere": quantised_where,
    "quantised and channels-last": channels_last,
}
CASES = ATTENTION | OTHERS
