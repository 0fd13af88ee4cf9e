"""Small models with open axes or state, and samples for them."""

import numpy as np

from support.nets import Net

WIDTH = 64
SEQUENCES = f"x:[1..3,1..16,{WIDTH}]"
CACHED = {"input_shapes": f"x:[1,1..4,{WIDTH}] past:[1,0..11,{WIDTH}]", "state": "past=present"}


def write_pooling_encoder(path):
    """Two dense layers, with a mean over the tokens between them."""
    n = Net()
    x = n.input("batch", "tokens", WIDTH, name="x")
    hidden = n.Relu(n.MatMul(x, n.weights(WIDTH, WIDTH), output="up"))
    centred = n.Add(hidden, n.ReduceMean(hidden, axes=[1]))
    return n.returning(n.MatMul(centred, n.weights(WIDTH, WIDTH), output="y")).save(path)


def write_caching_decoder(path):
    """A dense layer that adds to a cache, and one that reads the mean of the whole cache."""
    n = Net()
    x, past = n.input(1, "tokens", WIDTH, name="x"), n.input(1, "length", WIDTH, name="past")
    keys = n.MatMul(x, n.weights(WIDTH, WIDTH), output="keys")
    present = n.Concat(past, keys, axis=1, output="present")
    mixed = n.Add(x, n.ReduceMean(present, axes=[1]))
    return n.returning(n.MatMul(mixed, n.weights(WIDTH, 32), output="y"), present).save(path)


def write_sized_samples(folder, *lengths, seed=0):
    """A sample for each list of lengths, whose calls have so many tokens. One may be a number."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for at, own in enumerate(lengths):
        names = {"x": own} if isinstance(own, int) else {f"{i}/x": n for i, n in enumerate(own)}
        arrays = {name: rng.standard_normal((1, n, WIDTH), np.float32) for name, n in names.items()}
        np.savez(folder / f"{at}.npz", **arrays)
    return folder
