"""Seeded random graphs of layers, shape operators and arithmetic."""

import random

import numpy as np
from onnx.reference import ReferenceEvaluator

from support.nets import Net

ints = np.int64


class Draw:
    """Every value has four axes. Each method makes one from x, and returns it with its shape."""

    def __init__(self, seed):
        self.net, self.rng = Net(opset=19, seed=seed), random.Random(seed)
        shape = [self.rng.choice(sizes) for sizes in ((1, 2), (1, 3, 8, 17), (1, 5, 6), (4, 19))]
        self.shapes = {self.net.input(*shape): shape}

    def grow(self):
        moves = [self.conv, self.matmul, self.unary, self.binary, self.transpose, self.concat]
        moves += [self.binary, self.slice, self.gather, self.reduce, self.rows, self.reshape]
        x = self.rng.choice(list(self.shapes)[-3:])
        y, shape = self.rng.choice([*moves, self.pad])(
            x, list(self.shapes[x]), self.rng.randrange(4)
        )
        self.shapes[y] = shape

    def conv(self, x, shape, _):
        outputs, k = self.rng.choice([1, 8, 20]), self.rng.choice([1, 3])
        weights = self.net.weights(outputs, shape[1], k, k)
        y = self.net.Conv(x, weights, self.net.weights(outputs), pads=[k // 2] * 4)
        return y, [shape[0], outputs, *shape[2:]]

    def matmul(self, x, shape, _):
        if self.rng.random() < 0.5:
            return self.net.MatMul(x, self.net.weights(7, shape[3]).T), [*shape[:3], 7]
        y = self.net.Tanh(x)
        return self.net.MatMul(y, self.net.Transpose(y, perm=[0, 1, 3, 2])), [*shape[:3], shape[2]]

    def unary(self, x, shape, _):
        op = self.rng.choice(["Relu", "Neg", "Sigmoid", "Erf", "Atan", "Softsign", "Identity"])
        return getattr(self.net, op)(x), shape

    def binary(self, x, shape, _):
        fitting = [
            y
            for y, own in self.shapes.items()
            if all(a in (1, b) for a, b in zip(own, shape, strict=True))
        ]
        sizes = [self.rng.choice([1, size]) for size in shape][self.rng.randrange(4) :]
        other = self.rng.choice([self.rng.choice(fitting), self.net.weights(*sizes)])
        op = getattr(self.net, self.rng.choice(["Add", "Sub", "Mul", "Max"]))
        return op(*self.rng.sample([x, other], 2)), shape

    def transpose(self, x, shape, _):
        order = self.rng.choice([[0, 2, 3, 1], [0, 3, 1, 2], self.rng.sample(range(4), 4)])
        return self.net.Transpose(x, perm=order), [shape[axis] for axis in order]

    def concat(self, x, shape, axis):
        alike = [y for y, own in self.shapes.items() if own == shape]
        y = self.net.Concat(self.rng.choice(alike), x, axis=axis)
        shape[axis] *= 2
        return y, shape

    def slice(self, x, shape, axis):
        start, step = self.rng.randrange(shape[axis]), self.rng.choice([1, 2, -1])
        end = 999 if step > 0 else -999
        shape[axis] = len(range(shape[axis])[start:end:step])
        return self.net.Slice(x, *(ints([n]) for n in (start, end, axis, step))), shape

    def gather(self, x, shape, axis):
        indices = ints([self.rng.randrange(-shape[axis], shape[axis]) for _ in range(3)])
        given = self.net.input(values=indices, dtype="int64") if indices[0] % 2 else indices
        shape[axis] = 3
        return self.net.Gather(x, given, axis=axis), shape

    def reduce(self, x, shape, axis):
        shape[axis] = 1
        return self.rng.choice([self.net.ReduceMean, self.net.ReduceMin])(x, ints([axis])), shape

    def rows(self, x, shape, axis):
        if axis % 2:
            return self.net.Softmax(x, axis=axis), shape
        return self.net.LayerNormalization(x, self.net.weights(shape[3]), epsilon=0.5), shape

    def reshape(self, x, shape, _):
        self.rng.shuffle(shape)
        return self.net.Reshape(x, ints(shape)), shape

    def pad(self, x, shape, axis):
        shape[axis] += 3
        mode = self.rng.choice(["constant", "edge"])
        return self.net.Pad(x, ints([1, 2]), "", ints([axis]), mode=mode), shape


def drawn_net(seed):
    draw = Draw(seed)
    for _ in range(14):
        draw.grow()
    *earlier, last = draw.shapes
    net = draw.net.returning(*draw.rng.sample(earlier, 2), last)
    expected = ReferenceEvaluator(net.proto()).run(None, net.feeds)
    return net, [x.astype(np.float32) for x in expected]
