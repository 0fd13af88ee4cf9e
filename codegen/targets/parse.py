"""Reads a target as users write it: by its own name, or as they would for TVM."""

import json
import platform
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.codegen.targets.features import FLOAT_SUFFIXES, Features, cortex_m_variant
from tilewright.codegen.targets.gpu import CAPABILITIES, NAMED, PRESENT
from tilewright.codegen.targets.isa import ARM, MICROCONTROLLERS
from tilewright.codegen.targets.processors import DOT_PRODUCT, PROCESSORS, V2, V3, V4
from tilewright.errors import InputError, suggestion
from tilewright.runtime.manifest import EMULATED

NATIVE = "native"
NAMED_GPUS: Mapping[str, int] = {f"{NAMED}{each}": each for each in CAPABILITIES}
NAMES = (NATIVE, *PROCESSORS, PRESENT, EMULATED, *NAMED_GPUS)

_OPTIONS = ("mcpu", "mtriple", "mattr", "mfloat-abi", "march", "mabi", "num-cores")
_GPU_OPTIONS = ("arch", "mcpu", "mtriple")
# These only label a target, or steer parts of TVM that have no counterpart here.
_IGNORED = re.compile(
    r"device|keys|model|tag|libs|host|features|from_device|target_device_type|runtime|executor|jit"
    r"|system-lib|link-params|interface-api|unpacked-api|opt-level|cl-opt|vector-width"
    r"|fast-math(-\w+)?|\w+-byte-alignment|\w+_per_block|max_num_threads|thread_warp_size"
    r"|l2_cache_size_bytes|max_function_args"
)
_ABIS = ("aapcs", "aapcs-linux", "lp64", "sysv")
_WITH_SUFFIXES = re.compile(r"(cortex-m\w+)(\+\w.*)")
_ARM_FEATURES = re.compile(rf"neon|{DOT_PRODUCT}|i8mm|fullfp16|sve2?|v[89](\.\d)?a")
_SSE_FEATURES = re.compile(r"s?sse[\d.]*|popcnt|avx|fma|f16c")
# What to suggest for these names. The nearest spelling could have instructions that they lack.
_INSTEAD = {
    "x86[-_]64": V2,
    r"arm(64|v8(-?a)?)?": ARM,
    r"cortex-m0\+|cortex-m1|cortex-m23": "cortex-m0plus",
    "cortex-m(35p|52|55|85)": "cortex-m33",
}
_UNSUPPORTED_32_BIT = re.compile(r"cortex-(a(5|7|8|9|12|15|17|32)|r\d+f?)")
_ALL_TARGETS = (
    f"The targets are {NATIVE}, {V4}, {V3}, {V2}, {ARM}, LLVM's names of such CPUs (znver4, "
    f"neoverse-n1), {', '.join(dict.fromkeys(isa.core for isa in MICROCONTROLLERS))}, {PRESENT}, "
    f"{EMULATED}, and {NAMED}N for N in {', '.join(map(str, CAPABILITIES))}."
)


@dataclass(frozen=True)
class TargetName:
    """A parsed `--target`: its canonical name, and any core count that came with it."""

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
        name = NATIVE if kind == "llvm" else _named(kind)
        if options:
            form = (
                f"{PRESENT} -arch={name.removeprefix(PRESENT + ':')}"
                if name in NAMED_GPUS
                else f"llvm -mcpu={name}"
            )
            raise InputError(f"The target {name} takes no options. Write `{form} ...`.")
        return TargetName(name)
    own = _GPU_OPTIONS if kind == PRESENT else _OPTIONS
    for key in options:
        if key not in own and not _IGNORED.fullmatch(key):
            raise InputError(
                f"The target {kind} has no option -{key}.{suggestion(key, own)} "
                f"It takes -{', -'.join(own)}."
            )
        if key != "mattr" and options[key].startswith("+"):
            raise InputError(f"{options[key]} is no value of -{key}. Write -mattr={options[key]}.")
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
        raise InputError(f"The target is not valid JSON: {error}. {_ALL_TARGETS}") from None
    texts = {k: ",".join(map(str, v)) if isinstance(v, list) else str(v) for k, v in fields.items()}
    return texts.pop("kind", "llvm"), texts


def _named(name: str) -> str:
    """The target of a name by itself. A Cortex-M's may have its suffixes in any order."""
    return _cpu({"mcpu": name}) if _WITH_SUFFIXES.fullmatch(name) else _known(name)


def _cpu(options: Mapping[str, str]) -> str:
    triple, name = options.get("mtriple", ""), options.get("mcpu")
    if options.get("mabi", _ABIS[0]) not in _ABIS:
        raise InputError(f"Tilewright has no code for -mabi={options['mabi']}. Leave it out.")
    # As for GCC, features may also follow the name of the architecture or of the core.
    march, _, after_march = options.get("march", "").partition("+")
    after_core = ""
    if found := _WITH_SUFFIXES.fullmatch(name or ""):
        name, after_core = _known(found[1]), found[2]
        if unknown := sorted(Features.of([after_core]).allowed):
            raise InputError(f"The target {name} has no variant +{unknown[0]}. {_ALL_TARGETS}")
    features = Features.of([options.get("mattr", ""), after_march, after_core])
    if name is None and "march" in options:
        raise InputError("-march does not say which CPU. Add one, such as -mcpu=cortex-m4.")
    if name in (None, "generic"):
        plain = ARM if platform.machine() == ARM else V2
        name = _without_a_cpu(triple, features.allowed) or (plain if name else NATIVE)
    if _known(name) not in (NATIVE, *PROCESSORS):
        raise InputError(f"{name} is no CPU. Give it by itself, as in --target {name}.")
    if triple and not re.match(_triples_of(name), triple):
        raise InputError(
            f"Tilewright has no code for {options.get('mcpu', 'a CPU')} on {triple}. It compiles "
            "for 64-bit Linux and for bare Cortex-M: correct -mtriple, or leave it out."
        )
    if (convention := options.get("mfloat-abi")) not in (None, *FLOAT_SUFFIXES):
        raise InputError(f"There is no -mfloat-abi={convention}. Give hard, softfp or soft.")
    if name.startswith("cortex-m"):
        return cortex_m_variant(name, features, convention, triple, march)
    features.check_limits(name)
    if convention not in (None, "hard"):
        raise InputError(f"Code for {name} passes floats in its FPU. Leave out -mfloat-abi.")
    return f"{ARM}+{DOT_PRODUCT}" if name == ARM and DOT_PRODUCT in features.allowed else name


def _without_a_cpu(triple: str, features: frozenset[str]) -> str | None:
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
    """A pattern for the triples that fit a CPU. Android and musl have another C library."""
    isa = PROCESSORS[name].isa if name in PROCESSORS else platform.machine()
    if isa.startswith("cortex-m"):
        return r"(thumb|arm(?!64)).*-eabi(hf)?$"
    architecture = f"({ARM}|arm64)" if isa == ARM else "x86_64"
    return rf"{architecture}(-.*linux(-gnu)?)?$"


def _known(name: str) -> str:
    if name in NAMES:
        return name
    word = name.lower()
    likely = _for_that_gpu(word) or [own for x, own in _INSTEAD.items() if re.fullmatch(x, word)]
    hint = f" Did you mean {likely[0]!r}?" if likely else suggestion(word, NAMES)
    if _UNSUPPORTED_32_BIT.fullmatch(word):
        hint = " Of Arm's 32-bit cores, only Cortex-M is supported."
    raise InputError(f"There is no target {name!r}.{hint} {_ALL_TARGETS}")


def _for_that_gpu(name: str) -> list[str]:
    """The newest target that a GPU of the capability in `name` can run, as a list of 0 or 1."""
    found = re.search(r"sm_?(\d{2,3})", name)
    return [own for own, needs in NAMED_GPUS.items() if found and needs <= int(found[1])][-1:]
