"""The names of targets, what each may use, and which of them this machine may tune for."""

import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import pytest

import tilewright
from support.arm import run
from support.assembly import innermost_loops
from support.cases import hard
from support.cases import tflite as lite
from support.draws import only_task
from support.nets import assert_same, small_net
from support.spaces import MACHINE
from support.tuning import DENSE
from tilewright.codegen.llvm.emit import assembly, target_machine
from tilewright.codegen.targets.host import this_machine
from tilewright.codegen.targets.isa import ARM
from tilewright.codegen.targets.parse import read_target
from tilewright.codegen.targets.processors import PROCESSORS, V2, V3, V4
from tilewright.codegen.targets.target import make_target
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.search_space.space import Space
from tilewright.tuner import environment

FOREIGN = "x86_64" if platform.machine() == ARM else ARM
needs_avx2 = pytest.mark.skipif(not make_target(V3).runs_on(this_machine()), reason="no AVX2")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("llvm", "native"),
        (" znver4 ", "znver4"),
        ("llvm -mcpu=core-avx2", "core-avx2"),
        ("llvm  --mcpu='skylake-avx512' -libs=cblas", "skylake-avx512"),
        ("llvm -mattr=+avx2,+fma", V3),
        ("llvm -mtriple=x86_64-linux-gnu", V2),
        ("llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+neon", ARM),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+v8.2a,+dotprod", "aarch64+dotprod"),
        ("llvm -mtriple=aarch64-unknown-linux-gnu -mcpu=cortex-a72", "cortex-a72"),
        ('{"kind": "llvm", "mcpu": "neoverse-n1", "mattr": ["+neon"]}', "neoverse-n1"),
        ("c -mcpu=cortex-m4", "cortex-m4"),
        ("llvm -mcpu=cortex-m7 -mtriple=thumbv7em-none-eabi", "cortex-m7+softfp"),
        ("llvm -mcpu=cortex-m4 -mfloat-abi=soft", "cortex-m4+nofp"),
        ("llvm -mcpu=cortex-m4+softfp -mfloat-abi=soft", "cortex-m4+nofp"),
        ("c -keys=arm_cpu,cpu -mcpu=cortex-m4 -march=armv7e-m", "cortex-m4"),
        ("c -mcpu=cortex-m33 -mattr=+nodsp", "cortex-m33+nodsp"),
        ("c -mcpu=cortex-m33+nofp+nodsp", "cortex-m33+nodsp+nofp"),
        ("c -mcpu=cortex-m33+nodsp -mfloat-abi=softfp", "cortex-m33+nodsp+softfp"),
        ("c -mcpu=cortex-m33 -march=armv8-m.main+nodsp", "cortex-m33+nodsp"),
        ("c -mcpu=cortex-m4 -mattr=+nofp", "cortex-m4+nofp"),
        ("c -mcpu=cortex-m4+nofp -mfloat-abi=softfp", "cortex-m4+nofp"),
        ("llvm -mcpu=cortex-m4+softfp", "cortex-m4+softfp"),
        (
            '{"kind": "c", "mcpu": "cortex-m7", "mattr": ["+soft-float", "+nomve"]}',
            "cortex-m7+nofp",
        ),
        ("cortex-m33+nofp+nodsp", "cortex-m33+nodsp+nofp"),
        ("cortex-m3+nofp", "cortex-m3"),
        ("c -mcpu=cortex-m33 -mattr=+NoDSP", "cortex-m33+nodsp"),
        ("c -mcpu=cortex-m33 -march=armv8-m.main+fp", "cortex-m33+nodsp"),
        ("c -mcpu=cortex-m33 -march=armv8-m.main+dsp+fp", "cortex-m33"),
        ("cuda -arch=sm_80 -mtriple=nvptx64-nvidia-cuda", "cuda:sm_80"),
        ("c -mcpu=cortex-m7+nofp.dp", "cortex-m7"),
        ("c -mcpu=cortex-m3 -mattr=+nodsp,+nofp", "cortex-m3"),
        ("llvm -mcpu=znver4 -vector-width=256 -jit=orcjit -mabi=sysv", "znver4"),
        ("cuda -host='llvm -mcpu=znver4' -arch=sm_80 -l2_cache_size_bytes=41943040", "cuda:sm_80"),
        ('{"kind": "cuda", "mcpu": "sm_90", "host": {"kind": "llvm"}}', "cuda:sm_90"),
        ("llvm -fast-math -mcpu skylake -num-cores 4", "skylake"),
        ("llvm -mcpu=generic", V2),
        ("llvm -mattr=+sse4.2", V2),
        ("llvm -mattr=+v8.2a", ARM),
        ("cuda -arch=sm_80 -max_num_threads=1024 -thread_warp_size=32", "cuda:sm_80"),
    ],
)
def test_spellings(text, name):
    assert read_target(text).name == name


def test_threads_come_before_the_cores_of_a_target():
    assert [make_target("llvm -num-cores=6", n).threads for n in (None, 3)] == [6, 3]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("neoverse-nl", "Did you mean 'neoverse-n"),
        ("Cortex-M4", "Did you mean 'cortex-m4'"),
        ("llvm -mcpu=zenver4", "Did you mean 'znver4'"),
        ("arm64", "Did you mean 'aarch64'"),
        ("cortex-m23", "Did you mean 'cortex-m0plus'"),
        ("cortex-m55", "Did you mean 'cortex-m33'"),
        ("cortex-a7", "32-bit"),
        ("llvm -mattr=+avx3", "Name one with -mcpu"),
        ("c -march=armv7e-m", "-mcpu=cortex-m4"),
        ("llvm -mcpu=cuda", "is no CPU"),
        ("llvm -arch=sm_90", "no option -arch"),
        ("cuda -mcpu=znver4", "no target 'cuda:znver4'"),
        ("c -mcpu=cortex-m4 -mattr=+nodsp", "Every cortex-m4 has the DSP"),
        ("c -mcpu=cortex-m4 -mattr=+nofp -mfloat-abi=hard", "no FPU"),
        ("c -mcpu=cortex-m4 -mattr=+strict-align", "cannot keep to +strict-align"),
        ("c -mcpu=cortex-m4 -march=armv7-m", "instructions that armv7-m lacks"),
        ("llvm -mcpu=cortex-m3 -mtriple=thumbv6m-none-eabi", "instructions that thumbv6m"),
        ("c -mcpu=cortex-m4+fast", "no variant +fast"),
        ("c -mcpu=cortex-m55+nodsp", "Did you mean 'cortex-m33'"),
        ('c -mcpu=cortex-m33 -mattr="+nofp, -dsp"', "cannot take a feature away"),
        ("c -mcpu=cortex-m33 -system-lib +nodsp", "Write -mattr=+nodsp"),
        ("c -mcpu=cortex-m4 -march=ARMv7-M", "lacks"),
        ("c -mcpu=cortex-m4 -march=armv6s-m", "lacks"),
        ("c -mcpu=cortex-m4 -march=rv32imc", "lacks"),
        ("c -mcpu=cortex-m4 -mtriple=armeb-none-eabi", "lacks"),
        ("c -mcpu=cortex-m4 -march=armv7e-m -mtriple=thumbv7m-eabi", "lacks"),
        ("c -mcpu=cortex-m4+nofp -mtriple=thumbv7em-none-eabihf", "no FPU"),
        ("llvm -mcpu=cortex-a72 -mfloat-abi=soft", "Leave out -mfloat-abi"),
        (f"llvm -mcpu=native -mtriple={FOREIGN}-linux-gnu", "correct -mtriple"),
        ("cuda:sm_80 -libs=cudnn", "`cuda -arch=sm_80 ...`"),
        ("llvm -mcpu=neoverse-n1 -mattr=+nodotprod", "cannot keep to +nodotprod"),
        ("llvm -mcpu=cortex-a72 -mabi=ilp32", "-mabi=ilp32"),
        ("c -mcpu=cortex-m33 -mattr=+nodsp -mattr=+nofp", "-mattr twice"),
        ("llvm -mcpu='znver4", "open quote"),
        ("llvm -mpcu=znver4", "Did you mean 'mcpu'"),
        ("llvm -mcpu=znver4 -mtriple=aarch64-linux-gnu", "correct -mtriple"),
        ("llvm -mtriple=aarch64-linux-android", "correct -mtriple"),
        ("llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon", "correct -mtriple"),
        ("llvm -mtriple=thumbv7em-none-eabi", "-mcpu=cortex-m4"),
        ("llvm -mcpu=skx -mattr=-avx512f", "cannot take a feature away"),
        ("llvm -mcpu=cortex-m0 -mfloat-abi=hard", "Leave out -mfloat-abi"),
        ("llvm -num-cores=many", "whole number"),
        ("znver4 -num-cores=2", "llvm -mcpu=znver4"),
        ('{"kind": ', "not valid JSON"),
        ("", "There is no target"),
    ],
)
def test_a_target_that_cannot_be_read(text, words):
    with pytest.raises(tilewright.InputError, match=re.escape(words)):
        read_target(text)


# Plain arithmetic, for which LLVM picks the best instructions that it knows a CPU to have.
PROBE = """
define void @probe(ptr %p, ptr %q) "min-legal-vector-width"="512" "prefer-vector-width"="512" {{
  %bytes = load volatile <64 x i8>, ptr %p
  %twice = add <64 x i8> %bytes, %bytes
  store volatile <64 x i8> %twice, ptr %p
  %x = load volatile <8 x float>, ptr %p
  %fused = call <8 x float> @llvm.fmuladd.v8f32(<8 x float> %x, <8 x float> %x, <8 x float> %x)
  store volatile <8 x float> %fused, ptr %p
  %m = load volatile <2 x i64>, ptr %p
  %n = load volatile <2 x i64>, ptr %q
  %more = icmp sgt <2 x i64> %m, %n
  %mask = sext <2 x i1> %more to <2 x i64>
  store volatile <2 x i64> %mask, ptr %p
  %a = load <16 x i8>, ptr %p
  %b = load <16 x i8>, ptr %q
  %c = {widen} <16 x i8> %a to <16 x i32>
  %d = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %c, %d
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  store i32 %sum, ptr %p
  ret void
}}
"""
SIGNS = {V4: ["vpaddb.*zmm"], V3: ["vpaddb.*ymm", r"vfmadd\d"], V2: ["pcmpgtq"], ARM: ["fm"]}
CHIPS = [p for p in PROCESSORS.values() if not p.generic]


def test_llvm_agrees_on_what_each_cpu_has(capfd):
    for chip in CHIPS:
        triple = target_machine(make_target(chip.name).isa).triple
        machine = llvm.Target.from_triple(triple).create_target_machine(chip.name)
        vector = llvm.parse_assembly(PROBE.format(widen="sext" if chip.isa == ARM else "zext"))
        text = machine.emit_assembly(vector)
        levels = [isa for isa, signs in SIGNS.items() if all(re.search(s, text) for s in signs)]
        found = levels[0], bool(re.search("vpdpbusd|sdot", text))
        assert found == (chip.isa, bool(chip.extensions)), chip.name
    assert "not a recognized processor" not in capfd.readouterr().err


def test_lanes_registers_and_caches_come_from_the_target(monkeypatch):
    monkeypatch.setattr("tilewright.codegen.targets.target.this_machine", lambda: MACHINE)
    targets = map(make_target, ("znver3", "sapphirerapids", "cortex-a53", "neoverse-n1"))
    assert [(t.lanes, t.isa.registers, t.machine.l2 >> 10, *t.extensions) for t in targets] == [
        (8, 16, 512),
        (16, 32, 2048, "avx512vnni"),
        (4, 32, 256),
        (4, 32, 1024, "dotprod"),
    ]


def encodings(library):
    """The first byte of each instruction, and all of their text."""
    text = run("objdump", "-d", "--wide", library).decode()
    return set(re.findall(r":\t(\w\w) ", text)), text


@needs_avx2
@pytest.mark.parametrize("name", [*hard.NAMES, "convolutions-int8", "softmax-int8"])
@pytest.mark.quick_sample(5)
def test_avx2_is_right_and_holds_no_avx512(name, tmp_path):
    net, expected = hard.case(name) if name in hard.NAMES else (lite.built(name), None)
    assert_same(net.compiled(tmp_path, target=V3), expected or net.expected())
    starts, text = encodings(tmp_path / "net.so")
    assert "62" not in starts  # the EVEX prefix
    assert not re.search(r"%zmm|%k[0-7]", text)


def test_that_search_does_find_avx512(model, tmp_path):
    assert "62" in encodings(tilewright.compile(model, tmp_path / "net.so", target=V4).library)[0]


@pytest.mark.parametrize(
    "layer",
    [
        "dense m=128 k=768 n=3072",
        "conv2d h=56 w=56 cin=64 cout=128 kernel=3 stride=2 pad=1 tail=bias,relu",
    ],
)
def test_avx2_tiles_fill_its_registers_and_spill_none(layer):
    target = make_target(V3, 1, MACHINE, winograd=False)
    text = assembly(Space(only_task(model_of_op(layer)), target).fallback.kernel(), target.isa)
    loops = ["\n".join(loop) for loop in innermost_loops(text) if "vfmadd" in str(loop)]
    assert max(len(set(re.findall(r"vfmadd.*, (%ymm\d+)", loop))) for loop in loops) == 12
    assert not any(re.search(r"ymm.*\(%rsp\)|\(%rsp\).*ymm", loop) for loop in loops)


@needs_avx2
@pytest.mark.parametrize("name", [V3, "llvm -mcpu=znver2"])
@pytest.mark.real_workers
@pytest.mark.slow
def test_a_host_tunes_for_any_target_that_it_can_run(name, model, tmp_path):
    flags = {"target": name, "threads": 1}
    tuned = tilewright.tune(model, tmp_path / "log.db", trials=3, tuner="random", **flags)
    assert (tuned.target, tuned.machine) == (V3, this_machine().name)
    flags |= {"tuning_log": tuned.log, "strict": True, "verify": True}
    assert tilewright.compile(model, tmp_path / "net.so", **flags).target == V3


@pytest.fixture
def only_avx2(monkeypatch):
    plain = replace(MACHINE, features=make_target(V3).isa.features)
    for module in (environment, tilewright.codegen.targets.target):
        monkeypatch.setattr(module, "this_machine", lambda: plain)


@needs_avx2
@pytest.mark.usefixtures("only_avx2")
def test_only_integer_layers_need_a_cpus_extensions(model, tmp_path):
    log, flags = tmp_path / "log.db", {"target": "alderlake", "threads": 1}
    codes = lite.built("fully_connected-int8").save(tmp_path / "net.tflite")
    with pytest.raises(tilewright.InputError, match=r"avxvnni.*--cluster"):
        tilewright.tune(codes, log, trials=0, **flags)
    assert not log.exists()
    tilewright.tune(model, log, trials=0, **flags)
    result = tilewright.compile(model, tmp_path / "net.so", tuning_log=log, verify=True, **flags)
    assert {task.schedule for task in result.tasks} == {"tuned"}


@pytest.mark.usefixtures("only_avx2")
@pytest.mark.parametrize("name", ["neoverse-n1", "cortex-m4", V4])
def test_tuning_for_what_this_machine_cannot_run(name, cli, tmp_path):
    done = cli("tune", "--op", DENSE, "-o", tmp_path / "log.db", "--target", name)
    assert (done.code, list(tmp_path.iterdir())) == (2, [])
    assert "cannot" in done.err
    assert "--cluster" in done.err


@pytest.mark.usefixtures("arm_linux")  # the same package has QEMU for x86-64
def test_an_emulators_times_never_enter_a_log(tmp_path):
    words = ["-m", "tilewright", "tune", "--op", DENSE, "-o", tmp_path / "log.db", "--trials", "1"]
    emulator = shutil.which("qemu-x86_64")
    done = subprocess.run([emulator, sys.executable, *words], capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "under the emulator qemu-x86_64" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o out.so --target cortex-m4", "End its name in .a"),
        ("-o out.a --target neoverse-n1", "End its name in .so"),
        ("-o out.so --target neoverse-n1 --verify", "Leave it out"),
        ("-o out.a --target cortex-m4 --verify", "Leave it out"),
        ("-o out.a --target cortex-m4 --strict", "Drop it"),
    ],
)
@pytest.mark.slow
def test_flags_that_do_not_go_with_a_target(words, message, cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli("compile", model, *words.split())
    assert (done.code, list(tmp_path.iterdir())) == (2, [])
    assert message in done.err


def test_the_cross_extra_stands_in_for_a_missing_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "/nowhere")
    small_net().check(tmp_path, levels=[3], threads=2)
