"""A text-to-speech model, whose phonemes have a range and whose frames depend on the data."""

import numpy as np
import pytest

import tilewright
from support.nets import assert_same, onnxruntime_outputs
from support.padded import PaddedGraph, ranged
from support.vits import SYMBOLS, small_voice
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.common.import_options import parse_options
from tilewright.graph.frontends.load import load_variants
from tilewright.graph.ops.layers import Layer
from tilewright.graph.ops.padded import Regroup

BOUND = 500


def sentence(length, noise=0):
    ids = np.random.default_rng(length).integers(SYMBOLS, size=(1, length))
    return {"ids": ids, "noise": np.float32([noise])}


@pytest.mark.slow
def test_one_library_speaks_sentences_of_any_length(tmp_path):
    n = small_voice()
    flags = {"input_shapes": "ids:[1,4..16]", "size_bound": BOUND, "verify": True}
    library = tilewright.compile(
        n.save(tmp_path / "net.onnx"), tmp_path / "net.so", **flags
    ).library
    with tilewright.load(library) as model:
        for length in (16, 4, 5, 6, 9, 15):
            expected = onnxruntime_outputs(n.proto().SerializeToString(), sentence(length))
            assert_same(model.run(sentence(length)).values(), expected)
        takes = []
        for between in (16, 4):  # what a call leaves in the padding must change no bit of the next
            model.run(sentence(between, 50))
            model.seed(7)
            takes += [model.run(sentence(9, 0.5))["audio"] for _ in range(2)]
    np.testing.assert_array_equal(takes[:2], takes[2:])
    assert np.abs(takes[0] - takes[1]).max() > 0.01


def test_every_kernel_on_frames_stops_at_their_true_number(tmp_path):
    path, options = small_voice().save(tmp_path / "net.onnx"), parse_options(size_bound=BOUND)
    variant = load_variants(path, "ids:[1,12..24]", options=options)[-1]
    nodes = [x for x in Workload.of(variant).graph.nodes if x.inputs and x.op.name != "reshape"]
    long = [x for x in nodes if max(x.shape, default=0) >= BOUND and x.size > 2 * BOUND]
    assert [x.name for x in long if not (x.task.extents or getattr(x.op, "halo", None))] == []
    assert sum(isinstance(x.op, Layer) for x in long) == 7
    assert not any(x.op.number_format for x in long), "Winograd may pack these weights as it likes"


@pytest.mark.parametrize("gaps", ["old", "new", "both"])
def test_regrouping_keeps_the_order_of_the_true_elements(gaps):
    p, rows, length = PaddedGraph(), ranged("rows", 0, 3), ranged("length", 0, 19)
    apart, swapped, flat = (
        ((rows, length), (3, 19)),
        ((length, rows), (19, 3)),
        ((rows * length,), (57,)),
    )
    x = p.g.reshape(p.input(2, rows, length), (2, 57))
    for old, new in {
        "old": [(apart, flat)],
        "both": [(apart, swapped)],
        "new": [(apart, flat), (flat, swapped)],
    }[gaps]:
        x = p.g.apply(Regroup(old[1], new[1]), x, *map(p.count, (*old[0], *new[0])))
    p.output(p.g.reshape(p.g.math("neg", x), (2, *new[1])), 2, *new[0])
    p.check()
