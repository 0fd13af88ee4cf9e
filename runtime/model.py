"""A compiled model in Python."""

import ctypes
import os
import struct
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.errors import InputError, TilewrightError, suggestion
from tilewright.files import read_start
from tilewright.runtime.loader import load_copy, unload
from tilewright.runtime.manifest import REMEDY, Accuracy, TensorInfo, architecture_of, read_manifest

MAX_THREADS = 1024
BAD_INDEX = 5  # the status of the C interface


class BadIndex(InputError):
    """The inputs lead to an index outside a tensor."""


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"Cannot use {threads} threads. Give a count from 1 to {MAX_THREADS}.")


class _Options(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("threads", ctypes.c_int32))


class _Library:
    """A library's C functions. The library is unloaded when this object is collected."""

    def __init__(self, library: ctypes.CDLL, module: str, threads: int) -> None:
        def function(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments)((f"{module}_{name}", library))

        pointer = ctypes.c_void_p
        self.run = function("run", ctypes.c_int, pointer, pointer, pointer)
        self.profile = function("internal_profile", ctypes.c_int, *[pointer] * 4)
        self.threads = function("threads", ctypes.c_int32, pointer)
        self._create = function("create", ctypes.c_int, pointer, pointer)
        self._status_text = function("status_text", ctypes.c_char_p, ctypes.c_int)
        self._options = _Options(ctypes.sizeof(_Options), threads)
        self.idle: list[int] = []  # contexts that no call is using
        destroy = function("destroy", None, pointer)
        # Not at exit: a daemon thread may still be inside the library then.
        weakref.finalize(self, _release, library, destroy, self.idle).atexit = False

    def take_context(self) -> int:
        """An idle context, or else a new one.

        A list's `pop` is atomic, so this needs no lock, which a child of `fork` could inherit held.
        """
        try:
            return self.idle.pop()
        except IndexError:
            context = ctypes.c_void_p()
            self.check(self._create(ctypes.byref(self._options), ctypes.byref(context)))
            return context.value or 0

    def check(self, status: int) -> None:
        if status:
            kind = BadIndex if status == BAD_INDEX else TilewrightError
            raise kind(self._status_text(status).decode())


def _release(library: ctypes.CDLL, destroy: Any, contexts: list[int]) -> None:
    for context in contexts:
        destroy(context)
    unload(library)


class Model:
    """A loaded library. Any number of threads may call it, and so may children of `fork`."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    threads: int
    accuracy: Accuracy | None  # if it was compiled with an error budget

    def __init__(self, path: Path, threads: int | None = None) -> None:
        check_threads(threads)
        read_start(path, "library", REMEDY)
        with path.open("rb") as file:
            start = file.read(64)
            if start.startswith(b"!<arch>\n"):
                raise InputError(
                    f"{path} is a static library, as for a microcontroller. Link it into firmware, "
                    "or compile the model with no --target to run it here."
                )
            manifest = read_manifest(file, path)
            if (made_for := architecture_of(start)) != os.uname().machine:
                raise InputError(
                    f"{path} is for {made_for}, and this machine is {os.uname().machine}. "
                    "Run it there, or compile the model with no --target."
                )
            try:
                library = _Library(load_copy(file), manifest.module, threads or 0)
            except (OSError, AttributeError) as error:
                cause = str(error).rpartition(".so: ")[2]
                raise InputError(f"Cannot load {path}: {cause}. Compile it again here.") from None
        context = library.take_context()
        library.idle.append(context)
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self.threads, self.accuracy = library.threads(context), manifest.accuracy
        self._library: _Library | None = library
        self._manifest = manifest
        self._names = {info.name for info in self.inputs}
        self._input_types = [(info, np.dtype(info.dtype)) for info in self.inputs]
        self._output_types = [
            (info.name, info.shape, np.dtype(info.dtype)) for info in self.outputs
        ]
        self._input_list = struct.Struct("P" * len(self.inputs)).pack  # faster than a ctypes array
        self._output_list = struct.Struct("P" * len(self.outputs)).pack

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Runs the model, and returns its outputs by name as new arrays, in the model's order."""
        return self._run(inputs, None)

    def _kernel_seconds(self, inputs: Mapping[str, ArrayLike]) -> NDArray[np.float64]:
        """Runs once, and returns the time of each kernel in the manifest."""
        ends = np.cumsum([0, *(kernel.stages for kernel in self._manifest.kernels)])
        seconds = np.zeros(ends[-1])
        self._run(inputs, seconds.ctypes.data)
        return np.add.reduceat(seconds, ends[:-1])

    def _run(self, inputs: Mapping[str, ArrayLike], seconds: int | None) -> dict[str, NDArray[Any]]:
        library = self._library
        if library is None:
            raise InputError("This model is closed. Load it again.")
        if not isinstance(inputs, (dict, Mapping)) or inputs.keys() != self._names:
            raise InputError(_naming_problem(inputs, self.inputs))
        arrays, results = [], {}  # comprehensions would show in the time of a tiny model
        for info, dtype in self._input_types:
            arrays.append(_checked(inputs[info.name], info, dtype))
        for name, shape, dtype in self._output_types:
            results[name] = np.empty(shape, dtype)
        sources = self._input_list(*map(_address, arrays))
        targets = self._output_list(*map(_address, results.values()))
        context = library.take_context()
        try:
            if seconds is None:
                library.check(library.run(context, sources, targets))
            else:
                library.check(library.profile(context, sources, targets, seconds))
        finally:
            library.idle.append(context)
        return results

    def close(self) -> None:
        """Ends the threads and frees the memory, as soon as running calls have returned."""
        self._library = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _address(array: NDArray[Any]) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # faster than `.ctypes`
    except TypeError:  # it is read-only
        return array.ctypes.data


def checked_inputs(
    inputs: Mapping[str, ArrayLike], wanted: Sequence[TensorInfo]
) -> dict[str, NDArray[Any]]:
    """The inputs as a library takes them. Raises InputError if they do not fit."""
    if inputs.keys() != {info.name for info in wanted}:
        raise InputError(_naming_problem(inputs, wanted))
    return {x.name: _checked(inputs[x.name], x, np.dtype(x.dtype)) for x in wanted}


def _naming_problem(inputs: object, infos: Sequence[TensorInfo]) -> str:
    names = [info.name for info in infos]
    wanted = f"Give exactly these inputs, by name: {', '.join(map(repr, names))}."
    if not isinstance(inputs, Mapping):
        return f"The inputs are a {type(inputs).__name__}, not a dict. {wanted}"
    for name in inputs:
        if name not in names:
            return f"The model has no input {name!r}.{suggestion(str(name), names)} {wanted}"
    missing = [repr(name) for name in names if name not in inputs]
    return f"The input {', '.join(missing)} is missing. {wanted}"


def _checked(given: ArrayLike, info: TensorInfo, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.asarray(given)
    flags = array.flags
    if array.shape == info.shape and array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    if array.shape != info.shape:
        raise InputError(
            f"The input {info.name!r} has the shape {list(array.shape)}, and the library takes "
            f"{list(info.shape)}. Rearrange it, or compile with other --input-shapes."
        )
    if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
        raise InputError(
            f"The input {info.name!r} is {array.dtype.name}, and the library takes {info.dtype}. "
            f'Convert it with .astype("{info.dtype}").'
        )
    return np.array(array, dtype, order="C")
