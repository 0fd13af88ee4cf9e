"""Reads a target as users write it: by its own name, or as they would for TVM."""

import json
import platform
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.codegen.cuda.hardware import CAPABILITIES, NAMED, PRESENT
from tilewright.codegen.isa import ARM, MICROCONTROLLERS
from tilewright.codegen.processors import DOT_PRODUCT, PROCESSORS, V2, V3, V4
from tilewright.errors import InputError, suggestion
from tilewright.runtime.manifest import EMULATED

NATIVE = "native"
NAMED_GPUS: Mapping[str, int] = {f"{NAMED}{each}": each for each in CAPABILITIES}
NAMES = (NATIVE, *PROCESSORS, PRESENT, EMULATED, *NAMED_GPUS)

_OPTIONS = ("mcpu", "mtriple", "mattr", "mfloat-abi", "march", "mabi", "num-cores")
_GPU_OPTIONS = ("arch", "mcpu")
# These only label a target, or steer parts of TVM that have no counterpart here.
_IGNORED = re.compile(
    r"device|keys|model|tag|libs|host|features|from_device|target_device_type|runtime|executor|jit"
    r"|system-lib|link-params|interface-api|unpacked-api|opt-level|cl-opt|vector-width"
    r"|fast-math(-\w+)?|\w+-byte-alignment|\w+_per_block|max_num_threads|thread_warp_size"
    r"|l2_cache_size_bytes|max_function_args"
)
_USUAL_ABIS = ("aapcs", "aapcs-linux", "lp64", "sysv")
# Features that forbid something, and so cannot be ignored as one that allows something can.
_RESTRICTIONS = re.compile(
    r"no(?!pl$).*|soft-?f(loat|p)|strict-align|reserve-.*|execute-only|general-regs-only"
)
_NO_FPU = ("nofp", "soft-float")
_NEVER_USED = re.compile(r"no(mve(\.fp)?|fp\.dp|pacbti|sve2?|crypto|fp16)")
_ARM_FEATURES = re.compile(rf"neon|{DOT_PRODUCT}|i8mm|fullfp16|sve2?|v[89](\.\d)?a")
_SSE_FEATURES = re.compile(r"s?sse[\d.]*|popcnt|avx|fma|f16c")
# The nearest spelling of one of these would be another kind of core, or one with more instructions.
_INSTEAD = {
    "x86[-_]64": V2,
    r"arm(64|v8(-?a)?)?": ARM,
    r"cortex-m0\+|cortex-m1|cortex-m23": "cortex-m0plus",
    r"cortex-m(35p|52|55|85)\+.*nodsp.*": "cortex-m33+nodsp",
    "cortex-m(35p|52|55|85)": "cortex-m33",
}
_ARCHITECTURES = ("thumbv6m", "thumbv8m.base", "thumbv7m", "thumbv7em", "thumbv8m.main")  # rising
_NARROW = re.compile(r"cortex-(a(5|7|8|9|12|15|17|32)|r\d+f?)")  # 32-bit cores
_FLOAT_SUFFIXES = {"hard": "", "softfp": "+softfp", "soft": "+nofp"}
_USUAL = (
    f"The targets are {NATIVE}, {V4}, {V3}, {V2}, {ARM}, LLVM's names of such CPUs (znver4, "
    f"neoverse-n1), {', '.join(dict.fromkeys(isa.core for isa in MICROCONTROLLERS))}, {PRESENT}, "
    f"{EMULATED}, and {NAMED}N for N in {', '.join(map(str, CAPABILITIES))}."
)


@dataclass(frozen=True)
class TargetName:
    name: str  # one of NAMES
    cores: int | None = None  # stands in for --threads

    @property
    def bare(self) -> bool:
        return any(isa.name == self.name for isa in MICROCONTROLLERS)


def read_target(text: str | None) -> TargetName:
    if text is None:
        return TargetName(NATIVE)
    kind, options = _parts(str(text).strip())
    if kind not in ("llvm", "c", PRESENT) or not options:
        name = NATIVE if kind == "llvm" else _known(kind)
        if options:
            raise InputError(f"The target {name} takes no options. Write `llvm -mcpu={name} ...`.")
        return TargetName(name)
    own = _GPU_OPTIONS if kind == PRESENT else _OPTIONS
    for key in options:
        if key not in own and not _IGNORED.fullmatch(key):
            raise InputError(
                f"The target {kind} has no option -{key}.{suggestion(key, own)} "
                f"It takes -{', -'.join(own)}."
            )
    if kind == PRESENT:
        architecture = options.get("arch", options.get("mcpu"))
        return TargetName(kind if architecture is None else _known(f"{kind}:{architecture}"))
    cores = options.get("num-cores")
    if cores is not None and not cores.isdecimal():
        raise InputError(f"-num-cores={cores} is not a count. Give a whole number.")
    return TargetName(_cpu(options), None if cores is None else int(cores))


def _parts(text: str) -> tuple[str, dict[str, str]]:
    """The kind and the options, from `llvm -mcpu=x -num-cores 4` or from JSON."""
    if not text.startswith("{"):
        try:  # a value in quotes may be another target, as that of -host is
            kind, *words = shlex.split(re.sub(r"(\s-[\w-]+)\s+(?=[^-\s])", r"\1=", text)) or [""]
        except ValueError:
            raise InputError(f"The target {text!r} has an open quote. Close it.") from None
        options: dict[str, str] = {}
        for key, _, value in (word.lstrip("-").partition("=") for word in words):
            if options.setdefault(key, value) != value:
                raise InputError(
                    f"The target gives -{key} twice. Keep one, or join a list with commas."
                )
        return kind, options
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise InputError(f"The target is not valid JSON: {error}. {_USUAL}") from None
    texts = {k: ",".join(map(str, v)) if isinstance(v, list) else str(v) for k, v in fields.items()}
    return texts.pop("kind", "llvm"), texts


def _cpu(options: Mapping[str, str]) -> str:
    triple, name = options.get("mtriple", ""), options.get("mcpu")
    features = [feature for feature in options.get("mattr", "").split(",") if feature]
    if options.get("mabi", _USUAL_ABIS[0]) not in _USUAL_ABIS:
        raise InputError(f"Tilewright has no code for -mabi={options['mabi']}. Leave it out.")
    if forbidden := [feature for feature in features if feature.startswith("-")]:
        raise InputError(
            f"Tilewright cannot take a feature away, as in -mattr={forbidden[0]}. Name a target "
            f"that lacks it. {_USUAL}"
        )
    # As for GCC, a feature may also follow the name of the CPU or of the architecture.
    words = "+".join([*features, options.get("march", "").partition("+")[2]]).split("+")
    if name and re.match(r"cortex-m\w+\+\w", name):
        name, *suffixes = name.split("+")
        _known(name if name in PROCESSORS else options["mcpu"])
        if unknown := [suffix for suffix in suffixes if not _RESTRICTIONS.fullmatch(suffix)]:
            raise InputError(f"The target {name} has no variant +{unknown[0]}. {_USUAL}")
        words += suffixes
    restrictions = {word for word in words if _RESTRICTIONS.fullmatch(word)}
    allowed = set(filter(None, words)) - restrictions
    if name is None and "march" in options:
        raise InputError("-march does not say which CPU. Add one, such as -mcpu=cortex-m4.")
    if name in (None, "generic"):
        plain = ARM if platform.machine() == ARM else V2
        name = _without_a_cpu(triple, allowed) or (plain if name else NATIVE)
    if _known(name) not in (NATIVE, *PROCESSORS):
        raise InputError(f"{name} is no CPU. Give it by itself, as in --target {name}.")
    if triple and not re.match(_triples_of(name), triple):
        raise InputError(
            f"Tilewright has no code for {options.get('mcpu', 'a CPU')} on {triple}. It compiles "
            "for 64-bit Linux and for bare Cortex-M: correct -mtriple, or leave it out."
        )
    if (convention := options.get("mfloat-abi")) not in (None, *_FLOAT_SUFFIXES):
        raise InputError(f"There is no -mfloat-abi={convention}. Give hard, softfp or soft.")
    bare = name.startswith("cortex-m")
    for word in sorted(restrictions):
        if not (_NEVER_USED.fullmatch(word) or (bare and word in ("nodsp", "softfp", *_NO_FPU))):
            raise InputError(
                f"Tilewright cannot keep to +{word} on {name}. Leave it out, or name a target "
                f"that needs no such limit. {_USUAL}"
            )
    if bare:
        _check_architecture(name, options.get("march", "").partition("+")[0] or triple)
        return _microcontroller(name, restrictions, convention, triple)
    return f"{ARM}+{DOT_PRODUCT}" if name == ARM and DOT_PRODUCT in allowed else name


def _without_a_cpu(triple: str, features: set[str]) -> str | None:
    if triple.startswith((ARM, "arm64")) or any(map(_ARM_FEATURES.fullmatch, features)):
        return ARM
    if re.match(r"(thumb|arm).*none", triple):
        raise InputError(f"{triple} does not say which core. Add one, such as -mcpu=cortex-m4.")
    if {"avx512bw", "avx512vl", "avx512dq"} <= features:
        return V4
    if features & {"avx2", "avx512f"}:
        return V3
    if not triple and (unknown := sorted(f for f in features if not _SSE_FEATURES.fullmatch(f))):
        raise InputError(f"-mattr=+{unknown[0]} does not say which CPU. Name one with -mcpu.")
    return V2 if triple.startswith("x86_64") or features else None


def _triples_of(name: str) -> str:
    """A pattern. Android and musl have another C library."""
    isa = PROCESSORS[name].isa if name in PROCESSORS else ""
    if isa.startswith("cortex-m"):
        return r"(thumb|arm(?!64)).*-eabi(hf)?$"
    architecture = f"({ARM}|arm64)" if isa == ARM else "x86_64" if isa else f"(x86_64|{ARM})"
    return rf"{architecture}(-.*linux(-gnu)?)?$"


def _check_architecture(core: str, given: str) -> None:
    """Refuses an -march or a triple that allows fewer instructions than the core's code has."""
    (own,) = {isa.architecture for isa in MICROCONTROLLERS if isa.core == core}
    spelt = re.sub(r"^arm", "thumb", given.split("-none")[0].split("-unknown")[0]).replace("-", "")
    if spelt in _ARCHITECTURES[: _ARCHITECTURES.index(own)]:
        raise InputError(
            f"Code for {core} has instructions that {given} lacks. Name a core of that "
            "architecture with -mcpu, or leave the architecture out."
        )


def _microcontroller(core: str, restrictions: set[str], convention: str | None, triple: str) -> str:
    """The variant of a core that keeps to the restrictions and to the float convention."""
    name = core
    if "nodsp" in restrictions and any(isa.dsp for isa in MICROCONTROLLERS if isa.name == core):
        name += "+nodsp"
        if name not in PROCESSORS:
            raise InputError(
                f"Every {core} has the DSP instructions. Leave out +nodsp, or name cortex-m3."
            )
    has_fpu = f"{name}+nofp" in PROCESSORS
    if not has_fpu or restrictions.intersection(_NO_FPU):
        if convention == "hard":
            raise InputError(f"The target {name} has no FPU for floats. Leave out -mfloat-abi.")
        return name + "+nofp" * has_fpu
    usual = "softfp" if "softfp" in restrictions or triple.endswith("eabi") else "hard"
    return name + _FLOAT_SUFFIXES[convention or usual]


def _known(name: str) -> str:
    if name in NAMES:
        return name
    word = name.lower()
    likely = _for_that_gpu(word) or [own for x, own in _INSTEAD.items() if re.fullmatch(x, word)]
    hint = f" Did you mean {likely[0]!r}?" if likely else suggestion(word, NAMES)
    if _NARROW.fullmatch(word):
        hint = " Of Arm's 32-bit cores, only Cortex-M is supported."
    raise InputError(f"There is no target {name!r}.{hint} {_USUAL}")


def _for_that_gpu(name: str) -> list[str]:
    """If the name has a capability in it, the newest target that such a GPU can run."""
    found = re.search(r"sm_?(\d{2,3})", name)
    return [own for own, needs in NAMED_GPUS.items() if found and needs <= int(found[1])][-1:]
