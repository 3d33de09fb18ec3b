import jax
import msgspec
import numpy as np
import pytest
import safetensors.numpy
from learning_probes import Learner, Turn, sample
from msgspec.structs import replace

from longrein.algorithms import ppo
from longrein.algorithms.batches import by_life, discounts_of, shuffled_minibatches
from longrein.algorithms.returns import advantages
from longrein.algorithms.settings import PPOSettings
from longrein.errors import SettingsError, StorageError
from longrein.policy.normaliser import Moments
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


def plain(**settings):
    """Learners with these shapes share one compiled update."""
    return Learner(Box((2,)), Discrete(3), **settings)


def match(rng, scale=1.0, shift=0.0, pay=1.0):
    """Action 1 pays when the first feature is high, and action 0 when it is low."""
    high = int(rng.integers(2))
    return pay * ((yield Turn([shift + scale * high, 7.0])) == high)


def value_of(learner, obs):
    state, scale = learner.algorithm._state, learner.algorithm.acting().normaliser["observation"]
    return float(state.returns.raw(state.networks.critic(scale(np.float32(obs))))[0])


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def moved(before, after):
    return max(np.abs(after[k] - before[k]).max() for k in before if k.startswith("policy"))


@pytest.mark.parametrize(
    ("ending", "reward", "target"),
    [
        ({"truncated": True}, 1, 5.5),
        ({"terminated": True}, 1, 1),
        ({"terminated": True}, -10, -10),
        ({"elapsed": 4.0}, 1, 1 + 0.81 * 5),
        ({"elapsed": 0.0}, 1, 6),
    ],
)
def test_the_target_of_a_last_step(ending, reward, target):
    discount = discounts_of([plain().step([0, 0], **ending)], gamma=0.9, time_unit=2.0)
    value = np.float32([3])
    advantage = advantages(np.float32([reward]), discount, np.float32([0]), value, np.float32([5]))
    assert float((value + advantage)[0]) == pytest.approx(target)


def test_a_step_follows_only_the_previous_step_of_its_life():
    learner = plain()
    arrived = [(1, 0), (2, 4), (1, 1), (2, 5), (3, 6), (1, 3)]
    steps, follows = by_life([learner.step([0, 0], life=a, index=b) for a, b in arrived])
    assert [(step.life, step.index) for step in steps] == sorted(arrived)
    assert follows.tolist() == [False, True, False, False, True, False]


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (64, 1), (130, 1), (130, 8), (5, 8)])
def test_a_pass_takes_each_row_once_in_whole_sequences(rows, length):
    order = shuffled_minibatches(np.random.default_rng(0), rows, 64, length)
    assert sorted(order[order >= 0]) == list(range(rows))
    assert (order >= 0).any(1).all()
    for sequence in order.reshape(-1, length):
        real = sequence[sequence >= 0]
        assert not len(real) or (real[0] % length == 0 and (np.diff(real) == 1).all())


@pytest.mark.parametrize(("terminated", "value"), [(False, 10.0), (True, 1.0)])
def test_a_time_limit_bootstraps_and_a_death_does_not(terminated, value):
    learner = plain(gamma=0.9, epochs=4)
    for _ in range(40):
        steps = [learner.step([0, 0], life=life, reward=1.0) for life in range(256)]
        learner.actor.choose(steps)
        for step in steps:
            step.terminated, step.truncated = terminated, not terminated
            step.next_obs = None if terminated else step.obs
        learner.update(steps)
    assert value_of(learner, [0, 0]) == pytest.approx(value, rel=0.03)


def test_values_of_interleaved_lives_match_the_closed_form():
    def corridor(rng):
        pay = rng.choice([1.0, -3.0])
        for place in range(3):
            yield Turn([place, pay])
        return pay

    learner = plain(gamma=0.5)
    learner.practise(corridor, 12)
    for pay in (1, -3):
        values = [value_of(learner, [place, pay]) for place in range(3)]
        assert values == pytest.approx([pay / 4, pay / 2, pay], abs=0.08)


@pytest.mark.parametrize(
    "task",
    [{}, {"scale": 1e30}, {"scale": 1e-12}, {"shift": 1e6}, {"pay": 1e25}, {"pay": 1e-9}],
    ids=str,
)
def test_it_learns_at_any_scale_of_features_and_rewards(task):
    learner = plain()
    report = learner.practise(lambda rng: match(rng, **task), 5)
    assert report["discarded"] == 0
    assert learner.score(lambda rng: match(rng, **task)) == pytest.approx(task.get("pay", 1))


def test_it_learns_every_kind_of_action_at_once():
    space = Dict(
        {
            "dial": Box((1,), 0, 10),
            "gear": Box((1,), -2, 2, "int64"),
            "lamps": MultiBinary(2),
            "lane": Discrete(3, start=5),
            "pair": MultiDiscrete([2, 3], start=[0, -1]),
        }
    )

    def task(rng):
        side = int(rng.integers(2))
        a = yield Turn(side + 4)
        right = [a["gear"][0] == 2 * side - 1, a["lane"] == 5 + side, a["pair"][1] == -side]
        return sum(right) + (a["lamps"][0] == side) - abs(a["dial"][0] - 3 - 5 * side) / 3

    learner = Learner(Discrete(2, start=4), space)
    assert learner.score(task) < 2
    learner.practise(task, 25)
    assert learner.score(task) > 3.7


def test_a_masked_action_is_neither_taken_nor_trained():
    def task(rng):
        action = yield Turn([0, 0], mask=[1, 1, 0])
        return [0, 1, 100][action]

    learner = plain(entropy_coeff=0.01)
    report = learner.practise(task, 4)
    assert learner.score(task) == 1
    assert report["entropy"] < np.log(2)
    assert learner.actor.weights["policy/mlp/output/bias"][2] == 0


def test_stale_steps_are_weighted_towards_what_the_policy_would_choose_now():
    """Two actions pay the same. The old weights chose the first far more often."""
    learner, rng = plain(epochs=1, minibatch_size=64), np.random.default_rng(0)
    steps = []
    for life, action in enumerate(rng.permutation([0] * 192 + [1] * 48 + [2] * 16)):
        logp = np.log([192, 48, 16][action] / 256)
        steps.append(learner.step([0, 0], life=life, logp=logp, terminated=True))
        steps[-1].action, steps[-1].reward = action.tobytes(), float(action < 2)
    learner.update(steps, replace(learner.settings, epochs=10))
    first, second, third = learner.actor.weights["policy/mlp/output/bias"]
    assert third < -0.005
    assert abs(first - second) < 0.5 * abs(third)


def test_a_changed_learning_rate_is_really_used_and_nothing_recompiles():
    donor, copy = plain(), plain(seed=1)
    steps, start = donor.play(match, 64), donor.algorithm.weights()
    copy.algorithm.restore(donor.algorithm.state())
    assert donor.update(steps, replace(donor.settings, epochs=1))["lr"] == 0.001
    compiled = ppo.learn._cache_size()
    assert copy.update(steps, replace(copy.settings, epochs=1, lr=0.0012))["lr"] == 0.0012
    sizes = [moved(start, learner.algorithm.weights()) for learner in (donor, copy)]
    assert sizes[1] / sizes[0] == pytest.approx(1.2, rel=1e-3)

    changed = {name: 3 if name == "epochs" else 0.4 for name in PPOSettings.mutable}
    copy.update(steps[:5], replace(copy.settings, **changed))
    assert ppo.learn._cache_size() == compiled
    assert donor.algorithm.graph() is copy.algorithm.graph()


def test_schedules_follow_timesteps():
    learner = plain(lr=[(100, 0.002), (300, 0.0)], entropy_coeff=[(0, 0.0), (400, 0.1)])
    steps = learner.play(match, 8)
    reports = [learner.update(steps, timesteps=at) for at in (0, 200)]
    assert [(r["lr"], r["entropy_coeff"]) for r in reports] == [(0.002, 0), (0.001, 0.05)]
    before = learner.algorithm.weights()
    assert learner.update(steps, timesteps=900)["lr"] == 0
    assert moved(before, learner.algorithm.weights()) == 0


def test_garbage_in_the_padding_changes_nothing(monkeypatch):
    clean, dirty = plain(), plain()
    steps, build = clean.play(match, 100), dirty.algorithm._batches.of

    def spoil(x):
        if np.ndim(x):
            x = x.copy()
            x[101:] = np.random.default_rng(0).uniform(0, 2, x[101:].shape).round(1)
            x[100] = x[100] if x.dtype == bool else x[101]
        return x

    monkeypatch.setattr(dirty.algorithm._batches, "of", lambda *a: jax.tree.map(spoil, build(*a)))
    assert clean.update(steps) == dirty.update(steps)
    assert same(clean.algorithm.state(), dirty.algorithm.state())


def test_a_batch_of_three_trains():
    learner = plain(batch_size=3, minibatch_size=256)
    learner.practise(match, 60)
    assert learner.score(match) == 1


@pytest.mark.parametrize("fault", [{"reward": 1e300}, {"logp": float("nan")}])
def test_an_update_that_is_not_finite_is_discarded_whole(fault):
    learner = plain()
    steps, before = learner.play(match, 50), learner.algorithm.state()
    steps[3] = replace(steps[3], **fault)
    assert learner.update(steps) == {"lr": 0.001, "discarded": 1.0}
    assert same(before, learner.algorithm.state())


def test_warming_up_changes_nothing_and_compiles_the_update():
    learner = plain()
    before = learner.algorithm.state()
    learner.algorithm.warm_up()
    assert same(before, learner.algorithm.state())
    compiled = ppo.learn._cache_size()
    learner.practise(match, 2)
    assert ppo.learn._cache_size() == compiled


def test_a_restored_state_goes_on_exactly_as_the_original():
    first, second = plain(), plain(seed=5)
    first.practise(match, 2)
    stored = safetensors.numpy.save(first.algorithm.state())
    second.algorithm.restore(safetensors.numpy.load(stored))
    steps = first.play(match, 200)
    assert first.update(steps) == second.update(steps)
    assert same(first.algorithm.state(), second.algorithm.state())


@pytest.mark.parametrize("how", ["restore", "adopt"])
def test_the_normaliser_goes_with_the_weights(how):
    first, second = plain(), plain(seed=1)
    steps = [first.step([x, 3], terminated=True) for x in (8, 12)]
    first.actor.choose(steps)
    first.update(steps)
    source = first.algorithm.state() if how == "restore" else first.algorithm.weights()
    getattr(second.algorithm, how)(source)
    scale = second.algorithm.acting().normaliser["observation"]
    assert scale(np.float32([14, 3])).tolist() == [2, 0]
    assert same(first.algorithm.weights(), second.algorithm.weights())


def test_moments_match_numpy_however_the_rows_are_cut():
    rows = np.array([sample(Box((3,)), np.random.default_rng(seed)) for seed in range(50)])
    moments = Moments(np.zeros(()), np.zeros(3), np.ones(3))
    for part in np.split(rows, [1, 1, 20]):
        moments = moments.merged(part)
    np.testing.assert_allclose(moments.mean, rows.mean(0, "f8"))
    np.testing.assert_allclose(moments.variance, rows.var(0, "f8"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ModelSettings(hidden=[64, 32]), r"1/weight' expected shape \[64, 64\], got shape \[32"),
        (ModelSettings(activation="relu"), "tanh/0/weight' expected .* got no such array"),
    ],
)
def test_another_network_is_refused(model, message):
    ours, theirs = plain().algorithm, plain(model=model).algorithm
    before = ours.state()
    with pytest.raises(StorageError, match=message):
        ours.restore(theirs.state())
    with pytest.raises(SettingsError, match=f"init_from.*{message}"):
        ours.adopt(theirs.weights())
    assert same(before, ours.state())


@pytest.mark.parametrize(
    "table",
    [
        {"lr": -1},
        {"lr": float("inf")},
        {"gamma": float("nan")},
        {"lr": []},
        {"lr": [[5, 1], [5, 2]]},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(table):
    with pytest.raises(msgspec.ValidationError, match=next(iter(table))):
        msgspec.convert(table, PPOSettings)
