"""One run of `compare`: runs a library and each engine on the samples, and then times them."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tilewright.comparison.binding import Binding, InterfaceMismatch, bind
from tilewright.comparison.engines import (
    LiteRt,
    NotInstalled,
    OnnxRuntime,
    OpenSizes,
    OpenVino,
    PeerEngine,
    Run,
)
from tilewright.comparison.model_format import REMEDY, ModelFormat, format_of
from tilewright.comparison.output_errors import output_errors
from tilewright.comparison.reference_kernels import prepare_reference_kernels
from tilewright.comparison.results import CompareResult, EngineResult, OutputError
from tilewright.comparison.timing import take_turns
from tilewright.errors import InputError, TilewrightError
from tilewright.graph.signature import LSTM_PREFIX
from tilewright.notices import notices
from tilewright.runtime.library import BadValues
from tilewright.runtime.manifest import EMULATED, is_for_gpu
from tilewright.runtime.model import Model
from tilewright.runtime.random_inputs import Tensors, run_on_samples
from tilewright.runtime.samples import Calls, failed_sample, read_samples, run_calls
from tilewright.version import VERSION

# The first one that runs the model is the reference.
ENGINES: dict[ModelFormat, tuple[type[PeerEngine], ...]] = {
    ModelFormat.ONNX: (OnnxRuntime, OpenVino),
    ModelFormat.TFLITE: (LiteRt, OpenVino),
}
REFERENCE_KERNELS = "LiteRT (reference kernels)"
INSTALL = "`pip install '.[compare]'` in Tilewright's folder"
UNRELATED_ERROR = 0.5  # two unrelated results of one size are about 1.4 apart
UNRELATED_STEPS = 32  # an eighth of the range of a quantised output
REASON_LENGTH = 300


@dataclass(frozen=True)
class CompareJob:
    """The arguments of `compare`."""

    model: Path
    library: Path
    samples: Path | None = None
    threads: int | None = None


def run_compare(job: CompareJob) -> CompareResult:
    engines = ENGINES[format_of(job.model)]
    with Model(job.library, job.threads) as library:
        inputs, results = _run_library(library, job.samples)
        comparison = _Comparison(job, library, inputs, results)
        for engine in engines:
            comparison.add_engine(engine)
        reference = comparison.add_library()
        _warn_about(job, library, comparison.rows[0], reference)
        rows = comparison.timed_rows()
    max_error = library.accuracy.max_error if library.accuracy else None
    samples = len(inputs) if job.samples else 0
    timed = [{name: x.shape for name, x in call.items()} for call in inputs[0]]
    return CompareResult(
        *(job.model, job.library, library.threads, samples, reference, rows, max_error),
        timed_shapes=tuple(timed) if library._manifest.sizes else (),
    )


def _run_library(library: Model, samples: Path | None) -> tuple[list[Calls], list[Tensors]]:
    """The calls of each sample, and the library's results in all of those calls."""
    if samples is None:
        inputs, outputs = run_on_samples(library, "--samples")
        return [[inputs]], [outputs]
    sizes_vary, state = library._manifest.sizes is not None, [x.name for x in library.state]
    found, results = read_samples(samples, library.inputs, sizes_vary=sizes_vary, state=state), []
    for sample in found:
        try:
            results += run_calls(library, sample.calls)
        except BadValues as error:
            raise failed_sample(sample, error.status) from None
        except InputError as error:
            raise InputError(f"The sample {sample} does not fit the model. {error}") from None
    return [sample.calls for sample in found], results


class _Comparison:
    """The rows of a comparison as they are added, with the call to time for each measured one."""

    def __init__(
        self, job: CompareJob, library: Model, inputs: list[Calls], results: list[Tensors]
    ) -> None:
        self._job, self._library, self._inputs, self._results = job, library, inputs, results
        self._expected: list[Tensors] = []  # empty until there is a reference
        self._resized: tuple[str, ...] = ()
        self._calls: dict[EngineResult, Callable[[], object]] = {}
        self.rows: list[EngineResult] = []

    def add_engine(self, kind: type[PeerEngine]) -> None:
        """Adds an engine in float32, and in any other mode of it that gives other results."""
        try:
            engine = kind(self._job.model, self._library.threads)
        except NotInstalled:
            self.rows.append(EngineResult(kind.name, "not installed"))
            return
        except Exception as error:  # the engines' exceptions have no other base in common
            reason = f"cannot load the model: {_cause(error)}"
            self.rows.append(EngineResult(kind.name, "failed", reason=reason))
            return
        row = EngineResult(engine.name, "measured", engine.version, "float32")
        prepare: Callable[[Sequence[OpenSizes]], Run] = engine.prepare
        if isinstance(engine, LiteRt):
            keeps = any(x.name.startswith(LSTM_PREFIX) for x in self._library.state)
            prepare = partial(engine.prepare, keeps_lstm_state=keeps)
            if engine.is_quantised:
                # A library rounds as these kernels do, and XNNPACK may be many steps from them.
                exact = partial(prepare_reference_kernels, self._job.model, keeps_lstm_state=keeps)
                self._add_run(replace(row, name=REFERENCE_KERNELS), engine, exact, timed=False)
        ran = self._add_run(row, engine, prepare)
        if ran and isinstance(engine, OpenVino) and engine.default_precision != "float32":
            narrow = replace(row, precision=engine.default_precision)
            self._add_run(narrow, engine, engine.prepare_in_default_precision)

    def _add_run(
        self,
        row: EngineResult,
        engine: PeerEngine,
        prepare: Callable[[Sequence[OpenSizes]], Run],
        timed: bool = True,
    ) -> bool:
        """Adds the row for one way of running an engine, and returns whether it ran."""
        failed = replace(row, status="failed")
        binding: Binding | None = None
        try:
            binding = bind(self._library, engine)
            self._resized = self._resized or binding.resized
            run = prepare(binding.shapes)
            first = binding.prepared(run, self._inputs[0])
            later = (
                binding.prepared(
                    prepare(binding.shapes) if binding.engine_keeps_state else run, calls
                )
                for calls in self._inputs[1:]
            )
            arrays = (own for converse in itertools.chain([first], later) for own in converse())
            results = list(map(binding.results, arrays, self._results))
        except InterfaceMismatch as error:
            # Once the reference has matched, or at sizes that the file does not allow, the fault
            # may be this engine's.
            if not self._expected and not (binding and binding.resized):
                raise InputError(
                    f"{self._job.library} was not compiled from {self._job.model}, as "
                    f"{engine.name} reads it: {error}. {REMEDY} A library that was cut with "
                    "--start-at or --stop-at needs a file that is cut at the same tensors."
                ) from None
            self.rows.append(replace(failed, reason=f"does not match the library: {error}"))
            return False
        except Exception as error:
            self.rows.append(replace(failed, reason=f"cannot run the model: {_cause(error)}"))
            return False
        self._expected = self._expected or results
        self.rows.append(self._measured(row, results, (lambda: [*first()]) if timed else None))
        return True

    def add_library(self) -> str:
        """Adds the library as the first row, and returns the name of the reference."""
        if not self._expected:
            raise self._no_reference()
        if self._resized:
            notices.warning(
                f"The engines were given other sizes than the file's: {'; '.join(self._resized)}."
            )
        reference = next(row.name for row in self.rows if row.status == "measured")
        row = EngineResult("Tilewright", "measured", VERSION)
        call = partial(run_calls, self._library, self._inputs[0])
        self.rows.insert(0, self._measured(row, self._results, call))
        return reference

    def timed_rows(self) -> tuple[EngineResult, ...]:
        seconds = take_turns(self._calls)
        return tuple(replace(row, seconds=seconds.get(row)) for row in self.rows)

    def _measured(
        self, row: EngineResult, results: list[Tensors], call: Callable[[], object] | None
    ) -> EngineResult:
        """The row with its errors. Any call is kept for timing."""
        outputs = output_errors(results, self._expected)
        row = replace(row, error=max(y.error for y in outputs), outputs=outputs)
        if call:
            self._calls[row] = call
        return row

    def _no_reference(self) -> TilewrightError:
        model, missing = self._job.model, [x.name for x in self.rows if x.status != "failed"]
        if len(missing) == len(self.rows):
            return InputError(
                f"Comparing {model} needs {' or '.join(missing)}, and neither is installed. "
                f"Run {INSTALL}."
            )
        if self._resized:
            remedy = (
                f"The sizes differ: {'; '.join(self._resized)}. Give the model that the library "
                "was compiled from, and export it with those sizes or with those axes open."
            )
        else:
            step = "Install the other engine" if missing else "Upgrade the engines"
            command = INSTALL if missing else f"{INSTALL} --upgrade --upgrade-strategy eager"
            remedy = f"Check that the file is a whole ONNX or TFLite model. {step} with {command}."
        causes = [f"  {row.name} {row.reason or 'is not installed'}" for row in self.rows]
        return InputError("\n".join([f"No engine can run {model}:", *causes, remedy]))


def _cause(error: Exception) -> str:
    """An engine's message in one short line, without OpenVINO's lines that only name its source."""
    text = re.sub(r"(?m)^(Exception from|Check '.*' failed at) \S+:\d+:$", "", str(error))
    text = " ".join(text.split()) or type(error).__name__
    if len(text) <= REASON_LENGTH:
        return text
    half = REASON_LENGTH // 2  # the middle of a long one is mostly a C++ signature
    return f"{text[:half]} ... {text[-half:]}"


def _warn_about(job: CompareJob, library: Model, own: EngineResult, reference: str) -> None:
    """Gives notice of whatever changes the meaning of the figures."""
    target = library._manifest.target
    if job.samples is None:
        notices.warning(
            "No --samples were given, so the inputs are seeded random numbers. "
            "The errors on real inputs may be larger or smaller."
        )
    if target == EMULATED:
        notices.warning("The library's time is an emulator's. It says nothing about a GPU.")
    elif is_for_gpu(target):
        notices.warning("The library runs on a GPU, and the other engines on the CPU.")
    if any(map(_is_unrelated, own.outputs)):
        notices.warning(
            f"The results of {job.library} are far from {reference}'s. It may have been compiled "
            f"from a model with other weights. Compile {job.model} again, and if the difference "
            "stays, please report it."
        )


def _is_unrelated(output: OutputError) -> bool:
    """Whether an output is further from the reference's than rounding is likely to explain."""
    if math.isfinite(output.error):
        return output.error > UNRELATED_ERROR
    return output.unequal > output.values / 2 and output.largest_difference > UNRELATED_STEPS
