"""Seeded stand-ins for real inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sample_array(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> NDArray[Any]:
    """Floats are standard normal. Integers span 8 bits, so sums of their products fit in 32."""
    if dtype == "float32":
        return np.asarray(rng.standard_normal(shape, np.float32))
    low, high = {"bool": (0, 2), "uint8": (0, 256)}.get(dtype, (-128, 128))
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)
