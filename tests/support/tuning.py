"""Tunes an operator with a planted template. Workers need none of these imports."""

from tilewright.tuner.job import TuneJob, run_tune

DENSE = "dense m=9 k=21 n=19 tail=bias,relu"
WINNER = """SELECT knobs FROM verdicts JOIN trials ON trials.id = trial_id
            ORDER BY verdicts.created_at DESC LIMIT 1"""


def tune_planted(log, template, **settings):
    return run_tune(TuneJob([], log, [DENSE], templates=[template], **settings))
