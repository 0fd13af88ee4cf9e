"""Attention as exporters spell it runs as one kernel, and gives ONNX Runtime's results."""

import numpy as np
import pytest

import tilewright
from support import arm, in_process
from support.nets import Net, assert_same
from tilewright.compiler.choose import choose_all
from tilewright.compiler.memory import plan_memory
from tilewright.compiler.workload import Workload
from tilewright.graph.compare import relative_distance
from tilewright.graph.frontends.load import load_model

LOWEST = float(np.finfo("float32").min)


def heads(n, x, count, order=(0, 2, 1, 3)):
    return n.Transpose(n.Reshape(x, np.array([0, 0, count, -1])), perm=order)


def merged(n, y):
    return n.returning(n.Reshape(n.Transpose(y, perm=(0, 2, 1, 3)), np.array([0, 0, -1])))


def eager(n, steps, tokens=21, keys=21, zero_nan=False):
    """Three heads. `steps` turns their products into scores."""
    q, k, v = n.input(2, tokens, 48), n.input(2, keys, 48), n.input(2, keys, 30)
    weights = n.Softmax(steps(n.MatMul(heads(n, q, 3), heads(n, k, 3, (0, 2, 3, 1)))), axis=-1)
    if zero_nan:
        weights = n.Where(n.IsNaN(weights), 0.0, weights)
    return merged(n, n.MatMul(weights, heads(n, v, 3)))


def causal(size, hidden):
    return np.triu(np.full((size, size), hidden, np.float32), 1)


def padding(n, keys, hidden):
    """A mask under which the first sample has a few keys, and the second has none."""
    seen = np.arange(keys) < np.array([7, 0]).reshape(2, 1, 1, 1)
    return n.input(values=np.where(seen, 0, hidden))


def scaled_dot_product(n):
    """As PyTorch's exporter writes it: the scale is split, and the keys take a detour."""
    q, k, v = (heads(n, n.input(1, 33, 48), 4) for _ in range(3))
    k = n.Transpose(n.Reshape(k, np.array([-1, 33, 12])), perm=(0, 2, 1))
    k = n.Reshape(k, np.array([1, 4, 12, 33]))
    weights = n.Softmax(n.Add(n.MatMul(n.Mul(q, 0.5), n.Mul(k, 0.5)), causal(33, -np.inf)), axis=-1)
    return merged(n, n.MatMul(n.Where(n.IsNaN(weights), 0.0, weights), v))


def one_projection(n):
    """As GPT-2 has it: Q, K and V are parts of one tensor, and the mask is a `Where`."""
    q, k, v = n.Split(n.input(2, 19, 96), axis=2, count=3)
    scores = n.Div(n.MatMul(heads(n, q, 2), heads(n, k, 2, (0, 2, 3, 1))), 4.0)
    weights = n.Softmax(n.Where(causal(19, 1) == 0, scores, LOWEST), axis=-1)
    return merged(n, n.MatMul(weights, heads(n, v, 2)))


def repeated_heads(n, tokens=17):
    """As Llama has it: each head of the keys and values is repeated for three of the queries."""

    def repeated():
        x = n.Unsqueeze(heads(n, n.input(1, 17, 16), 2), np.array([2]))
        return n.Reshape(n.Expand(x, np.array([1, 2, 3, 17, 8])), np.array([1, 6, 17, 8]))

    scores = n.MatMul(
        heads(n, n.input(1, tokens, 48), 6), n.Transpose(repeated(), perm=(0, 1, 3, 2))
    )
    return merged(n, n.MatMul(n.Softmax(scores, axis=-1), repeated()))


def window_mask(n):
    """As Swin has it: the scores are reshaped, so that each window gets its own mask."""

    def steps(scores):
        by_window = n.Reshape(n.Add(scores, n.weights(3, 21, 21)), np.array([1, 2, 3, 21, 21]))
        return n.Reshape(n.Add(by_window, n.input(2, 1, 21, 21)), np.array([2, 3, 21, 21]))

    return eager(n, steps)


def with_expanded_mask(n, tokens=21):
    """As BERT has it: a row of zeros and ones is expanded for all queries, and then inverted."""
    row = n.input(values=np.arange(tokens) < np.array([7, 12]).reshape(2, 1, 1, 1), dtype="int64")
    whole = n.Cast(n.Expand(row, np.array([2, 1, tokens, tokens])), to=9)
    mask = n.Where(n.And(np.ones((tokens, 1), bool), whole), 0.0, LOWEST)
    return eager(n, lambda scores: n.Add(scores, mask), tokens, tokens)


def operator(n, mask=None, **attributes):
    n.opset = 23
    operands = [n.input(2, 11, 48), n.input(2, 11, 16), n.input(2, 11, 24)]
    operands += [] if mask is None else [n.input(values=mask, dtype="bool")]
    return n.returning(n.Attention(*operands, q_num_heads=6, kv_num_heads=2, **attributes))


SPELLINGS = {
    "no mask": lambda n: eager(n, lambda s: s),
    "cross-attention": lambda n: eager(n, lambda s: n.Mul(s, 0.25), keys=500),
    "position bias": lambda n: eager(n, lambda s: n.Add(s, n.input(1, 3, 21, 21))),
    "no key, NaN": lambda n: eager(n, lambda s: n.Add(s, padding(n, 450, -np.inf)), keys=450),
    "no key, zeros": lambda n: eager(
        n, lambda s: n.Add(s, padding(n, 450, -np.inf)), keys=450, zero_nan=True
    ),
    "no key, the mean": lambda n: eager(n, lambda s: n.Add(s, padding(n, 450, LOWEST)), keys=450),
    "long and causal": lambda n: eager(n, lambda s: n.Add(s, causal(440, -1e4)), 440, 440),
    "scaled dot product": scaled_dot_product,
    "one projection": one_projection,
    "repeated heads": repeated_heads,
    "one query": lambda n: repeated_heads(n, tokens=1),
    "few queries, no key": lambda n: eager(
        n, lambda s: n.Add(s, padding(n, 450, -np.inf)), tokens=3, keys=450, zero_nan=True
    ),
    "window mask": window_mask,
    "operator, causal": lambda n: operator(n, is_causal=1),
    "operator, capped": lambda n: operator(n, softcap=2.0),
}


def workload_of(net, folder):
    return Workload.of(load_model(net.save(folder / "net.onnx")))


def in_format(net, folder, name):
    """The outputs of a net whose attention has a number format."""
    workload = workload_of(net, folder)
    formats = {at: name for at, x in enumerate(workload.graph.nodes) if x.op.name == "attention"}
    return in_process.run(workload.with_formats(formats), net.feeds)


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_is_one_kernel_that_reads_and_writes_in_place(name, tmp_path):
    net = SPELLINGS[name](Net())
    workload = workload_of(net, tmp_path)
    assert [step.op.name for step in plan_memory(workload.graph).steps] == ["attention"]
    assert_same(in_process.run(workload, net.feeds), net.expected())


def test_a_padding_mask_is_computed_once_for_all_queries(tmp_path):
    net = with_expanded_mask(Net())
    workload = workload_of(net, tmp_path)
    assert {step.size for step in plan_memory(workload.graph).steps[:-1]} == {2 * 21}
    assert_same(in_process.run(workload, net.feeds), net.expected())


def test_a_query_that_the_operator_shows_no_key_gives_zeros(tmp_path):
    net = operator(Net(), mask=np.arange(11)[:, None] > np.arange(11))
    workload = workload_of(net, tmp_path)
    assert [task.op.has_row_mask for task in workload.tasks] == [True]
    (got,) = in_process.run(workload, net.feeds)
    assert not got[:, 0].any()
    assert_same([got], [*workload.model.graph.evaluate(net.feeds).values()])


@pytest.mark.parametrize("tokens", [6, 21])
@pytest.mark.parametrize("zero_nan", [False, True])
def test_hidden_keys_are_skipped_only_where_that_changes_nothing(zero_nan, tokens, tmp_path):
    n = Net()
    mask = np.where(np.arange(450) < 7, 0, -1e4).astype("float32")
    eager(n, lambda s: n.Add(s, mask), tokens, keys=450, zero_nan=zero_nan)
    n.feeds["x1"][0, 300, :16] = 1e5  # this key outweighs its mask
    n.feeds["x1"][0, 400, 20] = np.nan
    n.feeds["x2"][0, 440, 25], n.feeds["x2"][1, 200, 3] = np.inf, np.nan
    n.feeds["x0"][1, 5, 40] = np.inf
    n.check(tmp_path, levels=[3])


def test_queries_are_scaled_before_their_products_can_overflow(tmp_path):
    n = Net()
    q, k = n.input(values=np.full((1, 8, 64), 3e18)), n.input(values=np.full((1, 64, 8), 3e18))
    n.returning(n.MatMul(n.Softmax(n.MatMul(n.Mul(q, 0.125), k), axis=-1), n.input(1, 8, 8)))
    n.check(tmp_path, levels=[3])


def test_narrow_products_zero_a_masked_row_but_do_not_hide_an_infinite_key(tmp_path):
    net = SPELLINGS["no key, zeros"](Net())
    net.feeds["x1"][0, 3, 5] = -np.inf
    (got,) = in_format(net, tmp_path, "int16")
    assert np.isnan(got[0, :, :10]).all()
    assert np.isfinite(got[0, :, 10:]).all()
    assert not got[1].any()


def test_weights_that_are_also_an_output_stay_apart(tmp_path):
    n = Net()
    weights = n.Softmax(n.MatMul(n.input(2, 9, 8), n.input(2, 8, 9)), axis=-1)
    n.returning(n.MatMul(weights, n.input(2, 9, 8)), weights)
    assert not workload_of(n, tmp_path).regions
    n.check(tmp_path, levels=[3])


def test_a_softmax_between_two_layers_of_one_row_stays_apart(tmp_path):
    n = Net()
    n.returning(n.MatMul(n.Softmax(n.MatMul(n.input(1, 16), n.weights(16, 9))), n.weights(9, 16)))
    assert not workload_of(n, tmp_path).regions


def test_working_memory_grows_linearly_with_the_sequence(tmp_path):
    def memory(tokens):
        workload = workload_of(with_expanded_mask(Net(), tokens), tmp_path)
        (chosen,) = choose_all(None, workload, workload.backend.target).values()
        code = chosen.built.code
        return plan_memory(workload.graph).arena_bytes + code.shared_bytes + code.local_bytes

    assert memory(4096) < 4.1 * memory(1024) < 4 * 1024 * 1024


@pytest.mark.parametrize("name", ["int16", "int8"])
def test_attention_takes_narrow_products(name, tmp_path):
    net = SPELLINGS["long and causal"](Net())
    (got,) = in_format(net, tmp_path, name)
    assert 1e-5 < relative_distance(got, net.expected()[0]) < (1e-3 if name == "int16" else 0.05)


def test_the_tuner_keeps_attention_apart_where_that_is_faster(machine, tmp_path):
    model = SPELLINGS["position bias"](net := Net()).save(tmp_path / "net.onnx")
    machine.seconds = machine.seconds_in_model = lambda s: (
        3e-3 if s.template.name == "attention.fused" else 1e-3
    )
    tilewright.tune(model, tmp_path / "log.db", trials=6, tuner="random")
    result = tilewright.compile(
        model, tmp_path / "m.so", tuning_log=tmp_path / "log.db", strict=True
    )
    assert [region.alternative for region in result.regions] == ["apart"]
    assert_same([*tilewright.load(result.library).run(net.feeds).values()], net.expected())


@pytest.mark.usefixtures("arm_linux")
@pytest.mark.parametrize("name", ["no key, zeros", "one projection", "few queries, no key"])
def test_attention_on_arm(name, tmp_path):
    arm.check(SPELLINGS[name](Net()), tmp_path, "cortex-a72")
