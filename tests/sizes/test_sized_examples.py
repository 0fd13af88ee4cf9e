"""The examples that embed sentences and generate text."""

import runpy

import numpy as np

import tilewright
from support import token_models
from support.paths import REPOSITORY
from support.token_models import Peer, decoder_peer, token_feeds


def example(name):
    return runpy.run_path(REPOSITORY / f"examples/{name}.py")[name]


def test_an_embedding_does_not_depend_on_its_batch(encoder_library):
    rng, peer = np.random.default_rng(0), Peer(token_models.encoder())
    sentences = [rng.integers(token_models.WORDS, size=n).tolist() for n in (5, 1, 9, 3, 7, 2, 4)]
    vectors = example("embed")(tilewright.load(encoder_library), sentences)
    for tokens, vector in zip(sentences, vectors, strict=True):
        mean = peer.run(token_feeds(tokens[:7]))[0][0].mean(axis=0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)


def test_text_is_generated_until_the_cache_is_full(decoder_library):
    prompt, peer = [3, 1, 4, 1, 5], decoder_peer()
    peer.run(token_feeds(prompt[:4]))
    expected = prompt[4:]
    for total in range(5, 11):
        expected.append(int(peer.run(token_feeds(expected[-1:], total))[0].argmax()))
    generate, model = example("generate"), tilewright.load(decoder_library)
    assert list(generate(model, prompt)) == list(generate(model, prompt)) == expected[1:]
