"""Runs a C compiler to turn sources and object files into a shared library."""

import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from tilewright.errors import InputError, TilewrightError
from tilewright.graph.ops.elementwise import FROM_LIBM
from tilewright.runtime.manifest import architecture_of

FLAGS = ("-shared", "-fPIC", "-O2", "-std=c11", "-fvisibility=hidden", "-pthread")
LINK_FLAGS = ("-Wl,-z,noexecstack", "-Wl,-z,defs", "-Wl,-Bsymbolic", "-Wl,--as-needed")
# Linked against a new glibc, these functions would need versions that an old one lacks: 2.34 moved
# the first two groups into libc, and later releases have replaced functions of libm. So the link
# finds them in stubs that have no versions, under the names of the libraries that had them first.
STUBS: Mapping[str, Sequence[str]] = {
    "libpthread.so.0": ("pthread_create", "pthread_join", "pthread_sigmask"),
    "libdl.so.2": ("dlopen", "dlsym"),
    "libm.so.6": [f"{name}f" for name in FROM_LIBM],
}
OLDEST_GLIBC = "2.17"  # that a library from zig runs with
INSTALL = "Install one (`apt install gcc` or `dnf install gcc`), or name yours in CC."
CROSS = "Run `pip install '.[cross]'` in Tilewright's folder, or name one with --cross-compiler."

Content = bytes | Iterable[bytes | memoryview]


def c_source(name: str) -> str:
    return resources.files("tilewright.codegen").joinpath("c", name).read_text(encoding="utf-8")


def c_files(*names: str) -> dict[str, bytes]:
    return {name: c_source(name).encode() for name in names}


def find_compiler(architecture: str | None = None, named: str | None = None) -> list[str]:
    """The command that links for an architecture, by default this machine's."""
    architecture = architecture or platform.machine()
    native, own = architecture == platform.machine(), os.environ.get("CC", "").strip()
    zig = [sys.executable, "-m", "ziglang", "cc", "-target"]
    zig += [f"{architecture}-linux-gnu.{OLDEST_GLIBC}", "-s", "-Wl,--no-gc-sections"]
    zigs = [zig] if importlib.util.find_spec("ziglang") else []
    owns = [_words(own)] if own else []
    if named is not None:
        commands, remedy = [_words(named)], f"Name a C compiler for {architecture} Linux."
    elif native:
        commands, remedy = owns or [["cc"], *zigs], INSTALL
    else:  # CC may be meant for either machine
        commands = [*owns, *zigs, [f"{architecture}-linux-gnu-gcc"]]
        remedy = CROSS
    problems = []
    for program, *flags in commands:
        if not (found := shutil.which(program)):
            problems.append(
                f"Linking for {architecture} needs a C compiler, and there is no {program!r}"
            )
        elif problem := _problem(command := [str(Path(found).absolute()), *flags], architecture):
            problems.append(f"The C compiler {found} {problem}")
        else:
            return command
    raise InputError(f"{'. '.join(problems)}. {remedy}")


def _words(command: str) -> list[str]:
    if Path(command).is_file():  # its path may have spaces
        return [command]
    try:
        return shlex.split(command) or [command]
    except ValueError:
        return [command]


def _problem(command: list[str], architecture: str) -> str | None:
    """It is tried once, since a `cc` may come without its linker, or be for another machine."""
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        Path(folder, "probe.c").write_text("#include <pthread.h>\nint probe;\n")
        if complaint := _run(command, Path(folder), ["probe.c"]):
            return f"cannot link: {complaint}"
        made = architecture_of(Path(folder, "library.so").read_bytes())
    return None if made == architecture else f"links for {made}, not for {architecture}"


@contextmanager
def linked(compiler: list[str], files: Mapping[str, Content]) -> Iterator[Path]:
    """Links `files`. The library lasts until the block ends."""
    with tempfile.TemporaryDirectory(prefix="tilewright-") as temporary:
        folder = Path(temporary)
        try:
            files = {**files, **_stubs(tuple(compiler))}
            for name, content in files.items():
                with (folder / name).open("wb") as file:
                    file.writelines([content] if isinstance(content, bytes) else content)
        except OSError as error:
            raise _failure(str(error.strerror)) from None
        sources = [name for name in files if name.endswith((".c", ".s", ".o", ".so"))]
        if complaint := _run(compiler, folder, sources):
            raise _failure(complaint)
        yield folder / "library.so"


@functools.cache
def _stubs(compiler: tuple[str, ...]) -> dict[str, bytes]:
    """A shared library for each of STUBS, whose functions are empty."""
    made: dict[str, bytes] = {}
    with tempfile.TemporaryDirectory(prefix="tilewright-") as temporary:
        folder = Path(temporary)
        for soname, functions in STUBS.items():
            text = "".join(f".globl {f}\n.type {f}, %function\n{f}: nop\n" for f in functions)
            (folder / "stub.s").write_text(text)
            command = [*compiler, "-nostdlib", f"-Wl,-soname,{soname}"]
            if complaint := _run(command, folder, ["stub.s"]):
                raise _failure(complaint)
            made[f"stub{len(made)}.so"] = (folder / "library.so").read_bytes()
    return made


def _failure(complaint: str) -> TilewrightError:
    return TilewrightError(
        f"Linking failed: {complaint}. Check that {tempfile.gettempdir()} has room, or set TMPDIR."
    )


def _run(compiler: list[str], folder: Path, sources: list[str]) -> str | None:
    """Returns what went wrong. Names are relative, so that no path gets into the library."""
    (folder / "sources").write_text("\n".join(sources))
    command = [*compiler, *FLAGS, *LINK_FLAGS, "-o", "library.so", "@sources"]
    # zig's cache does not see the files that assembly includes, and would give an older model's.
    settings = {**os.environ, "ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    try:
        done = subprocess.run(
            command, cwd=folder, env=settings, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return str(error.strerror)
    if done.returncode == 0 and (folder / "library.so").exists():
        return None
    lines = [line for line in done.stderr.strip().splitlines() if "argument unused" not in line]
    return " ".join(lines[:3]).rstrip(".") or "it gave no reason"
