"""The numbered folders in `releases/`: which are Tilewright's, and which files in them may go.

The user may keep folders of their own there, and files of their own inside a release.
"""

import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tilewright.compiler.outputs import HEADER, SHARED_LIBRARY
from tilewright.errors import InputError
from tilewright.nightly import manifest

NUMBER = r"[0-9]{4,5}"  # a longer one is a date, as on a copy that the user made of a release


def own_releases(releases: Path) -> list[Path]:
    """The releases that Tilewright made, oldest first."""
    return [folder for folder in _numbered(releases) if is_release(folder)]


def is_release(folder: Path) -> bool:
    """Whether a folder has a manifest that Tilewright wrote, in a format that is known here."""
    try:
        return bool(manifest.listed_entries(folder))
    except InputError:
        return False


def next_release(releases: Path, current: Path) -> Path:
    """The first unused number after the current release, or else after the newest."""
    own = own_releases(releases)
    latest = [folder for folder in own if folder.resolve() == current.resolve()] or own
    numbers = itertools.count(int(latest[-1].name) + 1 if latest else 1)
    folders = (releases / f"{number:04}" for number in numbers)
    return next(folder for folder in folders if not os.path.lexists(folder))


def prune(newest: Path, kept: int) -> None:
    """Deletes what Tilewright wrote in all but the last `kept` releases up to `newest`."""
    own = own_releases(newest.parent)
    earlier = [folder for folder in own if int(folder.name) <= int(newest.name)]
    folders = _numbered(newest.parent)
    for release in earlier[:-kept]:
        carried = _carried_files(release, folders[: folders.index(release)])
        for path in (*carried, *written_files(release)):
            path.unlink(missing_ok=True)
        with suppress(OSError):  # it stays for the user's files
            release.rmdir()


def written_files(folder: Path) -> list[Path]:
    """The files that a release's manifest lists and that are unaltered, and last the manifest."""
    if not (entries := manifest.listed_entries(folder)):
        return []
    listed = [(x.library, x.sha256) for x in entries]
    listed += [(x.header, x.header_sha256) for x in entries]
    names = [name for name, _ in listed]
    files = [path for path in _plain_files(folder) if path.name in names]
    unaltered = [path for path in files if (path.name, manifest.digest(path)) in listed]
    return [*unaltered, folder / manifest.NAME]


def is_compiled(path: Path) -> bool:
    """Whether a file is a library or a header from Tilewright."""
    return SHARED_LIBRARY.matches(path) or HEADER.matches(path)


def _carried_files(release: Path, older: Sequence[Path]) -> list[Path]:
    """The hard links by which publishing carried an unlisted library on from an older release."""
    return [
        path
        for path in _plain_files(release)
        if path.suffix in (".so", ".h")
        and any(_is_hard_link(folder / path.name, path) for folder in older)
    ]


def _is_hard_link(path: Path, original: Path) -> bool:
    return os.path.lexists(path) and os.path.samestat(path.lstat(), original.lstat())


def _numbered(releases: Path) -> list[Path]:
    named = (path for path in releases.glob("*") if re.fullmatch(NUMBER, path.name))
    folders = (path for path in named if path.is_dir() and not path.is_symlink())
    return sorted(folders, key=lambda folder: int(folder.name))


def _plain_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_file() and not path.is_symlink()]
