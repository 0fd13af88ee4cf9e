"""A small seeded text-to-speech model with the patterns of VITS, as PyTorch exports them."""

import numpy as np

from support.nets import Net

WIDTH, HEADS, WINDOW, SYMBOLS = 32, 2, 4, 20
END = 2**62


def ints(*values):
    return np.array(values, np.int64)


def joined(n, *sizes):
    return n.Concat(*(ints(x) if isinstance(x, int) else x for x in sizes), axis=0)


def conv(n, x, inputs, outputs, kernel=1, dilation=1):
    attributes = {"pads": [kernel // 2 * dilation] * 2, "dilations": [dilation]}
    return n.Conv(x, n.weights(outputs, inputs, kernel), n.weights(outputs) / 4, **attributes)


def relative_attention(n, x):
    """Attention whose scores and values have terms for the distance between two phonemes."""
    t = n.Shape(x, start=2)
    twice = n.Mul(t, ints(2))
    less, distances, margin = n.Sub(t, ints(1)), n.Sub(twice, ints(1)), n.Sub(t, ints(WINDOW + 1))

    def padded(y, rank, before, after):
        return n.Pad(y, joined(n, *[0] * (rank - 1), before, *[0] * (rank - 1), after))

    def reshaped(y, *sizes):
        return n.Reshape(y, joined(n, 1, HEADS, *sizes))

    def table():  # the margin is negative for a short text
        rows = n.weights(2 * WINDOW + 1, WIDTH // HEADS)
        return n.Pad(rows, joined(n, margin, 0, margin, 0))

    q, k, v = (reshaped(conv(n, x, WIDTH, WIDTH), WIDTH // HEADS, t) for _ in "qkv")
    q, v = (n.Transpose(y, perm=[0, 1, 3, 2]) for y in (n.Div(q, 4.0), v))
    skewed = padded(n.MatMul(q, n.Transpose(table())), 4, 0, 1)
    skewed = padded(reshaped(skewed, n.Mul(twice, t)), 3, 0, less)
    skewed = reshaped(skewed, n.Add(t, ints(1)), distances)
    skewed = n.Slice(skewed, joined(n, 0, less), joined(n, t, END), ints(2, 3))
    weights = n.Softmax(n.Add(n.MatMul(q, k), skewed))
    skewed = padded(reshaped(padded(weights, 4, 0, less), n.Mul(t, distances)), 3, t, 0)
    skewed = n.Slice(reshaped(skewed, t, twice), ints(1), ints(END), ints(3))
    y = n.Add(n.MatMul(weights, v), n.MatMul(skewed, table()))
    return n.Reshape(n.Transpose(y, perm=[0, 1, 3, 2]), joined(n, 1, WIDTH, t))


def repeated_by_duration(n, x, durations):
    """Each phoneme's vector once for each of its frames, by a product with a path of ones."""
    frames = n.Cast(n.ReduceSum(durations, keepdims=0), to=7)
    times = n.Cast(n.Range(np.int64(0), frames, np.int64(1)), to=1)
    ends = n.Transpose(n.CumSum(durations, np.int64(-1)), perm=[0, 2, 1])
    begun = n.Cast(n.Less(times, ends), to=1)
    earlier = n.Slice(n.Pad(begun, ints(0, 1, 0, 0, 0, 0)), ints(0), ints(-1), ints(1))
    return n.MatMul(x, n.Sub(begun, earlier))


def vocoder(n, x):
    x = n.LeakyRelu(conv(n, x, WIDTH, WIDTH, 7), alpha=0.1)
    x = n.ConvTranspose(x, n.weights(WIDTH, 16, 16), strides=[8], pads=[4, 4])
    blocks = [
        n.Add(conv(n, n.LeakyRelu(x, alpha=0.1), 16, 16, kernel, dilation), x)
        for kernel, dilation in ((3, 1), (7, 3))
    ]
    return n.Tanh(conv(n, n.LeakyRelu(n.Add(*blocks)), 16, 1, 7), output="audio")


def small_voice():
    """It takes `ids` [1, phonemes] and the scale of its `noise`, and gives 8 samples a frame."""
    n = Net()
    ids, noise = n.input(1, "phonemes", name="ids", dtype="int64"), n.input(1, name="noise")
    x = n.Transpose(n.Gather(4 * n.weights(SYMBOLS, WIDTH), ids), perm=[0, 2, 1])
    x = n.Add(x, relative_attention(n, x))
    wide = n.Conv(n.Pad(x, ints(0, 0, 1, 0, 0, 1)), n.weights(2 * WIDTH, WIDTH, 3))
    x = n.Add(x, conv(n, n.Relu(wide), 2 * WIDTH, WIDTH))
    z = repeated_by_duration(n, x, n.Ceil(n.Exp(conv(n, x, WIDTH, 1))))
    z = n.Add(z, n.Mul(n.RandomNormalLike(z), noise))
    first, second = n.Split(conv(n, z, WIDTH, 2 * WIDTH, 5), axis=1, count=2)
    return n.returning(vocoder(n, n.Add(z, n.Mul(n.Tanh(first), n.Sigmoid(second)))))
