"""Each ability has a task that is solved with it, and is not solved without it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from learning_probes import Learner, Turn

from longrein.errors import SettingsError
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box, Dict, Discrete, Sequence


def scores(task, updates, *learners, test=None):
    for learner in learners:
        learner.practise(task, updates)
    return [learner.score(test or task) for learner in learners]


def test_a_gru_recalls_a_cue():
    def task(rng):
        cue = int(rng.integers(2))
        yield Turn([2 * cue - 1, 0])
        for _ in range(rng.integers(2, 6)):
            yield Turn([0, 0])
        return (yield Turn([0, 1])) == cue

    models = (ModelSettings(memory="gru", memory_size=16), None)
    with_it, without = scores(task, 15, *(Learner(Box((2,)), Discrete(3), m) for m in models))
    assert with_it == 1
    assert without < 0.6


def test_training_sequences_start_from_the_memory_that_acted():
    """Lives are cut by the batch and by the sequences, yet every probability comes out the same."""

    def task(rng):
        for _ in range(90):
            yield Turn(rng.normal(size=2), reward=rng.normal())
        return 0

    learner = Learner(Box((2,)), Discrete(3), ModelSettings(memory="gru", memory_size=16), lr=0.01)
    learner.practise(task, 2)
    steps = learner.play(task, 5)[103:][:256]
    policy, scales = learner.algorithm.acting()
    rows = learner.algorithm._batches.of(steps, 1, 1).rows
    unroll = jax.jit(
        lambda rows: policy.encoder.unroll(scales, rows.obs, rows.memory, rows.fresh, 32)
    )
    in_order = sorted(steps, key=lambda step: (step.life, step.index))
    acted = [np.frombuffer(step.next_memory, "f4") for step in in_order]
    np.testing.assert_allclose(unroll(rows)[1], acted, atol=1e-5)


def test_a_cnn_tells_shapes_apart_wherever_they_are():
    def task(rng, flat=False):
        picture, upright = np.zeros((12, 12, 1), np.uint8), int(rng.integers(2))
        row, column = rng.integers(1, 11, 2)
        picture[row - upright : row + upright + 1, column - 1 + upright : column + 2 - upright] = (
            255
        )
        return (yield Turn(picture.ravel() if flat else picture)) == upright

    cnn, dense = (
        Learner(Box(s, 0, 255, "uint8"), Discrete(2), epochs=3) for s in ((12, 12, 1), (144,))
    )
    assert scores(task, 4, cnn)[0] > 0.95
    assert scores(lambda rng: task(rng, True), 4, dense)[0] < 0.85


def test_attention_finds_the_flagged_entity_in_longer_lists_than_it_has_seen():
    def task(rng, count, padded=False):
        entities = np.stack([np.zeros(count), rng.choice([-1, 1], count)], 1)
        flagged = rng.integers(count)
        entities[flagged, 0] = 1
        seen = np.pad(entities, ((0, 12 - count), (0, 0))) if padded else entities
        return (yield Turn(seen)) == (entities[flagged, 1] > 0)

    def score(space, padded):
        """A median, since what a network makes of lengths that it never saw varies by seed."""
        learners = [Learner(space, Discrete(2), seed=seed, epochs=4) for seed in range(5)]
        short, long = (lambda r: task(r, r.integers(1, 6), padded)), (lambda r: task(r, 12, padded))
        return np.median(scores(short, 10, *learners, test=long))

    assert score(Sequence(Box((2,)), 12), False) > 0.95
    assert score(Box((12, 2)), True) < 0.8


class Product(eqx.Module):
    """Multiplies two parts, which a network without hidden layers cannot."""

    linear: eqx.nn.Linear
    columns: jax.Array

    def __init__(self, observation, key):
        self.linear = eqx.nn.Linear(observation["left"].size, 4, key=key)
        self.columns = jnp.array([0])

    def __call__(self, observation):
        product = observation["left"] * observation["right"][self.columns]
        return self.linear(product), {"product": product}


def test_the_users_module_is_trained_and_its_extras_come_out():
    def task(rng):
        left, right = rng.choice([-1, 1], 2)
        return (yield Turn({"left": [left], "right": [right]})) == (left == right)

    space = Dict({"left": Box((1,)), "right": Box((1,))})
    own, linear = (
        Learner(space, Discrete(2), ModelSettings(hidden=[], module=module))
        for module in (f"{__file__}:Product", None)
    )
    name = "policy/encoder/custom/weights/linear/weight"
    before = own.actor.weights[name]
    with_it, without = scores(task, 5, own, linear)
    assert with_it == 1
    assert without < 0.85
    assert not np.array_equal(before, own.actor.weights[name])
    own.actor.keep_outputs = True
    (step,) = own.play(task, 1)
    assert abs(step.outputs["product"][0]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda example, key: lambda x: jnp.sort(x), "the JAX operation 'sort'"),
        (lambda example, key: lambda x: x @ jnp.ones(7), "called on one observation: TypeError"),
        (lambda example, key: lambda x: {"a": x}, "expected it to return features"),
        (lambda: None, r"built as Name\(example_observation, key=key\)"),
    ],
)
def test_a_module_that_cannot_work_is_refused(module, message):
    with pytest.raises(SettingsError, match=f"model.module.*{message}"):
        Learner(Box((2,)), Discrete(2), ModelSettings(module=module))


def test_a_central_critic_explains_what_the_agent_cannot_see():
    def task(rng):
        weather = rng.normal()
        action = yield Turn([0, 0], state=[weather])
        return 100 * weather + (action == 1)

    central, own = (
        Learner(Box((2,)), Discrete(3), state=Box((1,)), critic=critic)
        for critic in ("central", "own")
    )
    assert central.practise(task, 20)["explained_variance"] > 0.99
    assert own.practise(task, 20)["explained_variance"] < 0.05
    shares = [np.mean([s.action[0] == 1 for s in x.play(task, 500)]) for x in (central, own)]
    assert shares[0] > 0.9 > shares[1]


@pytest.mark.parametrize(("timed", "choice"), [(True, 0), (False, 1)])
def test_elapsed_time_makes_a_quick_small_reward_beat_a_slow_large_one(timed, choice):
    def task(rng):
        """The time is stamped on the step after the choice, which waits for the reward."""
        slow = (yield Turn([0, 0])) == 1
        yield Turn([1, slow], elapsed=(40.0 if slow else 2.0) if timed else None)
        yield Turn([2, slow])
        return 2 if slow else 1

    learner = Learner(Box((2,)), Discrete(3), gamma=0.9, time_unit=2.0)
    learner.practise(task, 10)
    assert learner.score(task) == 1 + choice
