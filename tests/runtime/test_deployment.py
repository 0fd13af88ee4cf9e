"""A library on a server: CPU quotas, an older glibc, and the float mode of its caller."""

import ctypes
import re
import subprocess

import numpy as np
import pytest

import tilewright
from support import arm
from support.nets import Net
from tilewright.codegen.link.linker import c_files, find_compiler, linked
from tilewright.codegen.targets.cores import within_cpu_quota
from tilewright.graph.ops.elementwise import FROM_LIBM

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/a:b\n1:name=systemd:/x,cpu,\n0::/\n"


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 50000}


# What /proc/self/cgroup says, the files under /sys/fs/cgroup, and the usable ones of 64 cores.
QUOTAS = {
    "no control groups": (None, {}, 64),
    "v2 without a limit": ("0::/\n", {"cpu.max": "max 100000"}, 64),
    "v2 container": ("0::/\n", {"cpu.max": "200000 100000"}, 2),
    "v2 fraction": ("0::/\n", {"cpu.max": "250000 100000"}, 2),
    "v2 less than a core": ("0::/\n", {"cpu.max": "30000 100000"}, 1),
    "v2 more than there is": ("0::/\n", {"cpu.max": "10000000 100000"}, 64),
    "v2 limit on a parent": (
        "0::/pods/one/main\n",
        {"pods/one/main/cpu.max": "800000 100000", "pods/cpu.max": "30000 10000"},
        3,
    ),
    "v2 limit on a sibling": ("0::/a\n", {"b/cpu.max": "100000 100000"}, 64),
    "v1 without a limit": (V1, v1("docker/a:b", -1), 64),
    "v1 host": (V1, v1("docker/a:b", 200000) | v1("docker", -1) | v1("other", 50000), 4),
    "v1 container": (V1, v1(".", 300000), 6),
    "damaged": ("0::/\n", {"cpu.max": "many"}, 64),
}


@pytest.fixture(scope="module")
def in_c():
    source = """#define _GNU_SOURCE
        #include "cores.h"
        __attribute__((visibility("default")))
        int within(int cores, const char *root) { return tw_within_cpu_quota(cores, root); }"""
    with linked(find_compiler(), c_files("cores.h") | {"a.c": source.encode()}) as library:
        return ctypes.CDLL(str(library)).within


@pytest.mark.parametrize("name", QUOTAS)
def test_the_tuner_and_a_library_keep_to_the_cpu_quota(name, in_c, tmp_path):
    groups, files, expected = QUOTAS[name]
    texts = {f"sys/fs/cgroup/{path}": f"{text}\n" for path, text in files.items()}
    for path, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert within_cpu_quota(64, tmp_path) == in_c(64, bytes(tmp_path)) == expected


def using_all_of_libm():
    n = Net()
    x = n.input(values=np.linspace(0.1, 0.9, 20))
    unary = [getattr(n, name.title())(x) for name in FROM_LIBM if name not in ("pow", "fmod")]
    return n.returning(*unary, n.Pow(x, x), n.Mod(x, 0.3, fmod=1))


@pytest.mark.parametrize("target", [None, "cuda:sm_90", "cuda-emulated", "aarch64"])
def test_a_library_needs_nothing_newer_than_glibc_2_28(target, tmp_path, request):
    flags = {"target": target}
    if target == "aarch64":
        request.getfixturevalue("arm_linux")
        flags["cross_compiler"] = arm.LINUX[1]
    model = using_all_of_libm().save(tmp_path / "net.onnx")
    library = tilewright.compile(model, tmp_path / "net.so", **flags).library
    symbols = subprocess.check_output(["readelf", "-W", "--dyn-syms", "-d", library], text=True)
    assert max(map(int, re.findall(r"@GLIBC_2\.(\d+)", symbols))) <= 28
    # An old glibc has these in libraries of their own, and newer ones have new versions of them.
    homes = {"pthread_create": "libpthread.so.0", "dlopen": "libdl.so.2", "fmodf": "libm.so.6"}
    for function, home in homes.items():
        assert f" {function}@" not in symbols
        assert (f" {function}\n" in symbols) == (f"[{home}]" in symbols)


SET_MODE = """#include <stdint.h>
__attribute__((visibility("default"))) void flush(int on) {
#if defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)on << 24));
#else
    __builtin_ia32_ldmxcsr(on ? 0x9fc0 : 0x1f80);
#endif
}"""


def test_every_thread_computes_in_the_callers_float_mode(tmp_path):
    n = Net()
    n.returning(n.Mul(n.input(values=np.full(1 << 21, 1e-30)), 1e-10)).compiled(tmp_path, threads=4)
    with (
        linked(find_compiler(), {"a.c": SET_MODE.encode()}) as library,
        tilewright.load(tmp_path / "net.so", threads=4) as model,
    ):
        flush = ctypes.CDLL(str(library)).flush
        for on in (True, False) * 5:
            flush(on)
            try:
                (result,) = model.run(n.feeds).values()
            finally:
                flush(False)
            assert np.count_nonzero(result) == (0 if on else result.size)
