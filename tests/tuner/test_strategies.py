"""The strategies and the cost model, on recorded and on simulated times."""

import math
import random
import statistics
from collections import Counter
from dataclasses import replace

import numpy as np
import optuna
import pytest

from operators import HELD_OUT
from recording import FOLDER, SUFFIX, Recording, load_all
from replayed import candidates, replay, trials_needed
from support.draws import draw_attention
from support.spaces import context_of
from tilewright.search_space.cpu.conv_depthwise import Depthwise
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space
from tilewright.tuner.cost_model import model as cost_model
from tilewright.tuner.cost_model.model import CostModel
from tilewright.tuner.cost_model.overhead import OverheadBudget
from tilewright.tuner.cost_model.prior import Prior
from tilewright.tuner.cost_model.replay_buffer import ReplayBuffer
from tilewright.tuner.strategies import NAMES, strategy_maker, tpe

DENSE = "dense m=128 k=768 n=768"
GOAL = {"rows": 5, "vectors": 2, "unroll": 3, "order": "rows", "prefetch": "next"}
GOAL |= {"split": "columns", "threads": 2, "depth_parts": 4}


@pytest.fixture(scope="module")
def prior():
    return Prior.load()


def unhurried(tuner, context, seed=0, **more):
    return strategy_maker(tuner, seed, overhead=OverheadBudget(math.inf), **more)(context)


def misses(schedule):
    return sum(schedule.config[knob] != GOAL[knob] for knob in GOAL)


def search(strategy, trials, cost=lambda schedule: 1.0 + misses(schedule)):
    """Returns the schedules in the order that they were tried."""
    tried = []
    while len(tried) < trials:
        for proposal in strategy.ask(6):
            tried.append(proposal.schedule)
            strategy.tell(proposal.schedule, cost(proposal.schedule))
    return tried


def test_in_replay_the_cost_model_needs_few_trials_and_a_third_of_chance(prior):
    needed = {"xgb": [], "random": []}
    for name in ("conv_3x3_14", "conv_1x1_wide", "deconv_4x4", "stem_7x7", "dense_tokens"):
        recording = Recording.load(FOLDER / "held_out" / (name + SUFFIX))
        times = candidates(recording)
        for tuner, own in needed.items():
            own += [trials_needed(replay(recording, times, tuner, s, prior, 100)) for s in range(5)]
    evolutionary, chance = map(statistics.median, needed.values())
    assert evolutionary <= min(32, chance / 3)


def test_the_prior_never_saw_the_operators_that_it_is_judged_on():
    def shapes(operators):
        return {tuple(x.shape for x in operator.task().operands) for operator in operators}

    seen = [recording.operator for recording in load_all(FOLDER / "prior")]
    compare_mask = {
        recording.name: recording.operator for recording in load_all(FOLDER / "held_out")
    }
    assert (compare_mask, len(compare_mask) >= 12, len(seen) >= 50) == (HELD_OUT, True, True)
    assert not shapes(seen) & shapes(compare_mask.values())


def test_the_prior_was_trained_on_todays_features(prior):
    """If this fails, run benchmarks/search/prior.py."""
    rng, names = random.Random(0), set()
    layers = (
        "conv2d h=9 w=9 cin=16 cout=16 kernel=3 pad=1",
        "conv2d h=9 w=9 cin=32 cout=32 kernel=3 groups=32",
        "conv2d h=20 w=20 cin=16 cout=3 kernel=3",
        "dense m=9 k=64 n=3",
    )
    contexts = list(map(context_of, layers))
    target = contexts[0].space.target
    attention = Space(draw_attention(random.Random(0), target, few_queries=True), target)
    for context in (*contexts, replace(contexts[0], space=attention)):
        for _ in range(60):
            names |= set(context.features(context.space.sample(rng)))
    assert names == set(prior.columns)


@pytest.mark.parametrize("tuner", NAMES)
def test_a_strategy_offers_each_schedule_once_and_then_ends(tuner, prior):
    context = context_of("conv2d h=4 w=4 cin=8 cout=8 groups=8 kernel=3", [Depthwise])
    strategy, offered = unhurried(tuner, context, prior=prior), Counter()
    while proposals := strategy.ask(3):
        for proposal in proposals:
            offered[proposal.schedule] += 1
            strategy.tell(proposal.schedule, random.choice([None, 1.0, 2.0]))
    assert offered == Counter(context.space)


@pytest.mark.parametrize(("tuner", "lead"), [("xgb", 3), ("optuna", 1.5)])
@pytest.mark.quick_sample(1)
def test_learning_beats_chance_in_a_large_space(tuner, lead):
    def left(name):
        runs = (search(unhurried(name, context_of(DENSE), seed), 144) for seed in range(3))
        return sum(min(map(misses, tried)) for tried in runs)

    assert left(tuner) * lead <= left("random")


@pytest.mark.parametrize("tuner", ["xgb", "optuna"])
def test_a_strategy_learns_from_failures(tuner):
    def cost(schedule):
        return 1.0 if schedule.config["unroll"] > 3 else None

    tried = search(unhurried(tuner, context_of(DENSE)), 72, cost)
    assert sum(cost(schedule) is None for schedule in tried[36:]) < 12  # by chance, 22


@pytest.mark.parametrize("tuner", ["xgb", "optuna"])
def test_a_strategy_goes_on_from_the_log(tuner):
    context, rng = context_of(DENSE), random.Random(0)
    results = {s: 1.0 + misses(s) for s in (context.space.sample(rng) for _ in range(150))}
    strategy = unhurried(tuner, context)
    strategy.resume([(s.template.name, s.knobs_json) for s in results], results)
    first = [proposal.schedule for proposal in strategy.ask(6)]
    assert not set(first) & set(results)
    assert statistics.mean(map(misses, first)) < statistics.mean(map(misses, results)) - 1


@pytest.mark.parametrize("other", ["dense m=40 k=512 n=1024", f"{DENSE} tail=bias,relu"])
def test_what_one_task_shows_guides_the_first_trials_of_another(other):
    known, first = context_of(other), []
    for rng in map(random.Random, range(4)):
        drawn = [known.space.sample(rng) for _ in range(80)]
        earlier = [(known, {s: 1.0 if s.config["unroll"] == 3 else 3.0 for s in drawn})]
        first += unhurried("xgb", context_of(DENSE), earlier=earlier).ask(8)
    assert sum(proposal.schedule.config["unroll"] == 3 for proposal in first) >= 24


def test_of_schedules_that_seem_equally_fast_those_with_little_code_come_first(monkeypatch):
    context, rng = context_of(DENSE), random.Random(0)
    monkeypatch.setattr(CostModel, "speeds", lambda _, __, schedules: np.ones(len(schedules)))
    drawn = [context.space.sample(rng) for _ in range(80)]
    first = [proposal.schedule for proposal in unhurried("xgb", context).follow(drawn, 8)]
    sizes = [[s.template.unrolled_size(s.config) for s in group] for group in (first, drawn)]
    assert max(sizes[0]) <= statistics.median(sizes[1])


def test_the_model_starts_after_a_handful_of_trials():
    strategy = unhurried("xgb", context_of(DENSE))
    for proposal in strategy.ask(cost_model.FEWEST_RESULTS):
        assert proposal.predicted_slowdown is None
        strategy.tell(proposal.schedule, 1.0 + misses(proposal.schedule))
    assert all(proposal.predicted_slowdown for proposal in strategy.ask(4))


def test_with_no_time_to_spare_it_goes_on_with_its_last_ranking(prior, monkeypatch):
    strategy = strategy_maker("xgb", 0, prior, overhead=OverheadBudget(0))(context_of(DENSE))
    search(strategy, 6)
    calls = []
    for name in ("speeds", "train"):
        monkeypatch.setattr(CostModel, name, lambda *arguments: calls.append(arguments))
    assert (len(set(search(strategy, 24))), calls) == (24, [])


def test_a_long_run_forgets_old_results_but_not_the_best():
    context, rng, examples = context_of(DENSE), random.Random(0), ReplayBuffer(20)
    drawn = list(dict.fromkeys(context.space.sample(rng) for _ in range(100)))
    for place, schedule in enumerate(drawn, 1):
        examples.add(context, schedule, float(place))
    training_set = examples.training_set()
    assert [schedule for _, schedule in training_set.examples] == drawn[:8] + drawn[-12:]
    assert training_set.speeds[0] == 1
    assert (np.diff(training_set.speeds) < 0).all()


def test_optuna_is_asked_only_for_knobs_that_are_free_and_its_study_stays_short(monkeypatch):
    monkeypatch.setattr(tpe, "MOST_TRIALS", 60)
    monkeypatch.setattr(tpe, "KEPT", 30)
    studies, create = [], optuna.create_study
    monkeypatch.setattr(
        optuna, "create_study", lambda **x: studies.append(create(**x)) or studies[-1]
    )
    search(unhurried("optuna", context_of(DENSE)), 120, lambda schedule: 1.0)
    trials = studies[-1].trials
    assert 30 <= len(trials) < 100
    packings = {
        (t.params.get("dense.tiled/packing"), "dense.tiled/prefetch" in t.params) for t in trials
    }
    assert ("plain", True) not in packings
    assert ("panels", True) in packings


def test_knob_values_that_give_one_kernel_have_one_effect():
    space = context_of("conv2d h=7 w=7 cin=32 cout=32 kernel=3 pad=1").space
    for name in ("conv.direct", "conv.winograd"):
        usual, codes = space.fallbacks[name], {}
        for value in space.knobs[name]["row_block"]:
            schedule = Schedule(usual.template, {**usual.config, "row_block": value})
            codes.setdefault(schedule.canonical_form, set()).add(schedule.build().hash)
        assert len(codes) < len(space.knobs[name]["row_block"])
        assert [len(own) for own in codes.values()] == [1] * len(set().union(*codes.values()))


def test_a_step_turns_one_knob_to_its_next_value():
    space = context_of(DENSE).space
    usual = space.fallback.config
    turned = [
        {k: v for k, v in s.config.items() if v != usual[k]} for s in space.steps(space.fallback)
    ]
    assert all(len(own) == 1 for own in turned)
    assert [own["unroll"] for own in turned if "unroll" in own] == [8, 3]
    assert {own["prefetch"] for own in turned if "prefetch" in own} == {"none", "ahead"}
