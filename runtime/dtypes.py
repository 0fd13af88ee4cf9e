"""The NumPy types of a library's tensors, some of which NumPy itself lacks."""

from typing import Any

import numpy as np

from tilewright.errors import InputError


def is_float(dtype: str) -> bool:
    return "float" in dtype


def needs_ml_dtypes(dtype: str) -> bool:
    return dtype.startswith(("bfloat16", "float8"))


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if not needs_ml_dtypes(dtype):
        return np.dtype(dtype)
    try:
        import ml_dtypes  # only here, so that other libraries need nothing but NumPy
    except ImportError:
        raise InputError(
            f"This library has a tensor of {dtype}, which NumPy lacks. Run `pip install ml_dtypes`."
        ) from None
    scalar_type: type[np.generic] = getattr(ml_dtypes, dtype)
    return np.dtype(scalar_type)
