"""Random numbers have their distributions, and follow from the seed, the call and the node."""

import math

import numpy as np
import pytest

import tilewright
from support import in_process
from support.lite import Lite
from support.nets import Net, assert_same
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.random import threefry

COUNT = 40_000
FAR = 2.5 / math.sqrt(COUNT)  # a Kolmogorov-Smirnov distance that chance exceeds once in 100,000


def distance(values, cdf):
    ordered = np.sort(values.ravel().astype(float))
    return np.abs(np.vectorize(cdf)(ordered) - np.arange(len(ordered)) / len(ordered)).max()


def normal_cdf(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


@pytest.mark.parametrize(
    ("counter", "key", "bits"),
    [  # the known answers of Random123 for threefry2x32 with 20 rounds, second word first
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x85A308D3_243F6A88, 0x03707344_13198A2E, 0x483DF7A0_C4923A9C),
    ],
)
def test_the_generator_is_threefry(counter, key, bits):
    assert threefry(np.uint64([counter]), np.uint64([key])) == [bits]


@pytest.mark.parametrize("level", [0, 3])
def test_each_operator_has_its_distribution_and_the_numbers_of_the_reference(level, tmp_path):
    n, shares = Net(), np.array([[0.1, 0, 0.6, 0.3], [0.25] * 4])
    x = n.input(2, 100, COUNT // 200)
    with np.errstate(divide="ignore"):
        logits = n.input(values=np.log(shares) + 7)
    n.returning(
        n.RandomNormal(shape=[COUNT], mean=3.0, scale=2.0),
        n.RandomNormalLike(x, seed=1.0),
        n.RandomNormalLike(x, seed=1.0),
        n.RandomUniform(shape=[COUNT // 8, 8], low=-1.0, high=3.0),
        n.RandomUniformLike(n.Cast(x, to=7), dtype=10),
        n.Bernoulli(n.input(values=np.tile([0, 0.2, 1], (COUNT, 1))), dtype=9),
        n.Multinomial(logits, sample_size=COUNT, dtype=7),
    )
    path = n.save(tmp_path / "net.onnx")
    results = in_process.outputs(path, n.feeds, opt_level=level)
    assert_same(results, load_model(path).graph.evaluate(n.feeds).values())
    assert [(y.dtype, y.shape) for y in results[:4]] == [
        (np.float32, shape) for shape in ((COUNT,), *[n.feeds[x].shape] * 2, (COUNT // 8, 8))
    ]
    shifted, first, second, uniform, halves, flags, classes = results
    assert distance((shifted - 3) / 2, normal_cdf) < FAR and distance(first, normal_cdf) < FAR
    assert distance(uniform, lambda y: (y + 1) / 4) < FAR
    assert halves.dtype == np.float16 and halves.max() < 1 and distance(halves, float) < FAR
    for a, b in ((first, second), (first[0], first[1]), (shifted[1:], shifted[:-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 3 * FAR
    assert not flags[:, 0].any() and flags[:, 2].all() and abs(flags[:, 1].mean() - 0.2) < FAR
    found = np.array([np.bincount(row, minlength=4) for row in classes]) / COUNT
    assert np.abs(found - shares).max() < FAR and found[0, 1] == 0


def test_tflite_draws_them_too(tmp_path):
    m = Lite()
    x = m.input(1, values=[0])
    drawn = [
        draw([COUNT], dtype="float32", seed=5)
        for draw in (m.RANDOM_UNIFORM, m.RANDOM_UNIFORM, m.RANDOM_STANDARD_NORMAL)
    ]
    path = m.returning(*(m.ADD(x, y) for y in drawn)).save(tmp_path / "net.tflite")
    first, second, normal = in_process.outputs(path, m.feeds)
    assert distance(first, float) < FAR and distance(normal, normal_cdf) < FAR
    assert (first != second).mean() > 0.99


def noisy_lookup():
    n = Net()
    picked = n.Gather(n.weights(5, 3), n.input("b", "t", name="ids", dtype="int64"))
    return n.returning(n.Add(picked, n.RandomNormalLike(picked), output="y"))


def test_the_seed_and_the_calls_that_succeed_decide_the_numbers_at_every_size(tmp_path):
    path, feeds = noisy_lookup().save(tmp_path / "net.onnx"), {"ids": np.ones((2, 7), np.int64)}
    flags = {"input_shapes": "ids:[1..3,1..9]", "verify": True}
    library = tilewright.compile(path, tmp_path / "net.so", **flags).library
    with tilewright.load(library) as model, model.new_context(threads=1) as other:
        first, second = (model.run(feeds)["y"] for _ in range(2))
        assert_same([first], in_process.outputs(path, feeds, input_shapes="ids:[2,7]"))
        assert (first != second).all()
        np.testing.assert_array_equal(other.run(feeds)["y"], first)

        model.seed(2**64 - 1)
        assert (model.run(feeds)["y"] != first).all()
        model.seed(0)
        np.testing.assert_array_equal(model.run(feeds)["y"], first)
        with pytest.raises(InputError, match="index"):
            model.run({"ids": feeds["ids"] * 9})
        model.reset()
        np.testing.assert_array_equal(model.run(feeds)["y"], second)

        model.seed(0)
        model._take_context()  # as if another thread's call were running
        assert (model.run(feeds)["y"] != first).all()
        for seed in (-1, 2**64, 0.5, None):
            with pytest.raises(InputError, match="seed"):
                model.seed(seed)


@pytest.mark.parametrize("target", ["cuda:sm_80", "cortex-m4"])
def test_a_target_without_a_seed_refuses_the_node(target, tmp_path):
    path = noisy_lookup().save(tmp_path / "net.onnx")
    output = tmp_path / ("net.so" if "cuda" in target else "net.a")
    with pytest.raises(InputError, match=r"random numbers, which the node 'randomnormallike1'"):
        tilewright.compile(path, output, target=target, input_shapes="ids:[1,2]")


def test_a_changed_batch_does_not_give_its_samples_the_same_noise(tmp_path):
    n = Net()
    x = n.input(1, 4)
    path = n.returning(n.Add(x, n.RandomNormalLike(x))).save(tmp_path / "net.onnx")
    with pytest.raises(InputError, match="same random numbers"):
        load_model(path, "x0:[3,4]")
