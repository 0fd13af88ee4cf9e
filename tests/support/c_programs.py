"""Builds and runs C programs that use a compiled library."""

import subprocess

from support.paths import REPOSITORY

EXAMPLE = REPOSITORY / "examples/run_model.c"


def run(*words, folder=None, **options):
    done = subprocess.run(words, cwd=folder, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done


def build(folder, source, *libraries):
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    run(
        "cc",
        *strict,
        source,
        "-I.",
        "-L.",
        *(f"-l:{name}" for name in libraries),
        "-Wl,-rpath,$ORIGIN",
        "-o",
        "program",
        folder=folder,
    )
