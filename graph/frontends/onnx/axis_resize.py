"""Where the new pixels of a resized axis lie among the old ones, and which old one is nearest."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tilewright.graph.tensor import Array

HALF = np.float32(0.5)
CROP = "tf_crop_and_resize"
ORIGINS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    CROP,
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
TIE_TOLERANCE = np.float32(1e-6)  # ONNX Runtime takes a coordinate this near to a half for a tie
LARGEST_DENOMINATOR = 4096  # of a ratio that a float32 scale is taken to stand for


@dataclass(frozen=True)
class AxisResize:
    """The resizing of one axis: its size before and after, and its scale.

    The scale is `ratio` exactly if that is given, or else a float32 from the file.
    """

    before: int
    after: int
    scale: np.float32
    ratio: Fraction | None = None
    region: tuple[float, ...] = (0, 1)  # the shares of the old axis at which a crop starts and ends

    @property
    def is_cropped(self) -> bool:
        return self.region != (0, 1)

    def origins(self, mode: str) -> Array:
        """The coordinate of each new pixel among the old ones, in float32."""
        at, scale = np.arange(self.after, dtype=np.float32), self.scale
        centred: Array = (at + HALF) / scale - HALF
        match mode:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + HALF) / scale
            case "pytorch_half_pixel":
                return centred * (self.after > 1)
            case "half_pixel_symmetric":
                offset = self.before * HALF * (1 - self.after / (scale * self.before))
                return (offset + (at.astype(np.float64) + HALF) / scale - HALF).astype(np.float32)
            case "align_corners":
                return at * (self.before - 1) / max(self.after - 1, 1)
            case "tf_crop_and_resize":
                (start, end), last = np.array(self.region, np.float32), self.before - 1
                if self.after == 1:
                    return np.full(1, HALF * (start + end) * last)
                return np.asarray(start * last + at * (end - start) * last / (self.after - 1))
        return centred

    def nearest(self, mode: str, rounding: str) -> Array:
        """The index of the old pixel that each new one takes, by exact arithmetic.

        A scale in the file can be read in two ways: as the float32 that it is, or as the ratio
        that was rounded to it, such as 3/5. Where these give different pixels, ONNX Runtime's
        arithmetic in float32 decides.
        """
        in_float32 = _rounded_floats(self.origins(mode), rounding)
        if mode == CROP:  # its region has no exact meaning
            return in_float32.clip(0, self.before - 1)
        stored = self.ratio or Fraction(float(self.scale))
        simple = stored.limit_denominator(LARGEST_DENOMINATOR)
        meant = simple if not self.ratio and np.float32(float(simple)) == self.scale else stored
        first, second = (_rounded(*self._exact_origins(mode, s), rounding) for s in (stored, meant))
        return np.where(first == second, first, in_float32).clip(0, self.before - 1)

    def _exact_origins(self, mode: str, scale: Fraction) -> tuple[Array, int]:
        """The same coordinates as `origins`, as integer numerators over one denominator."""
        at, (p, q) = np.arange(self.after, dtype=np.int64), scale.as_integer_ratio()
        match mode:
            case "asymmetric":
                return at * q, p
            case "tf_half_pixel_for_nn":
                return (2 * at + 1) * q, 2 * p
            case "pytorch_half_pixel" if self.after == 1:
                return at, 1
            case "half_pixel_symmetric":
                return (2 * at + 1 - self.after) * q + (self.before - 1) * p, 2 * p
            case "align_corners":
                return at * (self.before - 1), max(self.after - 1, 1)
        return (2 * at + 1) * q - p, 2 * p


def _rounded(numerators: Array, denominator: int, rounding: str) -> Array:
    whole, rest = np.divmod(numerators, denominator)
    goes_up = {
        "round_prefer_floor": 2 * rest > denominator,
        "round_prefer_ceil": 2 * rest >= denominator,
        "floor": False,
        "ceil": rest > 0,
    }
    return np.asarray(whole + goes_up[rounding])


def _rounded_floats(origins: Array, rounding: str) -> Array:
    whole = np.floor(origins)
    rest = origins - whole
    goes_up = {
        "round_prefer_floor": rest - HALF > TIE_TOLERANCE,
        "round_prefer_ceil": rest - HALF >= -TIE_TOLERANCE,
        "floor": False,
        "ceil": rest > 0,
    }
    return np.asarray(whole.astype(np.int64) + goes_up[rounding])
