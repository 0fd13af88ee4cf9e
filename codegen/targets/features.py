"""Reads the features and limits that a target is given, and finds the Cortex-M variant for them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.codegen.targets.isa import MICROCONTROLLERS
from tilewright.errors import InputError

FLOAT_SUFFIXES = {"hard": "", "softfp": "+softfp", "soft": "+nofp"}  # by -mfloat-abi

# A feature that allows something can be ignored. One of these forbids something, and cannot.
_LIMIT = re.compile(
    r"no(?!pl$).*|soft-?f(loat|p)|strict-align|reserve-.*|execute-only|general-regs-only"
)
_ALWAYS_KEPT = re.compile(r"no(mve(\.fp)?|fp\.dp|pacbti|sve2?|crypto|fp16)")  # never generated
_NO_FPU = frozenset({"nofp", "soft-float"})
_CORTEX_M_LIMITS = _NO_FPU | {"nodsp", "softfp"}
# Of the code that Tilewright generates, each of these can run that for the ones before it.
_ARCHITECTURES = ("v6m", "v8m.base", "v7m", "v7em", "v8m.main", "v8.1m.main")


@dataclass(frozen=True)
class Features:
    """What a target's code may use, and what it must keep to."""

    allowed: frozenset[str]
    limits: frozenset[str]

    @staticmethod
    def of(texts: Iterable[str]) -> "Features":
        """The features in lists such as `+neon,+dotprod` and suffixes such as `+nodsp+nofp`."""
        words = set(re.split(r"[\s,+]+", ",".join(texts).lower())) - {""}
        if removed := sorted(word for word in words if word.startswith("-")):
            raise InputError(
                f"Tilewright cannot take a feature away, as in -mattr={removed[0]}. "
                "Name a target that lacks it."
            )
        limits = frozenset(filter(_LIMIT.fullmatch, words))
        return Features(frozenset(words - limits), limits)

    def check_limits(self, name: str, can_keep: frozenset[str] = frozenset()) -> None:
        for limit in sorted(self.limits - can_keep):
            if not _ALWAYS_KEPT.fullmatch(limit):
                raise InputError(
                    f"Tilewright cannot keep to +{limit} on {name}. Leave it out, or name a target "
                    "that needs no such limit."
                )


def cortex_m_variant(
    core: str, features: Features, convention: str | None, triple: str, march: str
) -> str:
    """The target for a core that keeps to its features, float convention and architecture."""
    features.check_limits(core, _CORTEX_M_LIMITS)
    (isa,) = (isa for isa in MICROCONTROLLERS if isa.name == core)
    for given in filter(None, (march, triple.partition("-")[0])):
        _check_architecture(core, isa.architecture, given)
    # The DSP instructions are an option of Armv8-M, so -march has them only with +dsp.
    lacks_dsp = _version(march) in ("v8m.main", "v8.1m.main") and "dsp" not in features.allowed
    name = core
    if isa.dsp and ("nodsp" in features.limits or (lacks_dsp and core == "cortex-m33")):
        name = f"{core}+nodsp"
        if all(other.name != name for other in MICROCONTROLLERS):
            raise InputError(
                f"Every {core} has the DSP instructions. Leave out +nodsp, or name cortex-m3."
            )
    if isa.floats == "soft" or features.limits & _NO_FPU:
        if convention == "hard" or (convention is None and triple.endswith("eabihf")):
            raise InputError(
                f"With no FPU, {core} cannot pass floats in one. "
                "Leave out -mfloat-abi=hard, and end the triple in eabi."
            )
        return name if isa.floats == "soft" else f"{name}+nofp"
    usual = "softfp" if "softfp" in features.limits or triple.endswith("eabi") else "hard"
    return name + FLOAT_SUFFIXES[convention or usual]


def _check_architecture(core: str, needed: str, given: str) -> None:
    """Refuses an architecture that lacks instructions of the core's code."""
    sufficient = _ARCHITECTURES[_ARCHITECTURES.index(_version(needed)) :]
    if given not in ("arm", "thumb") and _version(given) not in sufficient:
        raise InputError(
            f"Code for {core} has instructions that {given} lacks. Name a core of that "
            "architecture with -mcpu, or leave the architecture out."
        )


def _version(architecture: str) -> str:
    """The version in an architecture's name: `v7em` for both `armv7e-m` and `thumbv7em`."""
    return re.sub(r"^(arm|thumb)|-", "", architecture.lower()).replace("v6sm", "v6m")
