"""Calls a library from C, with each buffer next to a guard page."""

import io
import math
from pathlib import Path

import numpy as np

from support.c_programs import build, run
from tilewright.runtime.manifest import read_manifest

SOURCE = Path(__file__).with_name("guarded_calls.c")
RESET, RUN, PLAIN_RUN = range(3)


def answers(library, calls, request=RUN, command=None, by_data=False):
    """The ranges that the library tells, and each call's outputs or else its status and problem.

    A call of None is a reset. With `by_data`, an output may be smaller than foreseen.
    """
    if command is None:
        build(library.parent, SOURCE, library.name)
    requests = b""
    for feeds in calls:
        arrays = list((feeds or {}).values())
        words = [RESET if feeds is None else request, *(n for x in arrays for n in x.shape)]
        requests += b"".join(x.tobytes() for x in (np.int64(words), *arrays))
    command = command or [library.with_name("program")]
    flags = ["by-data"] * by_data
    first, second = (run(*command, guarded, *flags, input=requests) for guarded in ("start", "end"))
    assert first.stdout == second.stdout
    with library.open("rb") as file:
        outputs = read_manifest(file, library).outputs
    stream = io.BytesIO(first.stdout)
    ranges = [line.strip() for line in first.stderr.decode().splitlines()]
    return ranges, [_answer(stream, outputs) for feeds in calls if feeds is not None]


def _answer(stream, outputs):
    def read(dtype, *shape):
        content = stream.read(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(content, dtype).reshape(shape)

    if status := int(read("int64")):
        return status, stream.read(int(read("int64"))).decode()
    return [read(x.dtype, *read("int64", len(x.shape))) for x in outputs]
