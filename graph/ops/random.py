"""The counter-based generator of random numbers, and the input that keys it.

A random number is a pure function of the seed, the call, the node and the element's index. So it
depends on neither threads nor schedules, and the reference gives the same numbers as a library.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.ops.basic import Input
from tilewright.graph.tensor import Array, TensorType

RANDOM_STATE = TensorType((2,), "uint64")  # the seed, and the calls that have succeeded since

# The constants of Threefry-2x32 with 20 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel
# random numbers: as easy as 1, 2, 3". A part of the key is added after each group of rotations.
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24)) * 2 + ((13, 15, 26, 6),)
KEY_PARITY = 0x1BD11BDA


@dataclass(frozen=True)
class RandomState(Input):
    """An input that holds the state of the context's generator. The library supplies it.

    An imported graph does not list it among its inputs. The reference takes it to be zeros, as in
    the first call of a new context.
    """


def threefry(counter: Array, key: Array) -> Array:
    """64 random bits for each uint64 counter and key. The low half of each is its first word."""
    (x, y), keys = _halves(counter), _halves(key)
    keys.append(keys[0] ^ keys[1] ^ KEY_PARITY)
    x, y = x + keys[0], y + keys[1]
    for group, rotations in enumerate(ROTATIONS, start=1):
        for bits in rotations:
            x = x + y
            y = (y << bits | y >> (32 - bits)) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return np.asarray(y.astype(np.uint64) << 32 | x)


def _halves(words: Array) -> list[Array]:
    return [words.astype(np.uint32), (words >> 32).astype(np.uint32)]
