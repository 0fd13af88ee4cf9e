"""The output folder. `current` is a link to a whole release, so one rename publishes all of it."""

import fcntl
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from tilewright.errors import InputError, TilewrightError
from tilewright.files import DRAFT_PREFIX, clear_drafts
from tilewright.nightly import manifest, releases
from tilewright.nightly.manifest import ManifestEntry

KEPT_RELEASES = 5


class ReleaseStore:
    """An output folder, locked for one job. The system releases the lock if the process dies."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.current = folder, folder / "current"
        self.drafts = folder / f"{DRAFT_PREFIX}drafts"  # here, so that a rename can move them
        self._releases = folder / "releases"
        self.published: Mapping[str, ManifestEntry] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.folder / ".lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TilewrightError(
                    f"Another job is writing to {self.folder}, so this one did not start. "
                    "Wait for it, or give this job another output."
                ) from None
            except OSError as error:
                raise InputError(
                    f"Cannot use the output {self.folder}: {error.strerror}. "
                    "Give a folder that can be written, on a disk with room."
                ) from None
            self._check_current()
            self.published = manifest.read_entries(self.current)
            self._clear_drafts()
            stack.callback(shutil.rmtree, self.drafts, ignore_errors=True)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    def draft(self, library: str) -> Path:
        self.drafts.mkdir(exist_ok=True)
        return self.drafts / library

    def publish(self, new_entries: Sequence[ManifestEntry]) -> Path:
        """Makes a release of these drafts and all else that is published. Returns its folder."""
        try:
            return self._switch(self._staged({entry.library: entry for entry in new_entries}))
        except OSError as error:
            raise TilewrightError(
                f"Cannot publish in {self.folder}: {error.strerror}. "
                "What was published before is untouched. Make room, or write elsewhere."
            ) from None

    def _staged(self, new_entries: Mapping[str, ManifestEntry]) -> Path:
        (staged := self.draft("release")).mkdir()
        # What is there now, since a library may have been deleted while the job ran.
        libraries = {path.name: path for path in self.current.glob("*.so") if path.is_file()}
        libraries |= {name: self.drafts / name for name in new_entries}
        for library in libraries.values():
            for source in filter(Path.exists, (library, library.with_suffix(".h"))):
                try:
                    os.link(source, staged / source.name)
                except OSError:  # not every file system has links
                    shutil.copy2(source, staged / source.name)
        entries = [
            entry for name, entry in {**self.published, **new_entries}.items() if name in libraries
        ]
        (staged / manifest.NAME).write_text(manifest.manifest_text(entries))
        for path in (*staged.iterdir(), staged):
            _sync(path)
        return staged

    def _switch(self, staged: Path) -> Path:
        self._check_current()  # it may have changed while the job ran
        self._releases.mkdir(exist_ok=True)
        if self.current.is_dir() and not self.current.is_symlink():
            if any(self.current.iterdir()):  # the output was copied, with the link followed
                self._add_release(self.current)
            else:
                self.current.rmdir()
        release = self._add_release(staged)
        with suppress(OSError):  # it is published, whatever else happens
            _sync(self.folder)
            releases.prune(release, KEPT_RELEASES)
        return release

    def _add_release(self, folder: Path) -> Path:
        """Gives a folder the next number, and points `current` at it."""
        folder.rename(release := releases.next_release(self._releases, self.current))
        _sync(self._releases)
        (link := self.draft("current")).symlink_to(release.relative_to(self.folder))
        link.replace(self.current)
        return release

    def _check_current(self) -> None:
        """Refuses a `current` or a `releases` that is the user's own."""
        if os.path.lexists(self._releases) and not self._releases.is_dir():
            raise _in_the_way(self._releases)
        if self.current.is_symlink():
            if not self._points_at_release():
                raise _in_the_way(self.current)
        elif self.current.is_dir():  # publishing moves it, so all in it must be Tilewright's
            written = releases.written_files(self.current)
            for path in sorted(self.current.iterdir()):
                if path not in written and not (written and releases.is_compiled(path)):
                    raise _in_the_way(path)
        elif self.current.exists():
            raise _in_the_way(self.current)

    def _points_at_release(self) -> bool:
        """Whether `current` is a link to a release, even one that has lost its manifest."""
        if manifest.listed_entries(self.current):
            return True
        files = list(self.current.glob("*"))
        numbered = re.fullmatch(f"releases/{releases.NUMBER}", str(self.current.readlink()))
        return bool(numbered) and (not files or any(map(releases.is_compiled, files)))

    def _clear_drafts(self) -> None:
        """Deletes what a killed job left. `.drafts` is a name that the user may have taken too."""
        shutil.rmtree(self.drafts, ignore_errors=True)
        clear_drafts(self.folder)
        for folder in (self.folder / ".drafts/release", self.folder / ".drafts"):
            if folder.resolve().is_relative_to(self.folder.resolve() / ".drafts"):
                clear_drafts(folder)
                with suppress(OSError, InputError):
                    compiled = filter(releases.is_compiled, folder.iterdir())
                    for path in {*compiled, *releases.written_files(folder)}:
                        path.unlink()
                    folder.rmdir()


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"Tilewright did not write {path}, and publishing would move or replace it. "
        "Move it, or give the job another output."
    )


def _sync(path: Path) -> None:
    """Flushes a file or folder to disk, so that a power cut leaves no link to empty files."""
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    finally:
        os.close(file)
