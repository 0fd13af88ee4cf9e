"""The thread pool under ThreadSanitizer, which holds it to C11's ordering and not to x86's."""

import subprocess

import pytest

from support.arm import run
from support.paths import REPOSITORY
from tilewright.codegen.link.linker import c_source

USER = REPOSITORY / "tests/support/pool_user.c"
WEAKENINGS = {
    "handing out": ("memory_order_release", "memory_order_relaxed"),
    "reporting back": (
        "atomic_fetch_sub(&pool->unfinished, done)",
        "atomic_fetch_sub_explicit(&pool->unfinished, done, memory_order_relaxed)",
    ),
}


def sanitised(source, folder):
    (folder / "pool.c").write_text(source)
    (folder / "pool.h").write_text(c_source("pool.h"))
    run("cc", "-O1", "-fsanitize=thread", "-pthread", "-I.", USER, "pool.c", folder=folder)
    # The sanitiser needs addresses that newer kernels give away at random.
    fixed = ["setarch", "-R"] if subprocess.call(["setarch", "-R", "true"]) == 0 else []
    settings = {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run([*fixed, folder / "a.out"], env=settings, capture_output=True, text=True)


def test_the_pool_has_no_race(tmp_path):
    done = sanitised(c_source("pool.c"), tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("step", WEAKENINGS)
def test_a_weaker_order_would_be_found(step, tmp_path):
    assert "data race" in sanitised(c_source("pool.c").replace(*WEAKENINGS[step]), tmp_path).stderr
