"""Loads a shared library from a copy in memory, which processes share where they can.

The system's loader returns old code for a path that it has seen, and a process crashes when a file
that it has mapped is overwritten, as by `cp`. A sealed copy under a new name avoids both. It can
also have huge pages, which few file systems offer, and it ends with the last process that uses it.

A process that has a copy says so with a read lock on one byte of the library's file, far beyond
its end. The byte's offset holds the process id and the descriptor, by which others open the copy
under /proc. So there is no registry to keep, and nothing is left behind after a crash.
"""

import ctypes
import fcntl
import os
import shutil
import struct
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# A Python that was built for old systems, as conda's is, lacks these names and `os.memfd_create`.
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_OFD_GETLK, F_OFD_SETLK, F_ADD_SEALS, F_GET_SEALS = 36, 37, 1033, 1034
SEALS = 2 | 4 | 8  # against shrinking, growing and writing

COPY_NAME = "tilewright"
CHUNK_BYTES = 1 << 20
FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, process
# A lock's offset has three digits: a hash of the user and their process namespace, then the process
# id, then the descriptor.
GROUPS, PROCESSES, DESCRIPTORS = 1 << 18, 1 << 22, 1 << 22
MOST_WAIT_SECONDS = 10  # for another process that is making the copy
POLL_SECONDS = 0.005


class SharedCopy:
    """A loaded library, whose pages are shared with other processes that load the same file."""

    def __init__(self, file: BinaryIO) -> None:
        with ExitStack() as stack:
            # The lock lasts for as long as this duplicate of the descriptor is open.
            source = stack.enter_context(os.fdopen(os.dup(file.fileno()), "rb"))
            with _taking_turns(source):
                copy = stack.enter_context(_existing_copy(source) or _new_copy(source))
                _announce(source, copy)
            self.library = _load(copy)
            self._open_files = stack.pop_all()

    def close(self) -> None:
        unload(self.library)
        self._open_files.close()


def load_copy(file: BinaryIO) -> ctypes.CDLL:
    """Loads a copy of a library that only this process has."""
    with _new_copy(file) as copy:
        return _load(copy)


def unload(library: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


def _load(copy: BinaryIO) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        name = Path(folder, f"{uuid.uuid4().hex}.so")
        name.symlink_to(f"/proc/self/fd/{copy.fileno()}")
        return ctypes.CDLL(str(name))


def _new_copy(file: BinaryIO) -> BinaryIO:
    """A file in memory with the same content, which nobody can change."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.memfd_create(COPY_NAME.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with ExitStack() as on_failure:
        copy = on_failure.enter_context(os.fdopen(descriptor, "wb"))
        file.seek(0)
        shutil.copyfileobj(file, copy, CHUNK_BYTES)
        copy.flush()
        with suppress(OSError):  # then no other process takes it
            fcntl.fcntl(copy, F_ADD_SEALS, SEALS)
        on_failure.pop_all()
    return copy


def _existing_copy(file: BinaryIO) -> BinaryIO | None:
    """A copy that some process has announced, if it is sealed and has the file's present content.

    The announcement is not trusted: its process may be gone, and the file may have changed since.
    """
    rejected = set()
    for path in _announced_paths(file):
        with suppress(OSError), ExitStack() as on_failure:
            if not str(path.readlink()).startswith(f"/memfd:{COPY_NAME} "):
                continue
            copy = on_failure.enter_context(path.open("rb"))
            inode = os.fstat(copy.fileno()).st_ino
            is_sealed = fcntl.fcntl(copy, F_GET_SEALS) & SEALS == SEALS
            if inode not in rejected and is_sealed and _have_same_content(file, copy):
                on_failure.pop_all()
                return copy
            rejected.add(inode)
    return None


def _have_same_content(file: BinaryIO, other: BinaryIO) -> bool:
    file.seek(0)
    while (chunk := file.read(CHUNK_BYTES)) == other.read(CHUNK_BYTES):
        if not chunk:
            return True
    return False


def _announce(file: BinaryIO, copy: BinaryIO) -> None:
    """Tells other processes where the copy is, unless the file system has no locks."""
    with suppress(OSError):
        offset = _first_offset() + os.getpid() * DESCRIPTORS + copy.fileno()
        fcntl.fcntl(file, F_OFD_SETLK, FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0))


def _announced_paths(file: BinaryIO) -> list[Path]:
    with suppress(OSError):
        first = _first_offset()
        offsets = _locked_bytes(file, range(first, first + PROCESSES * DESCRIPTORS))
        places = (divmod(offset - first, DESCRIPTORS) for offset in offsets)
        return [Path(f"/proc/{process}/fd/{descriptor}") for process, descriptor in places]
    return []


def _locked_bytes(file: BinaryIO, span: range) -> Iterator[int]:
    """The offsets of the locks on single bytes. A query finds just one lock within its span."""
    spans = [span]
    while spans:
        if span := spans.pop():
            query = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, span.start, len(span), 0)
            kind, _, start, length, _ = FLOCK.unpack(fcntl.fcntl(file, F_OFD_GETLK, query))
            if kind != fcntl.F_UNLCK and length == 1:
                yield start
                spans += [range(span.start, start), range(start + 1, span.stop)]


def _first_offset() -> int:
    """Where the locks start of the processes whose descriptors this one can open."""
    group = f"{os.geteuid()} {Path('/proc/self/ns/pid').readlink()}"
    return (GROUPS + zlib.crc32(group.encode()) % GROUPS) * PROCESSES * DESCRIPTORS


@contextmanager
def _taking_turns(file: BinaryIO) -> Iterator[None]:
    """Waits a while for a file's other loaders, so that workers which start at once share."""
    deadline = time.monotonic() + MOST_WAIT_SECONDS
    with suppress(OSError):
        while not _try_to_lock(file) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
