"""Loads a private copy of a shared library."""

import ctypes
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import BinaryIO

MFD_CLOEXEC = 1


def load_copy(file: BinaryIO) -> ctypes.CDLL:
    """Loads a copy of a library, which is held in memory under a new name.

    The system's loader returns old code for a path that it has seen, and a process crashes when a
    file that it has mapped is overwritten. The copy avoids both.
    """
    with (
        os.fdopen(_file_in_memory(), "wb") as copy,
        tempfile.TemporaryDirectory(prefix="tilewright-") as folder,
    ):
        file.seek(0)
        shutil.copyfileobj(file, copy, 1 << 20)
        copy.flush()
        name = Path(folder, f"{uuid.uuid4().hex}.so")
        name.symlink_to(f"/proc/self/fd/{copy.fileno()}")
        return ctypes.CDLL(str(name))


def _file_in_memory() -> int:
    """The descriptor of a new file in memory.

    It calls libc, since a Python built for old systems, as conda's is, has no `os.memfd_create`.
    """
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tilewright", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def unload(library: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
