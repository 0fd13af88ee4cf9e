"""Sentence embeddings from one library, at any batch size and sentence length.

    tilewright compile model.onnx -o encoder.so --input-shapes "input_ids:[1..8,1..256]"
    python embed.py encoder.so tokenizer.json "A cat sleeps." "A kitten naps." "Rates rose."

The model is an encoder such as all-MiniLM-L6-v2. It prints how similar each sentence is to the
first. Turning text into tokens needs `pip install tokenizers`.
"""

import sys
from collections.abc import Sequence

import numpy as np

import tilewright

Tokens = Sequence[int]


def embed(model: tilewright.Model, sentences: Sequence[Tokens]) -> np.ndarray:
    """A unit vector for each sentence. Tokens beyond the library's longest size are dropped."""
    most_rows, most_tokens = model.inputs[0].shape
    vectors = np.empty((len(sentences), model.outputs[0].shape[-1]), np.float32)
    # The time is in proportion to a batch's longest sentence, so those of like length go together.
    order = np.argsort([len(tokens) for tokens in sentences])
    for first in range(0, len(order), most_rows):
        batch = order[first : first + most_rows]
        vectors[batch] = sum_of_tokens(model, [sentences[at][:most_tokens] for at in batch])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sum_of_tokens(model: tilewright.Model, batch: Sequence[Tokens]) -> np.ndarray:
    """The sum of the vectors of each sentence's own tokens, from one call."""
    ids = np.zeros((len(batch), max(map(len, batch))), np.int64)
    mask = np.zeros_like(ids)
    for row, tokens in enumerate(batch):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    hidden, *_ = model.run({x.name: feeds[x.name] for x in model.inputs}).values()
    return (hidden * mask[..., None]).sum(axis=1)


def main(library: str, tokenizer_file: str, *texts: str) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    with tilewright.load(library) as model:
        vectors = embed(model, [tokenizer.encode(text).ids for text in texts])
    for text, similarity in zip(texts, vectors @ vectors[0], strict=True):
        print(f"{similarity:6.3f}  {text}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
