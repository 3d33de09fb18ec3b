import json
import subprocess
import sys

import numpy as np
import pytest
from learning_probes import ACTION_SPACES, OBSERVATION_SPACES, Learner, sample, shaken

from longrein.acting.actor import Actor, PolicyDiverged
from longrein.errors import CallRefused
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box, Discrete, MultiDiscrete

GRU = ModelSettings(memory="gru", memory_size=8)


def lively(observation=Box((3,)), action=ACTION_SPACES["nested"], model=None):  # noqa: B008
    learner = Learner(observation, action, model)
    learner.actor.load(shaken(learner.algorithm.acting(), learner.rng), 0)
    return learner


def steps_for(learner, count, seed=1):
    rng = np.random.default_rng(seed)
    return [learner.step(sample(learner.role.spaces.observation, rng)) for _ in range(count)]


def chosen(actor, steps, **options):
    actor.choose(steps, **options)
    return [(step.action, step.logp, step.draw, step.next_memory) for step in steps]


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_actions_lie_within_their_space(name):
    learner = lively(action=ACTION_SPACES[name])
    steps = steps_for(learner, 600)
    actions = {action for action, *_ in chosen(learner.actor, steps)}
    assert len(actions) > 1
    for step in steps:
        learner.role.actions.pack(step.action, "action")
        learner.actor.check(step)


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_a_row_does_not_depend_on_its_batch(name):
    learner = lively(OBSERVATION_SPACES[name], model=GRU)
    steps = steps_for(learner, 20)
    together = chosen(learner.actor, steps, rngs=[np.random.default_rng(i) for i in range(20)])
    alone = chosen(learner.actor, steps[7:8], rngs=[np.random.default_rng(7)])
    assert alone == together[7:8]
    assert len({memory for *_, memory in together}) > 1


def test_choices_follow_their_reported_probabilities():
    learner = lively(action=MultiDiscrete([2, 3]))
    steps = [learner.step([1, 0, -1]) for _ in range(20_000)]
    learner.actor.choose(steps)
    reported = {step.action: np.exp(step.logp) for step in steps}
    for action, probability in reported.items():
        share = np.mean([step.action == action for step in steps])
        assert share == pytest.approx(probability, abs=0.012)
    assert chosen(learner.actor, steps[:1], greedy=True)[0][0] == max(reported, key=reported.get)


def test_no_illegal_action_in_100_000_draws():
    learner = Learner(Box((1,)), Discrete(210))
    weights = learner.algorithm.weights()
    weights["policy/mlp/output/bias"] = np.where(np.arange(210) == 7, 100, 0).astype("f4")
    learner.actor.load(weights, 1)
    mask = bytes(index in (3, 100, 209) for index in range(210))
    steps, seen = [learner.step([0], mask=mask) for _ in range(1000)], set()
    for _ in range(100):
        seen |= {action for action, *_ in chosen(learner.actor, steps)}
    assert set(map(learner.role.actions.unpack, seen)) == {3, 100, 209}
    assert steps[0].logp == pytest.approx(-np.log(3), abs=1e-5)
    unmasked = learner.step([0])
    learner.actor.choose([unmasked])
    assert learner.role.actions.unpack(unmasked.action) == 7


def test_a_seed_or_a_random_state_repeats_the_choices():
    learner = lively()
    first, second, other = (
        Actor(learner.role, learner.actor.graph, learner.actor.weights, seed=seed)
        for seed in ([1, 2], [1, 2], [1, 3])
    )
    steps = steps_for(learner, 3000)
    assert chosen(first, steps) == chosen(second, steps) != chosen(other, steps)
    other.set_random_state(json.loads(json.dumps(first.random_state())))
    assert chosen(first, steps) == chosen(other, steps) != chosen(first, steps)


def test_loaded_weights_act_at_once_and_stamp_their_version():
    learner = lively()
    actor, steps = learner.actor, steps_for(learner, 5)
    before = chosen(actor, steps, greedy=True)
    actor.load(shaken(learner.algorithm.acting(), learner.rng), 9)
    assert actor.version == 9
    assert chosen(actor, steps, greedy=True) != before
    assert {step.version for step in steps} == {9}


def test_any_number_of_rows_gives_the_same_actions_from_few_bindings():
    learner = lively(action=Discrete(5))
    steps = steps_for(learner, 600)
    expected = [action for action, *_ in chosen(learner.actor, steps, greedy=True)]
    for count in range(0, 600, 7):
        got = chosen(learner.actor, steps[-count:] if count else [], greedy=True)
        assert [action for action, *_ in got] == expected[600 - count :]
    assert len({id(binding) for binding in learner.actor._bindings.values()}) <= 48


def test_a_logged_step_advances_the_memory_and_nothing_else():
    learner = lively(model=GRU)
    logged, own = steps_for(learner, 3), steps_for(learner, 3)
    before = learner.actor.random_state()
    learner.actor.remember(logged)
    assert learner.actor.random_state() == before
    learner.actor.choose(own)
    assert [step.next_memory for step in logged] == [step.next_memory for step in own]
    assert (logged[0].action, logged[0].logp) == (b"", None)


def test_attention_weights_are_kept_on_request_and_ignore_absent_entities():
    learner = lively(OBSERVATION_SPACES["sequence"])
    steps = [learner.step([{"at": [1, 2], "kind": 0}] * count) for count in (0, 2)]
    learner.actor.choose(steps)
    assert steps[0].outputs is None
    learner.actor.keep_outputs = True
    learner.actor.choose(steps)
    assert not steps[0].outputs["attention"].any()
    np.testing.assert_allclose(steps[1].outputs["attention"], [[0.5, 0.5, 0, 0]] * 4, atol=1e-6)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("draw", None, "draw: expected 4 packed bytes, got 0"),
        ("draw", np.float32("nan").tobytes(), "draw: expected finite"),
        ("logp", None, "draw: expected 0 packed bytes, got 4"),
        ("next_memory", b"abc", "next_memory: expected 32 packed bytes, got 3"),
    ],
)
def test_a_malformed_step_is_refused(field, value, message):
    learner = lively(model=GRU)
    (step,) = steps = steps_for(learner, 1)
    learner.actor.choose(steps)
    setattr(step, field, value)
    with pytest.raises(CallRefused, match=message):
        learner.actor.check(step)


def test_a_broken_network_gives_no_action():
    learner = lively(action=Box((1,), -1, 1))
    learner.actor.load({name: x * np.nan for name, x in learner.actor.weights.items()}, 1)
    with pytest.raises(PolicyDiverged, match="'p'.*not finite"):
        learner.actor.choose(steps_for(learner, 1))


def test_acting_and_settings_import_neither_jax_nor_onnx():
    code = (
        "import sys, longrein.acting.actor, longrein.algorithms.settings, longrein.policy.settings;"
        "assert not {'jax', 'onnx', 'onnxruntime'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
