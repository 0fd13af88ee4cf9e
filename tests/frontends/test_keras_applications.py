"""The layers of `keras.applications`, and 3-D layers, in files that Keras 3 wrote."""

import json
import shutil
import tarfile
import zipfile

import h5py
import numpy as np
import pytest

from support.nets import assert_same
from support.paths import FIXTURES
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tarfile.open(FIXTURES / "keras/applications.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("keras"), filter="data")
    return folder


@pytest.mark.parametrize("suffix", ["h5", "keras"])
@pytest.mark.parametrize("name", ["blocks", "volumes"])
def test_it_matches_keras(name, suffix, files):
    graph = load_model(files / f"{name}.{suffix}", {"image": sample_shape(files, name)}).graph
    results = graph.evaluate(dict(np.load(files / f"{name}.inputs.npz")))
    assert_same(list(results.values()), list(np.load(files / f"{name}.expected.npz").values()))


def sample_shape(files, name):
    return np.load(files / f"{name}.inputs.npz")["image"].shape


def edited_h5(original, folder, edit):
    with h5py.File(path := shutil.copy(original, folder), "r+") as file:
        file.attrs["model_config"] = edit(file.attrs["model_config"])
    return folder / path.rpartition("/")[2]


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("_pointwise_conv_2", "_mine", "LayerScale"),
        ("_layer_scale", "_mine", "StochasticDepth"),
        ("block8_1_conv", "mine", "CustomScaleLayer"),
        ('"init_values"', '"start"', "LayerScale"),
        ('"drop_path_rate"', '"survival"', "StochasticDepth"),
    ],
)
def test_a_namesake_in_an_h5_is_the_users(old, new, kind, files, tmp_path):
    path = edited_h5(files / "blocks.h5", tmp_path, lambda config: config.replace(old, new))
    with pytest.raises(InputError, match=f"a custom layer named {kind}"):
        load_model(path)


@pytest.mark.parametrize("module", ["my_layers", "keras.layers", "keras_hub.applications"])
def test_a_namesake_from_another_module_is_the_users(module, files, tmp_path):
    path = tmp_path / "edited.keras"
    with zipfile.ZipFile(files / "blocks.keras") as source, zipfile.ZipFile(path, "w") as edited:
        for name in source.namelist():
            content = source.read(name)
            if name == "config.json":
                content = content.decode().replace("keras.src.applications.convnext", module)
            edited.writestr(name, content)
    with pytest.raises(InputError, match=r"custom layer named LayerScale|LayerScale \(custom\)"):
        load_model(path)


def test_a_3d_upsampling_that_interpolates_is_the_users(files, tmp_path):
    def interpolating(text):
        config = json.loads(text)
        for layer in config["config"]["layers"]:
            if layer["class_name"] == "UpSampling3D":
                layer["config"]["interpolation"] = "bilinear"
        return json.dumps(config)

    with pytest.raises(InputError, match="a custom layer named UpSampling3D"):
        load_model(edited_h5(files / "volumes.h5", tmp_path, interpolating))
