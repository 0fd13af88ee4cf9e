"""Tunes an operator with a planted template. Workers need none of these imports."""

from support.nets import Net
from tilewright.compiler.assemble import Built
from tilewright.search_space.registry import BUILT_IN
from tilewright.tuner.job import TuneJob, run_tune

DENSE = "dense m=9 k=21 n=19 tail=bias,relu"
WINNER = """SELECT knobs FROM verdicts JOIN trials ON trials.id = trial_id
            ORDER BY verdicts.created_at DESC LIMIT 1"""


def tune_planted(log, template, **settings):
    return run_tune(
        TuneJob([], log, [DENSE], registry=BUILT_IN.replacing_tunable(template), **settings)
    )


def one_layer(folder, seed=0):
    """A model of two kernels, whose one task is that of DENSE."""
    n = Net(seed=seed)
    y = n.Softmax(n.Relu(n.Gemm(n.input(9, 21), n.weights(21, 19), n.weights(19))))
    return n.returning(y).save(folder / f"m{seed}.onnx")


def kernels_of(request):
    return [value for value in vars(request).values() if isinstance(value, Built)]


def fault_of(built):
    return built.schedule.config["fault"]
