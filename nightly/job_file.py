"""A job file, read into one recipe for each library that it asks for."""

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilewright.arguments import cluster_address
from tilewright.codegen.link.header import ModuleName
from tilewright.codegen.link.library import check_module_name
from tilewright.codegen.targets.gpu_discovery import WITHOUT
from tilewright.codegen.targets.parse import read_target
from tilewright.db.address import Address, log_address
from tilewright.errors import InputError
from tilewright.files import check_file_name
from tilewright.graph.frontends.common.input_shapes import Shapes, parse_shapes
from tilewright.nightly.settings import Settings, read_toml
from tilewright.runtime.model import check_threads
from tilewright.tuner.budget import parse_duration
from tilewright.tuner.environment import TargetSpec

JOB_KEYS = ("log", "output", "time", "trials", "timeout", "cluster", "models")
MODEL_KEYS = (
    *("path", "name", "targets", "threads", "input_shapes", "weight"),
    *("machine", "module_name", "winograd"),
)
LONGEST_NAME = 200  # bytes of a library's file name


@dataclass(frozen=True)
class LibrarySpec:
    library: str  # its file name
    name: str
    model: Path
    spec: TargetSpec
    input_shapes: Shapes
    weight: float
    module: ModuleName


@dataclass(frozen=True)
class Job:
    log: Address
    output: Path
    seconds: float
    trials: int | None
    timeout: float
    cluster: str | None
    library_specs: tuple[LibrarySpec, ...]


def read_job(path: Path) -> Job:
    """Model files are not opened here, since a broken one must not stop the others."""
    top, folder = Settings(read_toml(path)), path.parent
    with _within(f"{path}"):
        top.allow(JOB_KEYS, MODEL_KEYS, "below the [[models]] line of each model that it is for")
        top.refuse_passwords("log", "output", "cluster", "models")
        tables = top.values.get("models")
        if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
            raise InputError('Start each model with a line [[models]], and then path = "m.onnx".')
    library_specs: list[LibrarySpec] = []
    for number, table in enumerate(tables, 1):
        with _within(f"{path}, model {number}"):
            library_specs += _library_specs(Settings(table), folder)
    with _within(f"{path}"):
        library, count = Counter(
            library_spec.library for library_spec in library_specs
        ).most_common(1)[0]
        if count > 1:
            raise InputError(
                f"{count} libraries would be called {library}. Give each model a name of its own, "
                "and list no target, thread count or shape twice."
            )
        if (trials := top.get("trials", int)) and trials < 0:
            raise InputError(f"Cannot run {trials} trials. Give 0 or more.")
        output = folder / _at_home(top.require("output", "artifacts"))
        check_file_name(output, "output")
        return Job(
            log=log_address(_at_home(top.require("log", "tuning.db")), "log", folder),
            output=output,
            seconds=_duration(top, "time", "2h"),
            trials=trials,
            timeout=_duration(top, "timeout", "10s") if "timeout" in top.values else 10,
            cluster=cluster_address(top.get("cluster", str), "cluster"),
            library_specs=tuple(library_specs),
        )


def in_its_terms(message: str) -> str:
    """Messages that other commands share name flags, where a job file has keys."""
    keys = {f"--{key.replace('_', '-')}": key for key in (*JOB_KEYS, *MODEL_KEYS)}
    keys["--target"] = "targets"
    message = message.replace(WITHOUT, "Or name a cluster that has one.")
    message = message.replace("pass --cluster", "name the cluster")
    return re.sub(r"(?<!\S)--[a-z-]+", lambda flag: keys.get(flag[0], flag[0]), message)


def _library_specs(model: Settings, folder: Path) -> Iterator[LibrarySpec]:
    """A key that is a list adds to file and symbol names, so a longer list renames nothing."""
    model.allow(MODEL_KEYS, JOB_KEYS, "above the first [[models]]")
    model.refuse_passwords("path", "input_shapes")
    path = folder / _at_home(model.require("path", "resnet18.onnx"))
    check_file_name(path, "model's path")
    name, module_name = (
        model.get("name", str) or path.stem,
        model.get("module_name", str) or "model",
    )
    check_module_name(module_name)
    weight = model.get("weight", float)
    if weight is not None and not 0 < weight < math.inf:
        raise InputError(f"weight is {weight:g}. Give a number above zero.")
    for target, threads, shapes in itertools.product(
        model.each_of("targets", str),
        model.each_of("threads", int),
        map(parse_shapes, model.each("input_shapes")),
    ):
        spelt = read_target(target).name
        check_threads(threads)
        sizes = "_".join("x".join(str(n or 1) for n in shape) for shape in shapes.values())
        marks = {"targets": spelt, "threads": f"{threads}t", "input_shapes": sizes}
        listed = [str(mark) for key, mark in marks.items() if mark and model.is_list(key)]
        library = _file_name(name, *listed)
        module = ModuleName(module_name, "_".join(re.findall("[A-Za-z0-9]+", " ".join(listed))))
        spec = TargetSpec(
            target, threads, model.get("winograd", bool) is not False, model.get("machine", str)
        )
        yield LibrarySpec(library, name, path, spec, shapes, weight or 1, module)


def _file_name(*parts: str) -> str:
    joined = unicodedata.normalize("NFC", "-".join(filter(None, parts)))
    stem = re.sub(r"[^\w.+-]|^[.-]", "_", joined)
    if len(stem.encode()) > LONGEST_NAME:
        raise InputError(f"The file name {stem}.so is too long. Give a shorter name.")
    return f"{stem}.so"


def _duration(table: Settings, key: str, example: str) -> float:
    """A bare number could be meant as seconds, minutes or hours."""
    if re.fullmatch(r"[\d.\s]+", given := str(table.values.get(key, ""))):
        raise InputError(f'{key} is {given}, with no unit. Write it as in {key} = "{example}".')
    return parse_duration(table.require(key, example), key)


def _at_home(path: str) -> str:
    return str(Path.home() / path[2:]) if path.startswith("~/") else path


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
