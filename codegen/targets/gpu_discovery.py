"""Finds this machine's GPUs, or says why there are none."""

import json
import os
import subprocess
import sys

from tilewright.codegen.targets import gpu_probe
from tilewright.codegen.targets.gpu import Gpu
from tilewright.errors import InputError

PATIENCE_SECONDS = 120
WITHOUT = "Without one, all but `tune` works with --target cuda:sm_90 or cuda-emulated."


def visible_gpus(without: str = WITHOUT) -> list[Gpu]:
    """Returns the GPUs in the driver's order, or raises InputError if there is none.

    A subprocess asks the driver, since a process that has started it cannot pass it on through
    `fork`.
    """
    command = [sys.executable, "-I", "-S", gpu_probe.__file__]
    try:
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE_SECONDS, check=True)
        found = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        found = {"problem": f"it did not answer in {PATIENCE_SECONDS} s"}
    except (subprocess.CalledProcessError, ValueError, IndexError):
        found = {"problem": "it crashed when asked for its devices"}
    if "no_driver" in found:
        raise InputError(
            f"There is no NVIDIA driver here ({found['no_driver']}). "
            f"Install one, or start the container with access to the GPU. {without}"
        )
    if "problem" in found:
        raise InputError(
            f"The NVIDIA driver does not work: {found['problem']}. "
            "See what `nvidia-smi` says; a driver that was just upgraded needs a restart."
        )
    if not found["devices"]:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        remedy = "Check `nvidia-smi`."
        if hidden is not None:
            remedy = f"CUDA_VISIBLE_DEVICES is {hidden!r}; set it to a GPU's number, or unset it."
        raise InputError(f"The NVIDIA driver finds no GPU. {remedy} {without}")
    return [Gpu.of(*fields) for fields in found["devices"]]
