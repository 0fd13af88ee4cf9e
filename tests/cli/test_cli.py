"""What the commands print."""

import json
import os
import pty
import re
from contextlib import suppress

import numpy as np
import pytest

import tilewright
from support import processes
from support.nets import Net, assert_same, small_net
from tilewright.graph.frontends.common.input_shapes import parse_shapes
from tilewright.measure.evaluate.roofline import Limits


def test_the_three_commands(cli, model, tmp_path):
    log, library, net = tmp_path / "log.db", tmp_path / "m.so", small_net()
    tuned = cli("tune", model, "-o", log, "--trials", 5, "--json")
    assert json.loads(tuned.out)["trials"] == 5
    assert re.search(r"conv2d .*: 1 trial, best [\d.]+ .s, gain 1.00x\n", tuned.err)

    compiled = cli("compile", model, "--tuning-records", log, "--output", library, "--json")
    tasks = json.loads(compiled.out)["tasks"]
    assert [(task["schedule"], task["reason"]) for task in tasks] == [("tuned", None)] * 3

    np.savez_compressed(tmp_path / "x.npz", **net.feeds)
    files = ["--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz"]
    ran = cli("run", library, *files, "--print-time")
    assert re.search(r"logits +float32 +\[1, 10\].*\nTime: median [\d.]+ .s", ran.out)
    assert_same(np.load(tmp_path / "y.npz").values(), net.expected())


def test_compile_says_why_and_strict_fails(cli, model, tmp_path):
    assert cli("compile", model, "-o", tmp_path / "m.so").out.count("fallback: no tuning log") == 3
    assert cli("compile", model, "-o", tmp_path / "m.so", "--strict").code == 1


def test_tasks(cli, model):
    listed = json.loads(cli("tasks", model, "--json").out)["tasks"]
    assert [len(task["layers"]) for task in listed] == [1, 2, 1]
    for template in listed[1]["templates"]:
        assert template["size"] == np.prod([len(values) for values in template["knobs"].values()])
    assert f"{listed[1]['id']}  conv2d 1x24x24x16 k3x3 -> 16" in cli("tasks", model).out


def test_open_axes(cli, tmp_path):
    n = Net()
    batch = n.returning(n.Relu(n.input("batch", 4, name="in/put:0"))).save(tmp_path / "batch.onnx")
    assert "using [1,4]" in cli("compile", batch, "-o", tmp_path / "m.so").err
    assert (
        cli("compile", batch, "-o", tmp_path / "m.so", "--input-shapes", "in/put:0:[5,4]").err == ""
    )
    assert json.loads(cli("run", tmp_path / "m.so", "--json").out)["outputs"][0]["shape"] == [5, 4]


def test_input_shapes_as_people_write_them():
    shapes = parse_shapes(" a:0:[1, 3 ,2], b/c:[None,10] scalar:[]\n")
    assert shapes == {"a:0": (1, 3, 2), "b/c": (None, 10), "scalar": ()}


@pytest.mark.slow
def test_a_terminal_gets_a_live_table(model, tmp_path, monkeypatch):
    monkeypatch.setitem(processes.ENVIRONMENT, "TERM", "xterm")
    monkeypatch.setitem(processes.ENVIRONMENT, "COLUMNS", "120")
    ours, theirs = pty.openpty()
    words = ["tune", model, "-o", tmp_path / "log.db", "--time", "10m", "--trials", 30]
    process = processes.start_python("-m", "support.load", *words, stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # the terminal's way to say that it was closed
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert "30 trials" in process.communicate()[0]
    for text in (b"s left", b"trials", b"best", b"gain", b"\x1b[2K"):
        assert text in screen


def test_axes_of_one_name_get_one_size(cli, tmp_path):
    n = Net()
    model = n.returning(n.Add(n.input("N", 4), n.input("N", 4))).save(tmp_path / "m.onnx")
    assert cli("compile", model, "-o", tmp_path / "m.so", "--input-shapes", "x0:[8,4]").err == ""
    assert [info.shape for info in tilewright.load(tmp_path / "m.so").inputs] == [(8, 4)] * 2


def test_profile(cli, model, log, tmp_path):
    cli("compile", model, "-o", tmp_path / "m.so", "--tuning-log", log, "--threads", 2)
    profile = json.loads(cli("run", tmp_path / "m.so", "--profile", "--json").out)["profile"]
    kernels = profile["kernels"]
    assert [k["schedule"] for k in kernels] == ["tuned"] * 3 + [None, None, "tuned"]
    assert sum(k["share"] for k in kernels) == pytest.approx(1)
    stem = kernels[0]
    assert stem["gflops"] * 1e9 * stem["seconds"] == pytest.approx(2 * 24 * 24 * 27 * 16)
    assert all(0 < k["share_of_peak"] < 3 for k in kernels if k["schedule"])  # Winograd passes 1
    assert re.search(
        r"stem +conv2d .*% +tuned conv", cli("run", tmp_path / "m.so", "--profile").out
    )


def test_a_profile_sums_repeated_layers_and_lists_all_on_request(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.cli.profile.PROFILE_SECONDS", 0)
    monkeypatch.setattr("tilewright.cli.profile.MOST_ROWS", 2)
    monkeypatch.setattr("tilewright.cli.profile.measure_limits", lambda _: Limits(1e11, 1e10))
    cli("compile", model, "-o", library := tmp_path / "m.so")
    profile = json.loads(cli("run", library, "--profile", "--json").out)["profile"]
    for entries in (profile["kinds"], profile["groups"]):
        times = [entry["seconds"] for entry in entries]
        assert times == sorted(times, reverse=True)
        assert sum(times) == pytest.approx(profile["seconds"])
    assert sorted(len(group["layers"]) for group in profile["groups"]) == [1, 1, 1, 1, 2]
    (convolutions,) = (entry for entry in profile["kinds"] if entry["kind"] == "conv2d k3x3")
    flops = convolutions["gflops"] * 1e9 * convolutions["seconds"]
    assert flops == pytest.approx(2 * 24 * 24 * 9 * 16 * (3 + 16 + 16))
    assert re.search(r"Not shown: [34] more calls", cli("run", library, "--profile").out)
    listing = cli("run", library, "--profile-all").out
    layers = [
        line.split()[0] for line in listing[listing.index("\nlayer") :].splitlines()[2:] if line
    ]
    assert layers[:6] == [kernel["layer"] for kernel in profile["kernels"]]


def test_flags_that_list_things_add_up(cli, tmp_path):
    n = Net()
    model = n.returning(n.Relu(n.input("A", 4)), n.Neg(n.input("B", 4))).save(tmp_path / "m.onnx")
    shapes = ["--input-shapes", "x0:[2,4]", "--input-shapes", "x1:[3,4]"]
    others = ["--dump-code", "ir", "--dump-code", "ll", "--threads", 1, "--threads", 1, "--json"]
    done = cli("compile", model, "-o", tmp_path / "m.so", *shapes, *others)
    assert len(json.loads(done.out)["dumps"]) == 2
    assert [info.shape for info in tilewright.load(tmp_path / "m.so").inputs] == [(2, 4), (3, 4)]


def test_repeated_task_ids_add_up(cli, model, tmp_path):
    ids = [task["id"] for task in json.loads(cli("tasks", model, "--json").out)["tasks"]][:2]
    flags = [f"--tasks={task_id}" for task_id in ids]
    done = cli("tune", model, "-o", tmp_path / "log.db", "--trials", 0, "--json", *flags)
    assert [task["id"] for task in json.loads(done.out)["tasks"]] == ids


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tasks MODEL --input-shapes image:[1,3,24,24],image:[2,3,24,24]", "two"),
        ("compile MODEL -o a.so --output=b.so", "--output or -o is given 2 times"),
        ("compile MODEL -o a.so -O1 -O2", "-O or --opt-level is given"),
        ("compile MODEL -o a.so --tuning-log a.db --tuning-records b.db", "--tuning-log"),
        ("tune MODEL -o a.db --target x86-64-v2 --target x86-64-v3", "--target is given"),
        ("run a.so --inputs a.npz --inputs b.npz", "--inputs is given"),
        ("log prune a.db --keep 500 --keep 1", "--keep is given"),
    ],
)
def test_a_repeated_flag_drops_no_value(words, message, cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli(*(model if word == "MODEL" else word for word in words.split()))
    assert (done.code, message in done.err, list(tmp_path.iterdir())) == (2, True, []), done
