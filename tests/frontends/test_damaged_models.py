"""A file that is cut short or altered gives one clear error, or is still a model."""

import io
import json
import os
import random
import zipfile

import pytest

from support.lite import SAME, Lite
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model

DRAWS = 10 * int(os.environ.get("TILEWRIGHT_TEST_DRAWS", 20))
ODD_VALUES = [None, -1, 0, 7, 2**40, 1.5, True, "x", [], [0], [[1, 2]], {}, {"a": 1}]


def small_tflite(dtype):
    m = Lite(dtype)
    x, w = m.input(1, 4, 4, 2), m.weights(2, 3, 3, 2, axis=0)
    y = m.ADD(m.CONV_2D(x, w, m.bias(2, x, w), padding=SAME, stride_h=1, stride_w=1), x)
    y = m.MEAN(m.PAD(y, [[0, 0], [1, 1], [1, 1], [0, 0]], grid=y), [1, 2])
    y = m.FULLY_CONNECTED(m.RESHAPE(y, [1, -1], grid=y), m.weights(3, 2), None)
    return m.returning(m.SOFTMAX(y, beta=1.0, grid=(1 / 256, -128))).content()


@pytest.fixture(
    params=["float32", "int8", "keras2/nested.h5", "keras3/chain.h5", "keras3/chain.keras"]
)
def whole(request, keras_files):
    name = request.param
    return (keras_files / name).read_bytes() if "/" in name else small_tflite(name)


def is_refused(content, path):
    path.write_bytes(content)
    try:
        Workload.of(load_model(path))
    except InputError:
        return True
    return False


def test_every_truncation_is_refused(whole, tmp_path):
    assert not is_refused(whole, tmp_path / "model")
    for size in range(0, len(whole) - 8, len(whole) // 50):
        assert is_refused(whole[:size], tmp_path / "model"), size


@pytest.mark.quick_sample(1)
def test_altered_bytes_raise_nothing_else(whole, tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(DRAWS):
        altered = bytearray(whole)
        for _ in range(rng.choice([1, 3, 10])):
            altered[rng.randrange(len(whole))] = rng.choice([0, 1, 255, rng.randrange(256)])
        refused += is_refused(altered, tmp_path / "model")
    assert refused > DRAWS / 10


def places(nest):
    for key in nest if isinstance(nest, dict) else range(len(nest)):
        if not str(key).endswith("initializer"):
            yield nest, key
            yield from places(nest[key]) if isinstance(nest[key], dict | list) else ()


@pytest.mark.parametrize("name", ["keras2/sequences", "keras3/images", "keras3/nested"])
@pytest.mark.slow
def test_altered_keras_settings_raise_nothing_else(name, keras_files, tmp_path):
    with zipfile.ZipFile(keras_files / f"{name}.keras") as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    rng, refused = random.Random(0), 0
    for _ in range(DRAWS // 4):
        config, content = json.loads(members["config.json"]), io.BytesIO()
        nest, key = rng.choice(list(places(config)))
        nest[key] = rng.choice(ODD_VALUES)
        with zipfile.ZipFile(content, "w") as archive:
            for member, data in (members | {"config.json": json.dumps(config)}).items():
                archive.writestr(member, data)
        refused += is_refused(content.getvalue(), tmp_path / "model")
    assert refused > DRAWS / 40
