"""Named arrays in .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tilewright.errors import InputError
from tilewright.files import read_start, replacing
from tilewright.graph.tensor import Array

REMEDY = 'Save the arrays by input name, as in numpy.savez("x.npz", **{"data": array}).'


def read_arrays(path: Path) -> dict[str, Array]:
    read_start(path, "inputs file", REMEDY)
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged, or not an .npz file of numbers. {REMEDY}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` would mistake an output named "file" for its own argument."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
