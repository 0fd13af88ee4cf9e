"""The library and its header, from C, with no Python in the process."""

import re
import subprocess

import numpy as np
import pytest

import tilewright
from support.c_programs import EXAMPLE, build, run
from support.nets import Net, assert_same, small_net
from tilewright.codegen.link.linker import c_source
from tilewright.codegen.targets import target
from tilewright.codegen.targets.cpu_features import (
    BASIC,
    UNNAMED_FEATURES,
    X86_FEATURES,
    needed_bits,
)
from tilewright.codegen.targets.host import this_machine


def test_the_example_program_at_several_thread_counts(model, tmp_path):
    tilewright.compile(model, tmp_path / "model.so", threads=8)
    build(tmp_path, EXAMPLE, "model.so")
    net = small_net()
    for threads in "123":
        done = run(tmp_path / "program", threads, input=net.feeds["image"].tobytes(), env={})
        assert_same([np.frombuffer(done.stdout, np.float32).reshape(1, 10)], net.expected())
    assert done.stderr == b"image: float32 of rank 4\nlogits: float32 of rank 2\n"


def test_it_needs_only_the_c_library_and_shows_only_its_own_names(library):
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", library).stdout.decode())
    assert {name.split(".")[0] for name in needed} <= {"libc", "libm", "libpthread"}
    symbols = run("nm", "-D", "--defined-only", "-j", library).stdout.decode().split()
    assert set(symbols) - {"model_internal_profile"} == set(
        re.findall(r"\b(model_\w+)\(", library.with_suffix(".h").read_text())
    )


TWO_MODELS = """
#include <assert.h>
#include <string.h>
#include "twice.h"
#include "minus.h"
int main(void) {
    float x = 3, y = 0, z = 0;
    const void *in[] = {&x}, *between[] = {&y}, *none[] = {NULL};
    void *middle[] = {&y}, *out[] = {&z};
    twice_context *first;
    minus_context *second;
    struct { twice_options known; int later; } grown = {{sizeof grown, 1}, 1};
    twice_options unsized = {0, 1};
    assert(twice_create(&unsized, &first) == TWICE_BAD_ARGUMENT && !first);
    assert(twice_create(&grown.known, &first) == TWICE_BAD_ARGUMENT);
    memset(&grown, 0, sizeof grown);
    grown.known.size = sizeof grown;
    assert(twice_create(&grown.known, &first) == TWICE_OK);
    assert(minus_create(NULL, &second) == MINUS_OK);
    assert(twice_run(first, none, middle) == TWICE_BAD_ARGUMENT);
    assert(strstr(twice_status_text(TWICE_BAD_ARGUMENT), "NULL"));
    assert(!twice_run(first, in, middle) && !minus_run(second, between, out) && z == -6);
    assert(twice_interface_version() == TWICE_INTERFACE_VERSION);
    assert(twice_input(0)->shape[0] == 1 && !twice_input(1) && !twice_output(-1));
    twice_destroy(first);
    minus_destroy(second);
    minus_destroy(NULL);
    return 0;
}
"""


def test_two_models_in_one_program(tmp_path):
    for name, factor in (("twice", 2.0), ("minus", -1.0)):
        n = Net()
        model = n.returning(n.Mul(n.input(1), factor)).save(tmp_path / "m.onnx")
        tilewright.compile(model, tmp_path / f"{name}.so", module_name=name)
    (tmp_path / "main.c").write_text(TWO_MODELS)
    build(tmp_path, "main.c", "twice.so", "minus.so")
    run("./program", folder=tmp_path)


def test_a_cpu_that_lacks_an_instruction_gets_a_message(model, tmp_path, monkeypatch):
    plain = target.INSTRUCTION_SETS[-1]
    monkeypatch.setitem(X86_FEATURES, "popcnt", {BASIC: 1 << 16})  # a bit that no processor sets
    library = tilewright.compile(model, tmp_path / "m.so", target=plain.name).library
    with pytest.raises(tilewright.TilewrightError, match=r"lacks instructions.*--target"):
        tilewright.load(library)


def test_a_library_finds_the_same_features_as_llvm(tmp_path):
    names = [*X86_FEATURES, *UNNAMED_FEATURES]
    bits = (str(needed_bits([name]))[1:-1] for name in names)
    asks = "".join(f"putchar(tw_cpu_has((const uint32_t[]){{{own}}}));" for own in bits)
    source = f"#include <stdio.h>\n{c_source('cpu.h')}\nint main(void) {{ {asks} }}\n"
    (tmp_path / "ask.c").write_text(source)
    build(tmp_path, "ask.c")
    answers = zip(names, run(tmp_path / "program").stdout, strict=True)
    here = this_machine()
    assert tuple(x for x, present in answers if present) == here.features + here.unnamed_features


@pytest.mark.usefixtures("arm_linux")  # the same package has QEMU for x86-64
@pytest.mark.parametrize(
    ("cpu", "widest", "too_wide"),
    [("Nehalem", "x86-64-v2", "x86-64-v3"), ("Haswell", "x86-64-v3", "x86-64-v4")],
)
def test_an_older_cpu_runs_its_own_target_and_refuses_the_next(
    cpu, widest, too_wide, model, tmp_path
):
    def done(name):
        tilewright.compile(model, tmp_path / "model.so", target=name)
        build(tmp_path, EXAMPLE, "model.so")
        words = ["qemu-x86_64", "-cpu", cpu, tmp_path / "program"]
        return subprocess.run(words, input=net.feeds["image"].tobytes(), capture_output=True)

    net = small_net()
    assert_same([np.frombuffer(done(widest).stdout, np.float32).reshape(1, 10)], net.expected())
    assert f"lacks instructions of {too_wide}".encode() in done(too_wide).stderr


def test_names_stay_text(tmp_path, cli):
    name = '*/ #error "x" \\\n??/ ${name} %s\'; DROP TABLE trials; -- [red]\x1b[2J é:0'
    n = Net()
    n.returning(n.MatMul(n.input(1, 3, name=name), n.weights(3, 2), output=name + "file"))
    model, log = n.save(tmp_path / "a'[b]\x1b[2J.onnx"), tmp_path / "a?b#c%20.db"
    library, shapes = tmp_path / "model.so", ["--input-shapes", f"{name}:[1,3]"]
    shown = [
        cli("tune", model, "-o", log, "--trials", 1, *shapes),
        cli("compile", model, "-o", library, "--tuning-log", log, "--strict", "--dump-code", "ll"),
        cli("run", library, "--outputs", tmp_path / "y.npz"),
        cli("log", "show", log),
    ]
    assert [(done.code, "\x1b" in done.out + done.err) for done in shown] == [(0, False)] * 4
    assert "[red]\\x1b[2J é:0file" in shown[2].out
    assert list(np.load(tmp_path / "y.npz")) == [name + "file"]
    assert all(
        line[0] == ";" for line in (tmp_path / "model.ll").read_text().splitlines() if "??/" in line
    )
    build(tmp_path, EXAMPLE, "model.so")
    assert run("./program", folder=tmp_path, input=bytes(12)).stderr.decode().startswith(name)
