"""The CPU features that affect kernels, and the bits in which a CPU reports each.

No other feature is listed, so that a microcode update does not change a machine's name.
"""

from collections.abc import Iterable, Mapping

# The words that `cpu.h` reads, in its order.
BASIC, EXTENDED_B, EXTENDED_C, LATER, SAVED_STATE, HWCAP = range(6)
YMM, ZMM = 0x06, 0xE6  # the registers that the system must save

X86_FEATURES: Mapping[str, Mapping[int, int]] = {
    "ssse3": {BASIC: 1 << 9},
    "sse4.1": {BASIC: 1 << 19},
    "sse4.2": {BASIC: 1 << 20},
    "popcnt": {BASIC: 1 << 23},
    "avx": {BASIC: 1 << 28, SAVED_STATE: YMM},
    "avx2": {EXTENDED_B: 1 << 5},
    "fma": {BASIC: 1 << 12},
    "bmi": {EXTENDED_B: 1 << 3},
    "bmi2": {EXTENDED_B: 1 << 8},
    "avxvnni": {LATER: 1 << 4},
    "avx512f": {EXTENDED_B: 1 << 16, SAVED_STATE: ZMM},
    "avx512vl": {EXTENDED_B: 1 << 31},
    "avx512bw": {EXTENDED_B: 1 << 30},
    "avx512dq": {EXTENDED_B: 1 << 17},
    "avx512vnni": {EXTENDED_C: 1 << 11},
}
ARM_FEATURES: Mapping[str, Mapping[int, int]] = {
    "neon": {HWCAP: 1 << 1},
    "dotprod": {HWCAP: 1 << 20},
}


def needed_bits(features: Iterable[str]) -> list[int]:
    words = [0] * (HWCAP + 1)
    for feature in features:
        for word, bits in {**X86_FEATURES, **ARM_FEATURES}[feature].items():
            words[word] |= bits
    return words
