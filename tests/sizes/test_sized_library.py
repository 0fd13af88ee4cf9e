"""A library that takes several sizes, from `compile` to `Model.run` and `tilewright run`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright
from support import token_models
from support.nets import Net, assert_same
from support.token_models import WORDS, Peer, compiled, token_feeds
from tilewright.compiler.weight_layout import DistinctWeights
from tilewright.runtime import manifest
from tilewright.search_space.schedule import Schedule


def dense_net(depth=4, columns=3):
    n = Net()
    return n.returning(n.MatMul(n.input("rows", depth, name="x"), n.weights(depth, columns)))


def test_it_shows_its_ranges(encoder_library, library):
    model = tilewright.load(encoder_library)
    assert [(x.min_shape, x.shape) for x in model.inputs] == [((1, 1), (3, 7))] * 2
    assert [x.shape_text for x in model.outputs] == ["[1..3,1..7,5]"]
    assert (model.input_sets, model.state) == ((model.inputs,), ())
    (image,) = tilewright.load(library).inputs
    assert image.min_shape == image.shape == (1, 3, 24, 24)


def test_threads_may_call_it_at_once_with_different_sizes(encoder_library):
    model, peer = tilewright.load(encoder_library), Peer(token_models.encoder())
    rng = np.random.default_rng(0)
    calls = [token_feeds(rng.integers(WORDS, size=x)) for x in ((1, 1), (3, 7), (2, 4), (1, 6))]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda feeds: [model.run(feeds) for _ in range(50)], calls))
    for feeds, repeated in zip(calls, results, strict=True):
        assert_same([own["hidden"] for own in repeated], peer.run(feeds) * 50)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (
            token_feeds(np.zeros((4, 2))),
            r"Axis 0 of the input 'input_ids' has the length 4, and must have 1 to 3\. "
            r"The library takes input_ids:\[1..3,1..7\]",
        ),
        (
            token_feeds([1, 2], 3),
            "Axis 1 of the input 'attention_mask' has the length 3, and axis 1 of the input "
            "'input_ids' has 2",
        ),
        (token_feeds([[[1]]]), r"shape \[1, 1, 1\], and the library takes \[1..3, 1..7\]"),
        (token_feeds([1]) | {"input_ids": np.int32([[1]])}, "is int32.*astype"),
    ],
)
def test_a_wrong_input_is_named(feeds, message, encoder_library):
    with pytest.raises(tilewright.InputError, match=message):
        tilewright.load(encoder_library).run(feeds)


def test_several_sets_of_sizes(tmp_path, cli):
    n = Net()
    n.returning(n.Conv(n.input(1, 2, "h", "w", name="image"), n.weights(4, 2, 3, 3)))
    path, library = n.save(tmp_path / "m.onnx"), tmp_path / "m.so"
    sets = ["image:[1,2,5,9]", "image:[1,2,8,4]"]
    done = cli(
        "compile", path, "-o", library, *(x for own in sets for x in ("--input-shapes", own))
    )
    assert f"It takes {' or '.join(sets)}, in 2 variants." in done.out
    model = tilewright.load(library)
    assert [own.shape for (own,) in model.input_sets] == [(1, 2, 5, 9), (1, 2, 8, 4)]
    for shape in ((1, 2, 8, 4), (1, 2, 5, 9)):
        feeds = {"image": n.rng.random(shape, np.float32)}
        assert_same(model.run(feeds).values(), Peer(n).run(feeds))
    with pytest.raises(tilewright.InputError, match=r"Axis 3 .* must have 4\. .*5,9\] or image"):
        model.run({"image": np.zeros((1, 2, 8, 5), np.float32)})


def test_variants_share_their_weights_and_all_are_reported(tmp_path, cli):
    path = dense_net(512, 500).save(tmp_path / "m.onnx")
    words = ["compile", path, "-o", tmp_path / "m.so", "--input-shapes", "x:[1..20,512]"]
    result = json.loads(cli(*words, "--json", "--dump-code", "ir").out)
    titles = [task["title"].split()[1] for task in result["tasks"]]
    assert (result["variants"], titles) == (3, ["1x512", "8x512", "20x512"])
    assert [(x["min_shape"], x["shape"]) for (x,) in result["input_sets"]] == [
        ([1, 512], [20, 512])
    ]
    assert (tmp_path / "m.so").stat().st_size < 1.2 * path.stat().st_size
    assert (tmp_path / "m.ir").read_text().count(" 'matmul0'") == 3
    assert "3 of 3 tasks are not tuned" in cli(*words, "--strict").err


def test_shared_weights_are_packed_once(tmp_path, monkeypatch):
    packed, pack = [], Schedule.packed
    monkeypatch.setattr(Schedule, "packed", lambda *args: packed.append(args) or pack(*args))
    compiled(dense_net(64, 300), tmp_path, "x:[1..20,64]")
    assert len(packed) == 1


def test_equal_weights_get_one_place_and_nearly_equal_ones_their_own():
    weights, layout = np.zeros((64, 128), np.float32), DistinctWeights(64)
    other_sign = weights.copy()
    other_sign[0, 1] = -0.0  # not among the sampled elements
    arrays = [weights.T, weights.reshape(64, 2, 64).transpose(1, 2, 0), weights.copy().T]
    arrays += [weights.T.flatten(), other_sign.T]
    offsets = [layout.add(at, array.view).offset for at, array in enumerate(arrays)]
    assert offsets == [0, 0, 0, 0, weights.nbytes]


def test_an_earlier_release_refuses_it_but_not_a_library_of_one_size(
    encoder_library, library, monkeypatch
):
    monkeypatch.setattr(manifest, "FORMAT", 1)
    with pytest.raises(tilewright.InputError, match="newer Tilewright"):
        tilewright.load(encoder_library)
    with library.open("rb") as file:
        fields = json.loads(manifest._section(file, manifest.SECTION))
    assert (fields["format"], list(fields["inputs"][0])) == (1, ["name", "shape", "dtype"])
    assert " ".join(fields["kernels"][0]) == "layer title stages flops bytes schedule template"


@pytest.mark.parametrize(("target", "name"), [("cuda:sm_90", "m.so"), ("cortex-m4", "m.a")])
@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        ({"input_shapes": "x:[1..4,4]"}, "ranges"),
        ({"input_shapes": ["x:[1,4]", "x:[2,4]"]}, "several sets of sizes"),
        ({"input_shapes": "x:[1..4,4]", "state": "x=matmul0"}, "(--state|ranges)"),
    ],
)
def test_other_targets_refuse_by_name(target, name, flags, missing, tmp_path):
    path = dense_net(4, 4).save(tmp_path / "m.onnx")
    with pytest.raises(tilewright.InputError, match=f"{target}.* does not support .*{missing}"):
        tilewright.compile(path, tmp_path / name, target=target, **flags)


def test_the_run_command(decoder_library, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("tilewright.cli.run.TIMING_SECONDS", 0)
    done = cli("run", decoder_library, "--print-time", "--json")
    assert "input_ids:[1,4] attention_mask:[1,4]" in done.err
    assert json.loads(done.out)["outputs"][0]["shape"] == [1, 4, WORDS]
    np.savez(tmp_path / "x.npz", **(feeds := token_feeds([3, 4])))
    cli("run", decoder_library, "--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz")
    assert_same(np.load(tmp_path / "y.npz").values(), token_models.decoder_peer().run(feeds))


def test_the_profile_counts_one_variant_at_its_true_size(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("tilewright.cli.profile.PROFILE_SECONDS", 0)
    monkeypatch.setattr("tilewright.cli.profile.measure_limits", lambda target: None)
    library = compiled(dense_net(), tmp_path, "x:[1..20,4]")
    np.savez(tmp_path / "x.npz", x=np.ones((5, 4), np.float32))
    done = cli("run", library, "--inputs", tmp_path / "x.npz", "--profile", "--json")
    (kernel,) = json.loads(done.out)["profile"]["kernels"]
    assert kernel["title"].startswith("dense 8x4")
    assert kernel["gflops"] * kernel["seconds"] * 1e9 == pytest.approx(2 * 5 * 4 * 3)
