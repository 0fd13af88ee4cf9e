import pytest

from support import token_models


@pytest.fixture(scope="session")
def encoder_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return token_models.compiled(token_models.encoder(), folder, token_models.ENCODER_SHAPES)


@pytest.fixture(scope="session")
def decoder_library(tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("decoder"), token_models.DECODER_SHAPES
    return token_models.compiled(token_models.decoder(), folder, shapes, "past.*=present.*")
