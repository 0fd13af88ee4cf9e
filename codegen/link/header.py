"""A library's C header, and the names that it gives to a program."""

import re
import string
from dataclasses import dataclass

from tilewright.codegen.link.linker import c_source
from tilewright.codegen.link.program import Program


@dataclass(frozen=True)
class ModuleName:
    """The prefixes of a library's C symbols.

    The variants of a model, such as one for each batch size, each have a name of their own, so
    that one program can link several. Each also answers to the name that they have in common, so
    that a program which uses one of them works with any.
    """

    common_name: str
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.common_name}_{self.variant}" if self.variant else self.common_name


def header(program: Program, module: ModuleName, library_id: str, arena_bytes: int | None) -> str:
    """The header that programs include. With `arena_bytes`, it is for a microcontroller."""
    claim = _claim(module.name, library_id)
    common_names = _common_names(program, module) if module.variant else ""
    return _header(program, module, arena_bytes, library_id, claim, common_names)


def declarations(program: Program, name: str) -> str:
    """The header that a shared library itself is compiled with, which has only its interface."""
    return _header(program, ModuleName(name), None, name, claim="", common_names="")


def aliases(program: Program, module: ModuleName) -> str:
    """C that exports each function of a variant under the common name too."""
    if not module.variant:
        return ""
    return "".join(
        f"extern __typeof__({module.name}_{function}) {module.common_name}_{function} "
        f'__attribute__((alias("{module.name}_{function}"), visibility("default")));\n'
        for function in _functions(program, module.name)
    )


def filled(template: str, name: str, **fields: str) -> str:
    """A C template, filled in for the module `name`."""
    return string.Template(c_source(template)).substitute(name=name, NAME=name.upper(), **fields)


def c_string(text: str) -> str:
    """A C literal that is also safe inside a comment: all but plain characters are escaped."""
    plain = (string.ascii_letters + string.digits + " _-.,:/()[]").encode()
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'


def _header(
    program: Program,
    module: ModuleName,
    arena_bytes: int | None,
    guard: str,
    claim: str,
    common_names: str,
) -> str:
    name = module.name
    summary = [
        f" * {role} {index}: {type_} {c_string(tensor)}"
        for role, tensors in (("input", program.inputs), ("output", program.outputs))
        for index, (tensor, type_) in enumerate(tensors.items())
    ]
    parts = _HOSTED if arena_bytes is None else _bare(program, name, arena_bytes)
    names = {
        "guard": guard,
        "claim": claim,
        "common_name": module.common_name,
        "common_names": common_names,
    }
    return filled("model.h.in", name, summary="\n".join(summary), **names, **parts)


def _claim(name: str, owner: str) -> str:
    """C that stops the build of a program in which anyone but `owner` uses this module name."""
    return filled("claim.h.in", name, owner=owner)


def _common_names(program: Program, module: ModuleName) -> str:
    """Macros that give the interface of a variant under the common name too."""
    own, common = module.name, module.common_name
    text, functions = declarations(program, own), _functions(program, own)
    # All variants share the context's struct tag. A macro would break a forward declaration of it.
    types = [x for x in re.findall(rf"\b{own}_(\w+);", text) if x != "context"]
    constants = re.findall(rf"^(?:#define| +) {own.upper()}_(\w+)", text, re.MULTILINE)
    macros = [
        *(f"{common}_{x} TILEWRIGHT_{common}_FUNCTION({own}_{x})" for x in functions),
        *(f"{common}_{x} {own}_{x}" for x in types),
        *(f"{common.upper()}_{x} {own.upper()}_{x}" for x in constants),
    ]
    return filled(
        "variant.h.in",
        common,
        own=own,
        claim=_claim(common, "variants"),
        macros="\n".join(f"#define {macro}" for macro in macros),
    )


def _functions(program: Program, name: str) -> list[str]:
    """The names of the interface's functions, without their prefix."""
    return re.findall(rf"^\w.*?\b{name}_(\w+)\(", declarations(program, name), re.MULTILINE)


_HOSTED = {
    "constants": "",
    "options": "",
    "create": "Allocates the working memory and starts the threads. `options` may be NULL.",
}


def _bare(program: Program, name: str, arena_bytes: int) -> dict[str, str]:
    sizes = {"ARENA_BYTES": arena_bytes, "ARENA_ALIGNMENT": program.target.granule}
    for role, tensors in (("INPUT", program.inputs), ("OUTPUT", program.outputs)):
        sizes |= {f"{role}_{at}_BYTES": x.nbytes for at, x in enumerate(tensors.values())}
    return {
        "constants": "".join(f"\n#define {name.upper()}_{key} {n}" for key, n in sizes.items()),
        "options": "\n    void *arena;     /* all the working memory; it need not be cleared */"
        "\n    size_t arena_bytes;",
        "create": "Puts the context in the arena that `options` gives. There is always one thread.",
    }
