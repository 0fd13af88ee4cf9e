"""Shapes and patterns that model compilers are known to get wrong."""

import pytest

import tilewright
from support.cases.hard import NAMES, REAL, case, check_real_model
from support.cases.whole_models import detector, encoder, keywords
from support.nets import assert_same


@pytest.fixture(scope="module")
def shared_log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hard")
    models = [case(name)[0].save(folder / f"{name}.onnx") for name in NAMES]
    result = tilewright.tune(models, folder / "log.db", early_stopping=3, tuner="random")
    assert result.failures == {}
    return result.log


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick_sample(13)
def test_untuned(name, tmp_path):
    net, expected = case(name)
    for level in (0, 3):
        assert_same(net.compiled(tmp_path, opt_level=level), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_tuned(name, shared_log, tmp_path):
    net, expected = case(name)
    assert_same(net.compiled(tmp_path, tuning_log=shared_log, strict=True), expected)


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("model", REAL, ids=lambda model: model.parent.name)
@pytest.mark.slow
def test_other_peoples_models(model, level, tmp_path):
    check_real_model(model, tmp_path, opt_level=level)


@pytest.mark.parametrize("build", [encoder, detector])
def test_a_whole_onnx_model(build, tmp_path):
    assert_same(build().compiled(tmp_path, verify=True), build().expected())


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_a_whole_tflite_model(dtype, tmp_path):
    assert_same(keywords(dtype).compiled(tmp_path, verify=True), keywords(dtype).expected())
