"""Compares a result with its reference, within a tolerance."""

import numpy as np

from tilewright.graph.tensor import Array

TOLERANCE = 1e-4  # for floats, as a share of the largest magnitude; other types must be equal


def allowed_error(expected: Array) -> float:
    if expected.dtype.kind != "f":
        return 0
    share = max(TOLERANCE, float(np.finfo(expected.dtype).eps))  # float16 has coarser steps
    return share * largest(expected)


def largest(x: Array) -> float:
    """The largest finite magnitude in an array."""
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def differs(got: Array, expected: Array, allowed: float) -> Array:
    """A mask of the elements that are wrong. An expected NaN or infinity must be matched."""
    if expected.dtype.kind != "f":
        return np.asarray(
            abs(got.astype(np.int64) - expected) > allowed if allowed else got != expected
        )
    with np.errstate(all="ignore"):
        wrong = np.asarray(~(np.abs(got - expected) <= allowed))
    if wrong.any():
        wrong &= (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    return wrong


def first_of(wrong: Array, got: Array, expected: Array) -> str | None:
    """Describes the first element that the mask `wrong` marks, or returns None."""
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"{wrong.sum()} of {wrong.size} values differ from the reference; "
        f"at {list(at)} it is {got[at]:.7g} and should be {expected[at]:.7g}"
    )
