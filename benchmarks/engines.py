"""Each engine as a function from one array to another, and their times on one array."""

import importlib.util
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

import tilewright
from tilewright.comparison import timing
from tilewright.comparison.engines import LiteRt, OnnxRuntime, OpenVino


def tilewright_engine(library, threads):
    model = tilewright.load(library, threads)
    name = model.inputs[0].name
    return lambda x: next(iter(model.run({name: x}).values()))


def _on_one_array(kind, model, threads, **options):
    run = kind(Path(model), threads, **options).prepare()
    return lambda x: run([x])[0]


onnxruntime_engine = partial(_on_one_array, OnnxRuntime)
openvino_engine = partial(_on_one_array, OpenVino)
litert_engine = partial(_on_one_array, LiteRt)


def ncnn_engine(model, threads):
    """None unless both ncnn and its converter, pnnx, are installed."""
    converter = importlib.util.find_spec("pnnx")
    if not (converter and importlib.util.find_spec("ncnn")):
        return None
    import ncnn

    program = Path(converter.origin).with_name("pnnx")  # run directly, it does not need PyTorch
    subprocess.run(
        [program, model.name, "fp16=0"], cwd=model.parent, check=True, capture_output=True
    )
    net = ncnn.Net()
    net.opt.num_threads = threads
    for shortcut in ("fp16_storage", "fp16_packed", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{shortcut}", False)
    net.load_param(str(model.with_suffix(".ncnn.param")))
    net.load_model(str(model.with_suffix(".ncnn.bin")))

    def run(x):
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0] if x.ndim == 4 else x))  # it has no batch axis
            return np.array(extractor.extract("out0")[1])

    return run


def take_turns(engines, x, **options):
    return timing.take_turns({name: partial(run, x) for name, run in engines.items()}, **options)


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)
