"""What depends on the Keras that wrote a file: its numbers, and which names were built in.

The files are written here, since no single environment can hold all those versions.
"""

import json

import h5py
import numpy as np
import pytest

from support.nets import assert_same
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model

ROW = np.array([[-4, -1, 0.5, 3]], np.float32)
BILINEAR = {"size": [1, 2], "interpolation": "bilinear"}
CORNERS, CENTRES = [0, 2, 4, 4], [0, 1, 3, 4]  # the pixels 0 and 4, upsampled in either way


def layer(class_name, entry=None, **settings):
    config = {"name": class_name.lower(), "trainable": True, **settings}
    return {"class_name": class_name, "config": config, **(entry or {})}


@pytest.fixture
def predict(tmp_path):
    """Saves a Sequential as an `.h5` of some version, and gives its imported graph's result."""

    def run(version, x, *layers, weights=None, backend="tensorflow"):
        layers[0]["config"]["batch_input_shape"] = x.shape
        with h5py.File(tmp_path / "model.h5", "w") as file:
            config = {"class_name": "Sequential", "config": {"name": "model", "layers": layers}}
            file.attrs.update(keras_version=version, backend=backend)
            file.attrs["model_config"] = json.dumps(config)
            saved = file.create_group("model_weights")
            saved.attrs["layer_names"] = list(weights or {})
            for name, array in (weights or {}).items():
                saved[f"{name}/kernel"] = np.asarray(array, np.float32)
                saved[name].attrs["weight_names"] = ["kernel"]
        graph = load_model(tmp_path / "model.h5").graph
        (y,) = graph.evaluate(dict.fromkeys(graph.inputs, x)).values()
        return y

    return run


@pytest.mark.parametrize(
    ("name", "before", "first"),
    [
        ("exponential", "2.2.2", "2.2.3"),
        ("swish", "2.3.1", "2.3.0-tf"),
        ("swish", "2.2.4-tf", "2.4.0"),
        ("gelu", "2.3.0-tf", "2.4.0"),
        ("leaky_relu", "2.5.0", "2.6.0"),
        ("relu6", "2.2.4", "2.6.0"),
        ("relu6", "2.2.4", "2.1.6"),  # MobileNet's
        ("mish", "2.12.0", "2.13.1"),
        ("hard_swish", "2.15.0", "3.0.1"),
        ("celu", "3.6.0", "3.7.0.dev2024"),
    ],
)
def test_an_activation_that_keras_lacked_is_the_users(name, before, first, predict):
    with pytest.raises(InputError, match=f"custom activation named {name} .Keras {before} had no"):
        predict(before, ROW, layer("Activation", activation=name))
    built_in = predict("3.16.0", ROW, layer("Activation", activation=name))
    assert_same([predict(first, ROW, layer("Activation", activation=name))], [built_in])


@pytest.mark.parametrize(
    ("version", "saved", "words"),
    [
        ("2.1.6", layer("ReLU", max_value=None), "Keras 2.1.6 had no built-in"),
        ("2.3.1", layer("Rescaling", scale=2), "Keras 2.3.1 had no built-in"),
        ("2.11.0", layer("Identity"), "Keras 2.11.0 had no built-in"),
        ("2.15.0", layer("Softmax"), "has the setting axis"),
        ("2.15.0", layer("Dropout"), "has the setting rate"),
        ("2.15.0", layer("LeakyReLU", negative_slope=0.1), "has the setting alpha"),
        ("2.15.0", layer("ELU", alpha=1, beta=0), "has no setting beta"),
        ("2.15.0", layer("Dropout", rate=0.5, always=False), "has no setting always"),
        ("2.15.0", layer("Flatten", units=4), "has no setting units"),
        ("3.16.0", layer("Identity", autocast=True), "has no setting autocast"),
        ("3.99.0", layer("ELU", alpha=1, beta=0), "ELU with beta=0"),
        ("3.16.0", layer("Identity", {"module": None}), r"Identity \(custom\)"),
        ("3.16.0", layer("Identity", {"registered_name": "Own>Identity"}), r"Identity \(custom\)"),
        ("3.16.0", layer("Activation", activation=layer("ELU", {"module": "own"})), "custom"),
        ("2.15.0", layer("Activation", activation=layer("ELU", beta=0)), "has no setting beta"),
    ],
)
def test_a_layer_that_the_file_shows_to_be_custom_is_refused(version, saved, words, predict):
    with pytest.raises(InputError, match=words):
        predict(version, ROW, saved)


def test_a_layer_with_weights_that_the_built_in_one_lacks_is_refused(predict):
    with pytest.raises(InputError, match="Rescaling with weights"):
        predict("2.15.0", ROW, layer("Rescaling", scale=1), weights={"rescaling": [2]})


def test_a_later_keras_may_add_a_setting_that_is_off(predict):
    assert_same([predict("3.99.0", ROW, layer("Flatten", novelty=None))], [ROW])


@pytest.mark.parametrize(
    ("version", "length"), [("2.15.0", 1e-6), ("3.5.0", 1e-6), ("3.6.0", 5e-9)]
)
def test_unit_normalisation_has_its_versions_floor(version, length, predict):
    x = np.array([[3e-9, 4e-9]], np.float32)
    assert_same([predict(version, x, layer("UnitNormalization", axis=-1))], [x / length])


def test_a_negative_threshold_is_clipped_at_zero_only_with_a_bound(predict):
    bounded = predict("2.4.0", ROW, layer("ReLU", max_value=2, threshold=-2))
    free = predict("2.4.0", ROW, layer("ReLU", max_value=None, threshold=-2))
    assert (bounded.tolist(), free.tolist()) == ([[0, 0, 0.5, 2]], [[0, -1, 0.5, 3]])


@pytest.mark.parametrize(
    ("version", "input_layer", "initializer", "expected"),
    [
        ("2.2.4", None, {}, CORNERS),
        ("2.3.1", None, {}, CORNERS),
        ("2.3.0-tf", None, {}, CENTRES),
        ("2.4.0", None, {}, CENTRES),
        ("2.2.4-tf", {}, {"dtype": "float32"}, CORNERS),  # TensorFlow 1.14
        ("2.2.4-tf", {"ragged": False}, {"dtype": "float32"}, CENTRES),  # TensorFlow 1.15
        ("2.2.4-tf", None, {}, CENTRES),  # TensorFlow 2.0
    ],
)
def test_bilinear_upsampling(version, input_layer, initializer, expected, predict):
    first = [] if input_layer is None else [layer("InputLayer", **input_layer)]
    dense = layer("Dense", units=1, use_bias=False, kernel_initializer={"config": initializer})
    x = np.array([0, 4], np.float32).reshape(1, 1, 2, 1)
    y = predict(
        version, x, *first, dense, layer("UpSampling2D", **BILINEAR), weights={"dense": [[1]]}
    )
    assert y.ravel().tolist() == expected


def test_bilinear_upsampling_is_refused_where_the_file_does_not_tell_which(predict):
    with pytest.raises(InputError, match=r"bilinear.*TensorFlow 2\.2 or later"):
        predict("2.2.4-tf", ROW.reshape(1, 2, 2, 1), layer("UpSampling2D", **BILINEAR))


def test_a_convolution_of_theano_is_refused(predict):
    conv = layer("Conv1D", padding="valid", strides=[1], use_bias=False)
    with pytest.raises(InputError, match="Conv1D on Theano"):
        predict("2.2.4", ROW[..., None], conv, weights={"conv1d": [[[1]], [[2]]]}, backend="theano")


def test_a_sequential_takes_the_type_of_its_first_layer(predict):
    x = np.array([[2**24 + 1]], np.int32)
    assert_same([predict("2.2.4", x, layer("Flatten", dtype="int32"))], [x])


def test_a_float16_policy_rounds_only_the_output(predict):
    x = np.array([[1 + 2**-12]], np.float32)
    half = layer("Identity", dtype="mixed_float16")
    assert_same([predict("3.16.0", x, half)], [np.ones((1, 1), np.float16)])
    assert predict("3.16.0", x, half, layer("Flatten", dtype="float32")).tolist() == x.tolist()


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (layer("Flatten", dtype="float64"), "float64 data"),
        (layer("UnitNormalization", axis=-1, dtype="int32"), "with the type int32"),
    ],
)
def test_a_type_that_cannot_be_given_is_refused(saved, words, predict):
    with pytest.raises(InputError, match=words):
        predict("3.16.0", ROW, layer("Identity"), saved)


def rescaled(predict, version, shape, data_format):
    """An image of ones with the factors 1, 2 and 3, in a model of that data format."""
    padding = layer("ZeroPadding2D", padding=0, data_format=data_format)
    return predict(
        version, np.ones(shape, np.float32), layer("Rescaling", scale=[1, 2, 3]), padding
    )


def test_rescaling_scales_the_channels_that_come_first(predict):
    y = rescaled(predict, "3.16.0", (1, 3, 2, 1), "channels_first")
    assert y.ravel().tolist() == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("version", "data_format"), [("3.16.0", "channels_last"), ("2.15.0", "channels_first")]
)
def test_rescaling_otherwise_scales_the_last_axis(version, data_format, predict):
    assert rescaled(predict, version, (1, 3, 1, 3), data_format).ravel().tolist() == [1, 2, 3] * 3


def test_rescaling_is_refused_where_either_axis_may_be_meant(predict):
    with pytest.raises(InputError, match=r"Rescaling with factors that fit both.*\[channels, 1, 1"):
        rescaled(predict, "3.16.0", (1, 3, 1, 3), "channels_first")
    with pytest.raises(InputError, match="Rescaling with factors that fit both"):
        predict("3.16.0", np.ones((1, 3, 1, 3), np.float32), layer("Rescaling", scale=[1, 2, 3]))
