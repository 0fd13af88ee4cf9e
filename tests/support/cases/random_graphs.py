"""Seeded random graphs of layers, shape operators and arithmetic."""

import random

import numpy as np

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


class DrawOfMoves(Draw):
    """Mostly chains of moves and normalisations, in sizes that have many divisors."""

    def __init__(self, seed):
        self.net, self.rng = Net(opset=21, seed=seed), random.Random(seed)
        shape = [self.rng.choice(sizes) for sizes in ((1, 2), (4, 8, 18), (2, 6, 8), (8, 12, 36))]
        self.shapes = {self.net.input(*shape): shape}

    def grow(self):
        moves = [self.windows, self.roll, self.upsample, self.merge_patches, self.normalise]
        moves += [self.padded_conv, self.dense, self.residual, self.residual, self.transpose]
        moves += [self.windows, self.reshape, self.slice, self.binary, self.unary, self.concat]
        moves += [self.pyramid]
        x = self.rng.choice([*list(self.shapes)[-3:], *list(self.shapes)[-1:] * 5])
        y, shape = self.rng.choice(moves)(x, list(self.shapes[x]), self.rng.randrange(4))
        self.shapes[y] = shape

    def divisor(self, size):
        return self.rng.choice([n for n in range(1, size + 1) if size % n == 0])

    def windows(self, x, shape, axis):
        """Splits two axes and reorders the parts, as window partitions and shuffles do."""
        axis = min(axis, 2)
        a, b = (self.divisor(size) for size in shape[axis : axis + 2])
        parts = [*shape[:axis], shape[axis] // a, a, shape[axis + 1] // b, b, *shape[axis + 2 :]]
        order = list(range(6))
        order[axis : axis + 4] = self.rng.sample(order[axis : axis + 4], 4)
        y = self.net.Transpose(self.net.Reshape(x, ints(parts)), perm=order)
        return self.net.Reshape(y, ints(shape)), shape

    def part(self, x, axis, start, end=999, step=1):
        return self.net.Slice(x, *(ints([n]) for n in (start, end, axis, step)))

    def roll(self, x, shape, axis):
        if shape[axis] == 1:
            return self.net.Identity(x), shape
        at = self.rng.randrange(1, shape[axis])
        return self.net.Concat(self.part(x, axis, at), self.part(x, axis, 0, at), axis=axis), shape

    def merge_patches(self, x, shape, axis):
        if shape[axis] % 2:
            return self.roll(x, shape, axis)
        halves, other = [self.part(x, axis, at, step=2) for at in (0, 1)], self.rng.randrange(4)
        shape[axis] //= 2
        shape[other] *= 2
        return self.net.Concat(*halves, axis=other), shape

    def upsample(self, x, shape, axis):
        scales = [1] * 4
        for at in (axis, axis - 1):
            scales[at] = self.rng.choice([2, 3]) if shape[at] < 9 else 1
        shape = [size * scale for size, scale in zip(shape, scales, strict=True)]
        return self.net.Resize(x, "", np.float32(scales), mode="nearest"), shape

    def normalise(self, x, shape, axis):
        # Of a single pixel, ONNX Runtime leaves only its own rounding error.
        n, kind = self.net, self.rng.randrange(0 if shape[2:] != [1, 1] else 2, 4)
        scale, bias = n.weights(shape[1]), n.weights(shape[1])
        if kind == 0:
            groups = self.divisor(shape[1])
            return n.GroupNormalization(x, scale, bias, num_groups=groups, epsilon=0.5), shape
        if kind == 1:
            return n.InstanceNormalization(x, scale, bias, epsilon=0.5), shape
        if kind == 2:
            return n.Div(x, n.Sqrt(n.Add(n.ReduceMean(n.Mul(x, x), ints([axis])), 0.5))), shape
        return self.rows(x, shape, axis)

    def padded_conv(self, x, shape, _):
        top, left, bottom, right = (self.rng.randrange(4) for _ in range(4))
        padded = self.net.Pad(x, ints([0, 0, top, left, 0, 0, bottom, right]))
        shape[2:] = shape[2] + top + bottom, shape[3] + left + right
        return self.conv(padded, shape, _)

    def pyramid(self, x, shape, _):
        """Adds a coarser image to a convolution's result, as a feature pyramid does."""
        fine, shape = self.conv(x, shape, _)
        scales = [self.divisor(size) for size in shape[2:]]
        coarse = self.net.MaxPool(fine, kernel_shape=scales, strides=scales)
        upsampled = self.net.Resize(coarse, "", np.float32([1, 1, *scales]), mode="nearest")
        weights = self.net.weights(shape[1], shape[1], 3, 3)
        return self.net.Add(self.net.Conv(fine, weights, pads=[1] * 4), upsampled), shape

    def dense(self, x, shape, _):
        size = self.rng.choice([shape[3], 8, 20])
        y = self.net.MatMul(x, self.net.weights(size, shape[3]).T)
        return self.net.Add(y, self.net.weights(size)), [*shape[:3], size]

    def residual(self, x, shape, axis):
        """Adds a moved value to a layer's result, which may be moved too."""
        if axis == 0:
            y = self.net.Conv(x, self.net.weights(shape[1], shape[1], 3, 3), pads=[1] * 4)
        else:
            y = self.net.MatMul(x, self.net.weights(shape[3], shape[3]))
        moves = [self.windows, self.windows, self.roll, self.unary]
        moved = [self.rng.choice(moves)(z, shape, self.rng.randrange(4))[0] for z in (x, y)]
        return self.net.Add(*moved), shape


def drawn_net(seed, kind=Draw):
    draw = kind(seed)
    for _ in range(14):
        draw.grow()
    *earlier, last = draw.shapes
    net = draw.net.returning(*draw.rng.sample(earlier, 2), last)
    expected = net.expected(onnx_reference=kind is Draw)
    return net, [x.astype(np.float32) for x in expected]
