"""Builds a small network, tunes it, compiles it, checks it, and times it against the fallback.

Then it does the same within an error budget of 1%.

python demo.py FOLDER
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright


def write_network(path):
    """An encoder, a transposed convolution back up, and a classifier, with seeded weights."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def add(op_type, x, *shapes, **attributes):
        name = f"{op_type.lower()}{len(nodes)}"
        operands = [f"{name}.{index}" for index in range(len(shapes))]
        for operand, shape in zip(operands, shapes, strict=True):
            values = rng.normal(size=shape) * (2 / max(200, np.prod(shape[1:]))) ** 0.5
            weights.append(numpy_helper.from_array(values.astype(np.float32), operand))
        nodes.append(helper.make_node(op_type, [x, *operands], [name], name, **attributes))
        return name

    def conv(x, before, after, kernel, stride=1):
        shapes = ((after, before, kernel, kernel), (after,))
        return add("Relu", add("Conv", x, *shapes, strides=[stride] * 2, pads=[kernel // 2] * 4))

    x = conv(conv("image", 3, 24, 5, stride=2), 24, 72, 3, stride=2)
    x = conv(conv(x, 72, 72, 3), 72, 144, 3, stride=2)
    x = add("Relu", add("ConvTranspose", x, (144, 20, 4, 4), (20,), strides=[2, 2], pads=[1] * 4))
    x = add("Flatten", add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    x = add("Gemm", x, (100, 20 * 10 * 10), (100,), transB=1)
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 80, 80])
    scores = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 100])
    graph = helper.make_graph(nodes, "demo", [image], [scores], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    if Path(path).exists() and onnx.load(path, load_external_data=False).graph != model.graph:
        sys.exit(f"{path} is not the demo's network, so it is kept. Give another folder.")
    onnx.save(model, path)


def write_samples(folder):
    """Inputs to measure the error on. For your own model, save real ones."""
    folder.mkdir(exist_ok=True)
    for index in range(16):
        image = np.random.default_rng(index).standard_normal((1, 3, 80, 80), np.float32)
        if not (path := folder / f"{index}.npz").exists():
            np.savez(path, image=image)


def command(folder, line):
    print(f"\n$ tilewright {line}", flush=True)
    subprocess.run([sys.executable, "-m", "tilewright", *line.split()], cwd=folder, check=True)


def race(libraries):
    """The libraries take turns, so that drift in the machine's speed hits them alike."""
    models = [tilewright.load(library) for library in libraries]
    feeds = {"image": np.random.default_rng(0).standard_normal((1, 3, 80, 80), np.float32)}
    times = [[] for _ in models]
    for _ in range(20):
        for model, own in zip(models, times, strict=True):
            for _ in range(50):
                start = time.perf_counter()
                model.run(feeds)
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_network(folder / "net.onnx")
    write_samples(folder / "samples")
    command(folder, "tune net.onnx -o log.db --time 10s")
    command(folder, "compile net.onnx --tuning-log log.db -o tuned.so --strict --verify")
    budget = "--max-error 0.01 --samples samples"
    command(folder, f"tune net.onnx -o log.db --time 10s {budget}")
    command(folder, f"compile net.onnx --tuning-log log.db -o narrow.so --strict --verify {budget}")
    tilewright.compile(folder / "net.onnx", folder / "fallback.so", verify=True)
    fallback, tuned, narrow = race([folder / f"{x}.so" for x in ("fallback", "tuned", "narrow")])
    error = tilewright.load(folder / "narrow.so").accuracy.error
    print(f"\nfallback   {fallback * 1e3:.3f} ms")
    print(f"tuned      {tuned * 1e3:.3f} ms  ({fallback / tuned:.2f}x)")
    print(f"within 1%  {narrow * 1e3:.3f} ms  ({fallback / narrow:.2f}x, error {error:.2g})")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
