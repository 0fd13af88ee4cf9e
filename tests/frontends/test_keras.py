"""Files that Keras 2 and 3 wrote, against their own answers. See fixtures/keras/write.py."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import tilewright
from support.nets import assert_same
from tilewright.errors import InputError

DIALECTS = [f"keras{major}/{{}}.{suffix}" for major in (2, 3) for suffix in ("h5", "keras")]


def check(model, original, folder, **flags):
    feeds = dict(np.load(original.with_suffix(".inputs.npz")))
    shapes = {name: x.shape for name, x in feeds.items()}
    library = tilewright.compile(model, folder / "net.so", input_shapes=shapes, **flags).library
    with tilewright.load(library) as loaded:
        results = loaded.run(feeds)
    assert_same(
        list(results.values()), list(np.load(original.with_suffix(".expected.npz")).values())
    )
    return list(results)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "name", ["images", "pointwise", "sequences", "nested", "operations", "types", "zeros", "chain"]
)
@pytest.mark.quick_sample(7)
def test_it_matches_keras(name, dialect, keras_files, tmp_path):
    model = keras_files / dialect.format(name)
    names = check(model, model, tmp_path, opt_level=0 if dialect == DIALECTS[0] else 3)
    assert names == {"nested": ["a", "b", "c"], "chain": ["scores"]}.get(name, names)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_code_masks_and_training_are_refused_by_name(dialect, keras_files, tmp_path):
    with pytest.raises(InputError) as refusal:
        tilewright.compile(keras_files / dialect.format("refused"), tmp_path / "net.so")
    for words in ("Lambda, at 'plus_one'", "Doubled", "'twice'", "mask_zero", "training=True"):
        assert words in str(refusal.value)


@pytest.mark.parametrize("major", [2, 3])
def test_a_file_of_weights_says_so(major, keras_files, tmp_path):
    with pytest.raises(InputError, match=r"at most its weights.*model\.save\(\)"):
        tilewright.compile(keras_files / f"keras{major}/only.weights.h5", tmp_path / "net.so")


def test_a_saved_model_says_what_to_do(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    for path in (tmp_path, tmp_path / "saved_model.pb"):
        with pytest.raises(InputError, match=r"SavedModel.*\.keras"):
            tilewright.compile(path, tmp_path / "net.so")


@pytest.fixture
def copy(keras_files, tmp_path):
    """A file under a name that says nothing of its format, and its original."""
    return lambda name: (shutil.copy(keras_files / name, tmp_path / "model"), keras_files / name)


def test_a_sequential_of_keras_2_1(copy, tmp_path):
    model, original = copy("keras2/chain.h5")
    with h5py.File(model, "r+") as file:
        first, *layers = json.loads(file.attrs["model_config"])["config"]["layers"]
        layers[:4] = [{"class_name": "Dropout", "config": {"rate": 0.5}}]  # it had no augmentation
        name = first["config"]["name"].removesuffix("_input")
        layers[0]["config"] |= {"batch_input_shape": [None, 6, 5, 3], "name": name}
        config = {"class_name": "Sequential", "config": layers}
        file.attrs["model_config"] = np.bytes_(json.dumps(config))
        file.attrs["keras_version"] = np.bytes_("2.1.6")
    check(model, original, tmp_path)


def test_nested_weights_whose_names_tell_nothing_go_by_their_order(copy, tmp_path):
    model, original = copy("keras2/nested.h5")
    with h5py.File(model, "r+") as file:
        for group in file["model_weights"].values():
            names = list(group.attrs["weight_names"])
            for at, name in enumerate(names):
                group.move(name, f"w{at}")
            del group.attrs["weight_names"]
            for at in range(len(names)):  # as a long list is cut up
                group.attrs[f"weight_names{at}"] = [f"w{at}"]
    check(model, original, tmp_path)


def test_a_file_saved_on_windows(copy, tmp_path):
    model, original = copy("keras2/chain.keras")
    with zipfile.ZipFile(original) as archive:
        archive.extractall(parts := tmp_path / "parts")
    with h5py.File(parts / "model.weights.h5", "r+") as file:
        for name in list(file["layers"]):
            file.move(f"layers/{name}", f"_layer_checkpoint_dependencies\\{name}")
    check(shutil.make_archive(model, "zip", parts), original, tmp_path)


def test_weights_in_another_file_are_not_followed(copy, tmp_path):
    model, original = copy("keras2/chain.h5")
    with h5py.File(model, "r+") as file:
        del file["model_weights/scores"]
        file["model_weights/scores"] = h5py.ExternalLink(original, "model_weights/scores")
    with pytest.raises(InputError, match="damaged"):
        tilewright.compile(model, tmp_path / "net.so")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_channels_first_shapes_name_the_layer_and_the_remedy(dialect, keras_files, tmp_path):
    model = keras_files / dialect.format("chain")
    (name,) = np.load(model.with_suffix(".inputs.npz"))
    with pytest.raises(InputError, match=r"Conv2D layer 'conv2d.*\[1,6,5,3\]"):
        tilewright.compile(model, tmp_path / "net.so", input_shapes=f"{name}:[1,3,6,5]")
