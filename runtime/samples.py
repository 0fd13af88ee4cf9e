"""Samples: real inputs of a model, which the user keeps in .npz files, one for each call."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tilewright.errors import InputError
from tilewright.files import read_start
from tilewright.runtime.manifest import TensorInfo
from tilewright.runtime.model import checked_inputs
from tilewright.runtime.random_inputs import Tensors

REMEDY = 'Save the arrays by input name, as in numpy.savez("x.npz", **{"data": array}).'
MOST_SAMPLES = 1024


@dataclass(frozen=True, eq=False)
class Sample:
    """The inputs of one call."""

    path: Path
    inputs: Tensors

    @cached_property
    def digest(self) -> str:
        """A hash of the values, which does not depend on the file's name or on how it was saved."""
        digest = hashlib.sha256()
        for array in self.inputs.values():
            digest.update(array.tobytes())
        return digest.hexdigest()


def read_samples(
    path: Path, wanted: Sequence[TensorInfo], model: str = "the model"
) -> list[Sample]:
    """The distinct samples in a folder of .npz files, or in one such file, in order of name."""
    samples: dict[str, Sample] = {}
    for file in sample_files(path):
        arrays = read_arrays(file)
        try:
            sample = Sample(file, checked_inputs(arrays, wanted))
        except InputError as error:
            raise InputError(f"The sample {file} does not fit {model}. {error}") from None
        samples.setdefault(sample.digest, sample)
    return list(samples.values())


def sample_files(path: Path) -> list[Path]:
    """The files that `path` stands for, without hidden ones, such as those that macOS adds."""
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"There are no samples at {path}. Give a folder of .npz files.")
        return [path]
    files = sorted(x for x in path.iterdir() if x.suffix.lower() == ".npz" and x.name[0] != ".")
    if not files:
        raise InputError(f"The folder {path} has no .npz file to take as a sample. {REMEDY}")
    if len(files) > MOST_SAMPLES:
        raise InputError(
            f"The folder {path} has {len(files):,} samples, and the limit is {MOST_SAMPLES:,}. "
            "Give a folder with a random part of them."
        )
    return files


def digest_of(samples: Sequence[Sample]) -> str:
    """A hash of a set of samples, in whatever order."""
    return hashlib.sha256(" ".join(sorted(s.digest for s in samples)).encode()).hexdigest()[:32]


def read_arrays(path: Path) -> Tensors:
    read_start(path, "inputs file", REMEDY)
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except Exception:  # zipfile, zlib and the parser of an array's header share no other base
        raise InputError(f"{path} is damaged, or not an .npz file of numbers. {REMEDY}") from None
