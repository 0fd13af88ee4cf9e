"""Writes job files and small models, and reads what a night has published."""

import json

import numpy as np

from support.nets import Net

HEAD = 'log = "tuning.db"\noutput = "artifacts"\ntime = "1h"\n'


def write_job(folder, *models, trials=0):
    """Each model is a dict of its keys."""
    lines = [f"{HEAD}trials = {trials}"]
    for model in models:
        lines += ["[[models]]", *(f"{key} = {json.dumps(value)}" for key, value in model.items())]
    (folder / "nightly.toml").write_text("\n".join(lines))
    return folder / "nightly.toml"


def write_dense(path, seed=0, rows=9, layer="gemm"):
    n = Net(seed=seed)
    y = n.Gemm(n.input(rows, 21, name="x"), n.weights(21, 19), n.weights(19), output=layer)
    return n.returning(n.Softmax(n.Relu(y))).save(path)


def published(folder):
    """Each file with its content, and with what would show that it was written again."""
    files = sorted((folder / "artifacts/current").iterdir())
    return {f.name: (f.read_bytes(), f.stat().st_ino, f.stat().st_mtime_ns) for f in files}


def summary(folder):
    return json.loads((folder / "artifacts/summary.json").read_text())


def outcomes(folder):
    return {library["library"]: library["outcome"] for library in summary(folder)["libraries"]}


def write_deep_dense(path, layer="product"):
    """One layer, whose error is above 2e-4 in int16, and well below that in int16/32."""
    n = Net()
    weights = n.weights(1024, 64)
    weights[0] = 0  # so an outlier in that channel adds only to the error
    return n.returning(n.MatMul(n.input(24, 1024, name="x"), weights, output=layer)).save(path)


def int16_is_faster(schedule):
    """Scripted times in which only int16 gains, since every CPU has that."""
    words = schedule.template.task.title.split()
    return 1e-5 if "int16" in words else 2e-5 if "int16/32" in words else 1e-4


def write_samples(folder, seed=0, outlier=0):
    """Inputs of `write_deep_dense`. An outlier leaves a row's other values fewer steps."""
    folder.mkdir(exist_ok=True)
    for at, x in enumerate(np.random.default_rng(seed).normal(size=(8, 24, 1024))):
        x[:, 0] += outlier
        np.savez(folder / f"{at}.npz", x=x.astype(np.float32))
    return folder
