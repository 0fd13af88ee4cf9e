r"""Greedy text generation, with the cache of keys and values as the model's state.

    tilewright compile model.onnx -o decoder.so --state "past.*=present.*" \
        --input-shapes "input_ids:[1,1..128] attention_mask:[1,1..512] past.0.key:[1,3,0..511,64]"
    python generate.py decoder.so tokenizer.json "Once upon a time"

The model is a decoder such as SmolLM2-135M. Take the names of the cache and its shape from your
export. Turning text into tokens needs `pip install tokenizers`.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

import tilewright

MOST_NEW_TOKENS = 100


def generate(model: tilewright.Model, prompt: Sequence[int]) -> Iterator[int]:
    """Yields the likeliest next token, again and again, until the cache is full."""
    model.reset()
    most_tokens = next(x for x in model.inputs if x.name == "input_ids").shape[1]
    for start in range(0, len(prompt), most_tokens):  # a long prompt takes several calls
        scores = read(model, prompt[start : start + most_tokens], start)
    for position in itertools.count(len(prompt)):
        token = int(scores.argmax())
        yield token
        try:
            scores = read(model, [token], position)
        except tilewright.StateFull:
            return


def read(model: tilewright.Model, tokens: Sequence[int], start: int) -> np.ndarray:
    """Adds tokens to a cache that holds `start` of them. Returns the scores of the next token."""
    end = start + len(tokens)
    feeds = {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(start, end)[None],
    }
    return model.run({x.name: feeds[x.name] for x in model.inputs})["logits"][0, -1]


def main(library: str, tokenizer_file: str, text: str) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    ends = {key for key, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    with tilewright.load(library) as model:
        tokens = generate(model, tokenizer.encode(text).ids)
        new = itertools.takewhile(lambda token: token not in ends, tokens)
        print(text + tokenizer.decode(list(itertools.islice(new, MOST_NEW_TOKENS))))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
