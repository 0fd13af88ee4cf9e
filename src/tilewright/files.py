"""Opens users' files with clear errors, and replaces outputs without losing a user's file.

Every output is written through `replacing`, which replaces only an earlier output of its kind.
"""

import fcntl
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self, TextIO

from tilewright.errors import InputError, TilewrightError
from tilewright.formatting import holds_password

DRAFT_PREFIX = ".tilewright-"
SIGNATURE_CHARACTERS = 1 << 16  # of a text file's start, which tell what kind it is


@dataclass(frozen=True)
class FileKind:
    """A kind of file that Tilewright writes, and how to recognise one by its content."""

    name: str  # with its article, as in "an export"
    recognise: Callable[[Path], bool]

    @classmethod
    def starting_with(cls, name: str, pattern: str) -> Self:
        """A kind of text file whose start matches a regular expression."""

        def recognise(path: Path) -> bool:
            with open_text(path) as file:
                return bool(re.match(pattern, file.read(SIGNATURE_CHARACTERS)))

        return cls(name, recognise)

    def matches(self, path: Path) -> bool:
        """Whether Tilewright wrote this file as one of this kind. False if it cannot be read."""
        try:
            return path.is_file() and self.recognise(path)
        except OSError:
            return False


def read_start(path: Path, kind: str, remedy: str) -> bytes:
    """The first bytes of a file that must exist and have real content."""
    check_file_name(path, kind)
    if path.exists() and not path.is_file():
        raise InputError(f"The {kind} {path} is not a file. {remedy}")
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except FileNotFoundError:
        raise InputError(f"The {kind} {path} does not exist. {remedy}") from None
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}. {remedy}") from None
    if not start:
        raise InputError(f"The {kind} {path} is empty. {remedy}")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a Git LFS pointer, not the {kind} itself. Fetch it with `git lfs pull`."
        )
    return start


def open_text(path: Path) -> TextIO:
    """Opens a user's text file for reading. Every such file is decoded here.

    It may be UTF-8, with or without a byte-order mark, or the UTF-16 that PowerShell writes.
    """
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="replace")


def check_file_name(path: Path, role: str) -> None:
    """Refuses, without quoting it, an address with a password that was given in place of a file."""
    if not os.path.lexists(path) and holds_password(missing_part(path)):
        raise InputError(
            f"The {role} looks like a URL or a login with a password, and a file of that name "
            "does not exist. Give the path of a file."
        )


def missing_part(path: Path) -> str:
    """The end of a path, below the deepest of its folders that exists."""
    folder = next((parent for parent in path.parents if os.path.lexists(parent)), None)
    return str(path.relative_to(folder) if folder else path)


def check_destination(path: Path, *sources: Path | None) -> None:
    """Refuses, before any work is done, a path that cannot be written or is one of the inputs."""
    check_file_name(path, "output")
    target = _link_target(path)
    if os.path.lexists(target) and not target.is_file():
        raise InputError(f"The output {path} is not a file. Give a file name.")
    if not (folder := target.parent).is_dir():
        if path.parts[0].endswith(":"):
            raise InputError(f"{path} looks like a URL. Give the path of a file.")
        raise InputError(f"The folder {folder} does not exist. Create it, or write elsewhere.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"The folder {folder} is read-only. Write elsewhere.")
    for source in sources:
        if source and source.exists() and path.exists() and path.samefile(source):
            raise InputError(f"The output {path} would overwrite an input. Choose another name.")


def check_replaceable(path: Path, kind: FileKind) -> None:
    """Refuses a path that holds anything but an earlier output of this kind, or an empty file."""
    if not path.exists() or (path.is_file() and not path.stat().st_size) or kind.matches(path):
        return
    raise InputError(
        f"Tilewright did not write {path}, or it is not {kind.name}, so it is kept. "
        "Move it, or give the output another name."
    )


@contextmanager
def replacing(path: Path, kind: FileKind) -> Iterator[BinaryIO]:
    """An open draft that takes the place of `path` in one step, if the block ends well.

    A symbolic link stays as it is, and the file that it points to is replaced.
    """
    check_replaceable(path, kind)
    target = _link_target(path)
    clear_drafts(target.parent)
    try:
        with _locked_draft(target.parent) as (draft, file):
            yield file
            file.flush()
            os.fsync(file.fileno())  # a network drive may report a full disk only now
            check_replaceable(path, kind)  # a file may have appeared in the meantime
            draft.replace(target)
    except OSError as error:
        raise TilewrightError(
            f"Cannot write {path}: {error.strerror}. Make room, or write elsewhere."
        ) from None


def replace_texts(texts: Mapping[Path, tuple[FileKind, str]]) -> None:
    """Writes several text files, and replaces none of them until all are written."""
    with ExitStack() as drafts:
        for path, (kind, text) in texts.items():
            file = drafts.enter_context(replacing(path, kind))
            file.write(text.encode())
            file.flush()


def clear_drafts(folder: Path) -> None:
    """Deletes the drafts that killed runs left in a folder. A live run has its drafts locked."""
    for path in folder.glob(DRAFT_PREFIX + "[0-9a-f]" * 32):
        with suppress(OSError):  # it is locked, gone already, or another user's
            if path.is_symlink():
                path.unlink()
            elif path.is_file():
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


@contextmanager
def _locked_draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file, which is locked until the block ends and then deleted if it is still there."""
    while True:
        draft = folder / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
        try:
            with draft.open("xb") as file:
                with suppress(OSError):  # where there are no locks, no draft is cleared either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # or another run cleared it just before it was locked
                    yield draft, file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _link_target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path
