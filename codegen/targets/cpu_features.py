"""The CPU features that affect kernels, and the bits in which a CPU reports each.

A machine's name is a hash of its X86_FEATURES or ARM_FEATURES, and logs know it by that name. So
those two lists must never change. Any further feature that a kernel needs goes in UNNAMED_FEATURES.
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
F16C, BF16 = "f16c", "avx512bf16"
UNNAMED_FEATURES: Mapping[str, Mapping[int, int]] = {
    F16C: {BASIC: 1 << 29},
    BF16: {LATER: 1 << 5},
}


def needed_bits(features: Iterable[str]) -> list[int]:
    words = [0] * (HWCAP + 1)
    for feature in features:
        for word, bits in {**X86_FEATURES, **ARM_FEATURES, **UNNAMED_FEATURES}[feature].items():
            words[word] |= bits
    return words
