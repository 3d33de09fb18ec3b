"""Tiny tasks whose values are known in closed form. Every action here is a logged one."""

import msgspec
import numpy as np
import pytest

from longrein.acting.actor import Actor
from longrein.acting.roster import PolicySpaces, Role
from longrein.acting.step import Step
from longrein.algorithms import make_algorithm, off_policy
from longrein.algorithms.interface import Progress
from longrein.algorithms.replay_settings import DQNSettings, SACSettings
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

HERE, THERE = [1.0, 0.0], [0.0, 1.0]
QUICK = {"minibatch_size": 32, "learning_starts": 0, "updates_per_step": 1, "lr": 5e-3, "tau": 0.05}
DIAL = Box((1,), 0, 10)


class Probe:
    def __init__(self, action, observation=Box((2,)), **settings):  # noqa: B008
        self.role = Role("p", PolicySpaces(observation, action))
        kind = SACSettings if isinstance(action, Box) else DQNSettings
        self.settings = kind(**QUICK | {"gamma": 0.5} | settings)
        self.algorithm = make_algorithm(self.settings, ModelSettings(hidden=[16]), self.role, 0)

    def step(self, obs, action=None, reward=0.0, then=None, **fields):
        pack = self.role.observations.pack
        step = Step("a", "p", pack(obs, "obs"), reward=reward, terminated=then is None, **fields)
        step.action = b"" if action is None else self.role.actions.pack(action, "action")
        step.next_obs = None if then is None else pack(then, "obs")
        return step

    def update(self, steps, **changes):
        settings = msgspec.structs.replace(self.settings, **changes)
        return self.algorithm.update(steps, settings, Progress(0, None))

    def learn(self, steps, gradient_steps=600):
        self.update(steps, updates_per_step=gradient_steps / len(steps))
        return self.update(steps, updates_per_step=200 / len(steps), lr=5e-4)

    def choose(self, obs, count=1, greedy=True, **fields):
        steps = [self.step(obs, **fields) for _ in range(count)]
        Actor(self.role, self.algorithm.graph(), self.algorithm.weights(), 0, 0).choose(
            steps, greedy
        )
        return [self.role.actions.unpack(s.action) for s in steps], np.array(
            [s.logp for s in steps]
        )

    def best(self, obs, **fields):
        return self.choose(obs, **fields)[0][0]


@pytest.mark.parametrize("action", [Discrete(2), DIAL], ids=["dqn", "sac"])
@pytest.mark.parametrize(
    ("then", "elapsed", "reward", "value"),
    [(None, None, 1, 1), (HERE, None, 1, 2), (HERE, 6.0, 1, 4 / 3), (HERE, None, -1e9, -2e9)],
    ids=["terminated", "truncated", "two time units", "huge rewards"],
)
def test_values(action, then, elapsed, reward, value):
    probe = Probe(action, time_unit=3.0, lr=0.01)
    actions = [0, 1] if action == Discrete(2) else np.linspace(0, 10, 20)[:, None]
    fields = {"elapsed": elapsed, "truncated": then is not None}
    report = probe.learn([probe.step(HERE, a, reward, then, **fields) for a in actions])
    assert report["q_mean"] == pytest.approx(value, rel=0.03)


def test_dqn_learns_the_mean_of_a_rare_large_reward():
    probe = Probe(Discrete(2))
    gamble = [probe.step(HERE, 1, 40.0 * (draw == 0)) for draw in range(10)]
    probe.learn(gamble + [probe.step(HERE, 0, 2.0)] * 10)
    assert probe.best(HERE) == 1


@pytest.mark.parametrize(("next_mask", "best"), [(None, 1), (b"\1\0", 0)])
def test_dqn_does_not_count_on_an_illegal_action(next_mask, best):
    """Going on pays 0.5 × 8 if the action worth 8 is legal there. Stopping pays 2."""
    probe = Probe(Discrete(2))
    onward = probe.step(HERE, 1, 0.0, THERE, truncated=True, next_mask=next_mask)
    there = [probe.step(THERE, 0, 0.0), probe.step(THERE, 1, 8.0)]
    probe.learn([probe.step(HERE, 0, 2.0), onward, *there])
    assert probe.best(HERE) == best and probe.best(THERE) == 1
    assert probe.best(THERE, mask=b"\1\0") == 0


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
def test_dqn_explores_among_legal_actions_as_often_as_epsilon_says(epsilon):
    probe, mask = Probe(Discrete(210), epsilon=epsilon), bytes(i % 70 == 5 for i in range(210))
    for name, array in (state := probe.algorithm.state()).items():
        if name.endswith("output/bias"):
            array[[0, 75]] = 100, 1
    probe.algorithm.restore(state)
    actions, logps = probe.choose(HERE, 20_000, greedy=False, mask=mask)
    assert set(actions) <= {5, 75, 145} and probe.best(HERE, mask=mask) == 75
    chance = 1 - 2 * epsilon / 3
    assert actions.count(75) / len(actions) == pytest.approx(chance, abs=0.015)
    assert np.exp(logps[actions.index(75)]) == pytest.approx(chance, abs=1e-3)


def test_plain_dqn_reads_an_image_and_makes_several_choices():
    space = Dict({"gears": MultiDiscrete([3, 3], start=[1, -1]), "lamp": MultiBinary(1)})
    plain = {"double": False, "dueling": False, "layer_norm": False, "minibatch_size": 16}
    probe, rng = Probe(space, Box((7, 7, 12), 0, 255, "uint8"), **plain), np.random.default_rng(0)
    images = np.zeros((2, 7, 7, 12), np.uint8)
    images[0, :3], images[1, 4:] = 255, 255
    goals, steps = [[3, -1, 1], [1, 0, 0]], []
    for which in rng.integers(2, size=200):
        chosen = rng.integers([1, -1, 0], [4, 2, 2])
        action = {"gears": chosen[:2], "lamp": chosen[2:]}
        steps.append(probe.step(images[which], action, float((chosen == goals[which]).sum())))
    probe.learn(steps, 100)
    for image, goal in zip(images, goals):
        assert np.concatenate([*probe.best(image).values()]).tolist() == goal


def test_sac_finds_each_best_action_and_keeps_its_entropy():
    probe = Probe(DIAL, target_entropy=-0.5, lr=0.01)
    tried = [
        (obs, goal, a) for obs, goal in [(HERE, 3), (THERE, 8)] for a in np.linspace(0, 10, 41)
    ]
    report = probe.learn([probe.step(obs, [a], -abs(a - goal)) for obs, goal, a in tried], 1500)
    assert [probe.best(HERE)[0], probe.best(THERE)[0]] == pytest.approx([3, 8], abs=0.5)
    assert report["entropy"] == pytest.approx(-0.5, abs=0.15)


def test_sac_gives_the_true_density_of_its_actions():
    actions, logps = Probe(DIAL).choose(HERE, 20_000, greedy=False)
    inside = (np.ravel(actions) > 6) & (np.ravel(actions) < 9)
    assert np.mean(inside / np.exp(logps)) == pytest.approx(2 * 3 / 10, rel=0.04)


def test_gradient_steps_follow_the_settings_and_nothing_compiles_again():
    probe = Probe(Discrete(2), learning_starts=25, updates_per_step=0.25)
    probe.algorithm.warm_up()
    compiled, steps = off_policy.learn._cache_size(), [probe.step(HERE, 0, 1.0)] * 10
    assert [probe.update(steps)["gradient_steps"] for _ in range(6)] == [0, 0, 2, 3, 2, 3]
    changes = {"updates_per_step": 10, "n_steps": 7, "gamma": 0.9, "tau": 1.0, "epsilon": 0.5}
    assert probe.update(steps[:7], **changes)["gradient_steps"] == 70
    before = probe.algorithm.state()["weights"]
    assert probe.update(steps, lr=0.0)["lr"] == 0
    assert np.array_equal(before, probe.algorithm.state()["weights"])
    assert off_policy.learn._cache_size() == compiled


@pytest.mark.parametrize(("space", "action"), [(Discrete(2), 0), (DIAL, [1.0])], ids=["dqn", "sac"])
def test_an_update_that_is_not_finite_is_discarded_but_its_steps_are_kept(space, action):
    probe = Probe(space)
    steps, before = [probe.step(HERE, action, 1.0)] * 10, probe.algorithm.weights()
    assert probe.update(steps, lr=1e38)["discarded"] == 1
    assert all(np.array_equal(before[k], array) for k, array in probe.algorithm.weights().items())
    report = probe.update(steps)
    assert (report["discarded"], report["buffer_steps"]) == (0, 20)
