"""Small networks of the kinds that people deploy, with seeded weights."""

import numpy as np

from support.cases import tflite as lite
from support.nets import Net


def keywords(dtype):
    """A TFLite keyword spotter."""
    m = lite.Lite(dtype)
    x = lite.conv(m, m.input(1, 12, 6, 1), 1, 8, (4, 3), lite.SAME, (2, 2))
    w = m.weights(1, 3, 3, 8, axis=3)
    x = m.DEPTHWISE_CONV_2D(x, w, m.bias(8, x, w), depth_multiplier=1, **lite.window(lite.SAME))
    x = lite.conv(m, x, 8, 12, (1, 1), lite.SAME, fused_activation_function=1)
    x = m.AVERAGE_POOL_2D(
        x, grid=x, filter_height=3, filter_width=3, **lite.window(lite.VALID, (3, 3))
    )
    w = m.weights(5, 24)
    return m.returning(m.FULLY_CONNECTED(x, w, m.bias(5, x, w)))


def encoder():
    """Two transformer blocks with token embeddings and a padding mask."""
    n, (tokens, width, heads) = Net(), (11, 24, 3)

    def dense(x, inputs, outputs):
        return n.Add(n.MatMul(x, n.weights(inputs, outputs)), n.weights(outputs))

    def by_head(x, order):
        split = n.Reshape(dense(x, width, width), np.int64([1, tokens, heads, -1]))
        return n.Transpose(split, perm=order)

    def normalised(x, y):
        return n.LayerNormalization(n.Add(x, y), n.weights(width), n.weights(width))

    x = n.Gather(n.weights(256, width), n.input(1, tokens, dtype="int64"))
    padding = n.Mul(n.input(values=[[0] * (tokens - 2) + [1, 1]]), -1e4)
    for _ in range(2):
        scores = n.MatMul(by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]))
        mixed = n.MatMul(n.Softmax(n.Add(n.Mul(scores, 0.35), padding)), by_head(x, [0, 2, 1, 3]))
        joined = n.Reshape(n.Transpose(mixed, perm=[0, 2, 1, 3]), np.int64([1, tokens, width]))
        x = normalised(x, dense(joined, width, width))
        hidden = dense(x, width, 2 * width)
        gelu = n.Mul(n.Mul(hidden, 0.5), n.Add(n.Erf(n.Div(hidden, 2**0.5)), 1.0))
        x = normalised(x, dense(gelu, 2 * width, width))
    return n.returning(x)


def detector():
    """A separable backbone, with heads for boxes and scores at two scales."""
    n, boxes, scores = Net(), [], []
    x = n.Relu(n.Conv(n.input(1, 3, 30, 40), n.weights(8, 3, 3, 3), pads=[1] * 4, strides=[2, 2]))
    for _ in range(2):
        x = n.Relu(n.Conv(x, n.weights(8, 1, 3, 3), group=8, pads=[1] * 4, strides=[2, 2]))
        x = n.Relu(n.Conv(x, n.weights(8, 8, 1, 1), n.weights(8)))
        for found, size in ((boxes, 4), (scores, 2)):
            head = n.Conv(x, n.weights(3 * size, 8, 3, 3), n.weights(3 * size), pads=[1] * 4)
            found.append(n.Reshape(n.Transpose(head, perm=[0, 2, 3, 1]), np.int64([1, -1, size])))
    return n.returning(n.Concat(*boxes, axis=1), n.Softmax(n.Concat(*scores, axis=1)))
