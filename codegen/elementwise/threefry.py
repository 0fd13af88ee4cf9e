"""The generator of random bits, on vectors of any width. `graph/ops/random.py` defines it."""

from tilewright.codegen.ir import Value, binary, cast
from tilewright.graph.ops.random import KEY_PARITY, ROTATIONS


def threefry(counter: Value, key: Value) -> Value:
    (x, y), keys = _halves(counter), _halves(key)
    keys.append(binary("xor", binary("xor", *keys), KEY_PARITY))
    x, y = x + keys[0], y + keys[1]
    for group, rotations in enumerate(ROTATIONS, start=1):
        for bits in rotations:
            x = x + y
            y = binary("xor", _rotated(y, bits), x)
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return binary("or", binary("shift_left", cast(y, "uint64"), 32), cast(x, "uint64"))


def _halves(words: Value) -> list[Value]:
    return [cast(words, "uint32"), cast(binary("shift_right", words, 32), "uint32")]


def _rotated(x: Value, bits: int) -> Value:
    return binary("or", binary("shift_left", x, bits), binary("shift_right", x, 32 - bits))
