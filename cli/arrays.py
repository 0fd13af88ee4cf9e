"""Named arrays in .npz files."""

import itertools
import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tilewright.cli.output import warn
from tilewright.errors import InputError
from tilewright.files import FileKind, replacing
from tilewright.graph.tensor import Array
from tilewright.runtime.dtypes import needs_ml_dtypes
from tilewright.runtime.samples import read_arrays

MARK = b"Written by `tilewright run`."  # the comment of the archive


def arrays_kind(arrays: Mapping[str, Array]) -> FileKind:
    """The files that these outputs of a model may replace.

    An archive without the mark cannot be told from one that `numpy.savez` wrote, so it counts
    only if it holds just these outputs, with their shapes and types.
    """

    def recognise(path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as archive:
                members = [(x.filename, x.compress_type) for x in archive.infolist()]
            alike = members == [(f"{name}.npy", zipfile.ZIP_STORED) for name in arrays]
            return _is_marked(path) or (alike and _layout(read_arrays(path)) == _layout(arrays))
        except (InputError, zipfile.BadZipFile):
            return False

    return FileKind("an .npz file of this model's outputs", recognise)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. `numpy.savez` would mistake an output named "file" for its argument."""
    with replacing(path, arrays_kind(arrays)) as draft:
        with zipfile.ZipFile(draft, "w") as archive:
            archive.comment = MARK
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _as_stored(array))
        if path.exists() and path.stat().st_size and not _is_marked(path):
            _keep_if_different(path, arrays)


def _as_stored(array: Array) -> Array:
    """An array as the format can hold it: as raw bytes, if NumPy itself lacks its type."""
    return array.view(f"V{array.itemsize}") if needs_ml_dtypes(array.dtype.name) else array


def _keep_if_different(path: Path, arrays: Mapping[str, Array]) -> None:
    """Copies an unmarked file before it is replaced, since it may be the user's reference."""
    if all(old.tobytes() == arrays[name].tobytes() for name, old in read_arrays(path).items()):
        return
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    shutil.copy2(path, copy)
    warn(f"It is not certain that Tilewright wrote the earlier {path}, so that is kept as {copy}.")


def _is_marked(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.comment == MARK


def _layout(arrays: Mapping[str, Array]) -> list[tuple[object, ...]]:
    return [(array.shape, _as_stored(array).dtype) for array in arrays.values()]
