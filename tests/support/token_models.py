"""Tiny models with open axes, and ONNX Runtime's answers for them."""

import numpy as np
import onnxruntime

import tilewright
from support.nets import Net

WORDS, WIDTH = 13, 6
ENCODER_SHAPES = "input_ids:[1..3,1..7]"
DECODER_SHAPES = "input_ids:[1,1..4] attention_mask:[1,1..10] past.key:[1,0..9,6]"
DECODER_STATE = {"past.key": "present.key"}


def _attended(n, queries, keys, mask):
    """Each query's mix of the keys that the mask leaves."""
    scores = n.MatMul(queries, n.Transpose(keys, perm=[0, 2, 1]))
    bias = n.Mul(n.Sub(n.Cast(n.Unsqueeze(mask, np.int64([1])), to=1), 1.0), 1e4)
    return n.MatMul(n.Softmax(n.Add(scores, bias)), keys)


def encoder():
    n = Net()
    ids = n.input("batch", "tokens", name="input_ids", dtype="int64")
    mask = n.input("batch", "tokens", name="attention_mask", dtype="int64")
    x = n.Gather(n.weights(WORDS, WIDTH), ids)
    return n.returning(n.MatMul(_attended(n, x, x, mask), n.weights(WIDTH, 5), output="hidden"))


def decoder():
    """With no causal mask, its results also depend on how the tokens are divided into calls."""
    n = Net(seed=3)
    ids = n.input(1, "tokens", name="input_ids", dtype="int64")
    mask = n.input(1, "total", name="attention_mask", dtype="int64")
    past = n.input(1, "past", WIDTH, name="past.key")
    x = n.Gather(3 * n.weights(WORDS, WIDTH), ids)
    keys = n.Concat(past, n.MatMul(x, n.weights(WIDTH, WIDTH)), axis=1, output="present.key")
    mixed = n.Add(_attended(n, x, keys, mask), x)
    return n.returning(n.MatMul(mixed, n.weights(WIDTH, WORDS), output="logits"), keys)


def token_feeds(ids, total=None):
    """The inputs for some rows of tokens, with a mask of ones that is `total` long."""
    ids = np.array(ids, np.int64, ndmin=2)
    mask = np.ones((len(ids), total or ids.shape[1]), np.int64)
    return {"input_ids": ids, "attention_mask": mask}


def compiled(net, folder, input_shapes=None, state=None, **flags):
    path, library = net.save(folder / "model.onnx"), folder / "model.so"
    return tilewright.compile(
        path, library, input_shapes=input_shapes, state=state, **flags
    ).library


class Peer:
    """Runs a model in ONNX Runtime, and passes its state from call to call."""

    def __init__(self, net, ties=None, state=None):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self._session = onnxruntime.InferenceSession(net.proto().SerializeToString(), options)
        self._ties, self._state = ties or {}, state or {}

    def run(self, feeds):
        names = [output.name for output in self._session.get_outputs()]
        results = dict(zip(names, self._session.run(None, feeds | self._state), strict=True))
        self._state = {name: results.pop(output) for name, output in self._ties.items()}
        return list(results.values())


def decoder_peer():
    return Peer(decoder(), DECODER_STATE, {"past.key": np.zeros((1, 0, WIDTH), np.float32)})
