"""Races int8 models: TFLite files against LiteRT, and ResNet-50 against ONNX Runtime."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import engines
import tilewright
from engines import print_row
from networks import resnet50
from tilewright.comparison.engines import import_onnxruntime
from tilewright.runtime.random_inputs import sample_array

MOST_STEPS = {".tflite": 1, ".onnx": 8}  # a float's last bit can flip a code, and that spreads


def quantised_resnet50(folder):
    """In QDQ form, with the types that ONNX Runtime is fastest at on x86."""
    import_onnxruntime()  # before the quantiser does, with its telemetry on
    from onnxruntime import quantization

    rng, path = np.random.default_rng(0), folder / "resnet50_qdq.onnx"
    samples = ({"x": rng.standard_normal((1, 3, 224, 224), np.float32)} for _ in range(4))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    types = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    quantization.quantize_static(resnet50(1).save(folder / "float.onnx"), path, Reader(), **types)
    return path


def contest(model, threads, time, folder):
    if model.suffix == ".onnx":
        peer = engines.onnxruntime_engine(model, threads)
        reference = engines.onnxruntime_engine(model, threads, rewrites=False)
    else:
        peer = engines.litert_engine(model, threads)
        reference = engines.litert_engine(model, threads, reference_kernels=True)
    log, racers = folder / "log.db", {"peer": peer}
    log.unlink(missing_ok=True)
    tilewright.tune(model, log, time=time, threads=threads)
    for key, flags in (("untuned", {}), ("tuned", {"tuning_log": log, "strict": True})):
        library = tilewright.compile(model, folder / f"{key}.so", threads=threads, **flags).library
        racers[key] = engines.tilewright_engine(library, threads)
    (spec,) = tilewright.load(library).inputs
    x = sample_array(spec.shape, spec.dtype, np.random.default_rng(1))
    expected = reference(x)
    step = np.ptp(expected) / 255 if expected.dtype.kind == "f" else 1
    off = {
        key: round(np.abs(run(x) - expected.astype(float)).max() / step)
        for key, run in racers.items()
    }
    if max(off["untuned"], off["tuned"]) > MOST_STEPS[model.suffix]:
        sys.exit(f"{model} does not agree with its reference. Steps: {off}")
    times = engines.take_turns(racers, x)
    print_row(
        model.parent.name if model.stem == "model" else model.stem,
        str(threads),
        *(f"{seconds * 1e3:#.3g}" for seconds in times.values()),
        *(f"{times['peer'] / times[key]:.2f}" for key in ("untuned", "tuned")),
        f"{off['tuned']} ({off['peer']})",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help=".tflite files with one input")
    parser.add_argument("--threads", nargs="*", type=int, default=[1, 2], help="for ResNet-50")
    parser.add_argument("--time", default="20s", help="of tuning, for each model")
    arguments = parser.parse_args()
    print_row(
        "model", "threads", "peer", "untuned", "tuned", "ratio untuned", "ratio tuned", "steps off"
    )
    print_row("---", *["---:"] * 7)
    with tempfile.TemporaryDirectory() as name:
        for model in arguments.models:
            contest(model, 1, arguments.time, Path(name))
        for threads in arguments.threads:
            contest(quantised_resnet50(Path(name)), threads, arguments.time, Path(name))


if __name__ == "__main__":
    main()
