"""DQN and SAC in whole runs: every source, resuming, prefilling, PBT and export."""

import contextlib

import gymnasium
import numpy as np
import pytest
from runs import BOX, TWO, books_balance, results, serving

import longrein
from longrein.acting.graph import session_for
from longrein.errors import SettingsError, StorageError

SIDES = [[1.0, 0.0], [0.0, 1.0]]
DIAL = {"type": "box", "shape": [1], "low": 0, "high": 10}
QUICK = {"minibatch_size": 32, "learning_starts": 32, "updates_per_step": 1, "lr": 5e-3}
QUICK |= {"tau": 0.05, "steps_per_update": 32, "steps_per_iteration": 64}
DQN = {"algorithm": {"name": "dqn", **QUICK}, "model": {"hidden": [16]}}
ONLY_DQN = {"size": 2, "search": {"algorithm.name": {"choice": ["dqn"]}}}
STORED = "learner/default_policy/buffer_steps"


class Matching(gymnasium.Env):
    """Naming the side shown pays 1. Each episode is one step."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return np.float32(SIDES[self.side]), {}

    def step(self, action):
        return np.float32(SIDES[self.side]), float(action == self.side), True, False, {}


def train(out, steps, **overrides):
    settings = DQN | {"env": {"id": f"{__file__}:Matching"}, "stop": {"steps": steps}}
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return longrein.train(settings, out, overrides=overrides, quiet=True)


def answers(run, policy=None):
    return list(map(longrein.load_policy(run, policy).act, SIDES))


@pytest.mark.parametrize("mode", ["remote", "local"])
def test_dqn_and_sac_learn_side_by_side_and_export(tmp_path, mode):
    run = tmp_path / "run"
    policies = {
        "pickers": {"agents": ["picker_*"], "observation": BOX, "action": TWO},
        "dial": {"observation": BOX, "action": DIAL, "algorithm": {"name": "sac", **QUICK}},
    }
    with serving(run, DQN | {"policies": policies, "stop": {"steps": 640}}) as trainer:
        client, rng = longrein.PolicyClient(trainer.address, mode), np.random.default_rng(0)
        with client, contextlib.suppress(longrein.TrainingFinished):
            while True:
                sides = dict(
                    zip(["picker_0", "picker_1", "dial"], rng.integers(2, size=3).tolist())
                )
                episode = client.start_episode()
                actions = client.get_action(episode, {a: SIDES[s] for a, s in sides.items()})
                rewards = {"dial": -abs(float(actions.pop("dial")[0]) - 2 - 6 * sides["dial"])}
                client.log_returns(
                    episode, rewards | {a: float(actions[a] == sides[a]) for a in actions}
                )
                client.end_episode(episode)
        trainer.thread.join(60)
    assert answers(run, "pickers") == [0, 1] and books_balance(results(run)[-1])
    assert np.ravel(answers(run, "dial")) == pytest.approx([2, 8], abs=1.5)
    if mode == "local":
        for policy, more in [("pickers", {"action_mask": np.ones((2, 2), bool)}), ("dial", {})]:
            model = longrein.export(run, tmp_path / "policy.onnx", policy).read_bytes()
            (got,) = session_for(model).run(["action"], {"observation": np.float32(SIDES), **more})
            assert np.allclose(got, answers(run, policy), atol=1e-4)


def test_logged_actions_train_and_their_recording_prefills_another_run(tmp_path):
    logged, wide = tmp_path / "logged", BOX | {"dtype": "float64"}
    settings = DQN | {"record": True, "spaces": {"observation": wide, "action": TWO}}
    with serving(logged, settings | {"stop": {"episodes": 256}}) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            for number in range(256):
                episode, (side, action) = client.start_episode(), divmod(number % 4, 2)
                client.log_action(episode, SIDES[side], action)
                client.log_returns(episode, float(action != side))
                client.end_episode(episode)
        trainer.thread.join(60)
    assert answers(logged) == [1, 0]
    result = train(tmp_path / "run", 32, algorithm__prefill=logged, algorithm__updates_per_step=9)
    assert result[STORED] == 256 + 32
    assert answers(tmp_path / "run") == [1, 0], "the recording outweighs the environment"
    resumed = longrein.resume(tmp_path / "run", overrides={"stop.steps": 64}, quiet=True)
    assert resumed[STORED] == 256 + 64
    with pytest.raises(SettingsError, match=r"prefill.*observation space"):
        train(tmp_path / "other", 32, algorithm__prefill=logged, env__id="CartPole-v1")


def test_a_run_repeats_resumes_with_its_buffer_and_starts_another(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train(first, 256), train(second, 256)
    weights = [longrein.load_policy(run).weights for run in (first, second)]
    assert all(np.array_equal(array, weights[1][name]) for name, array in weights[0].items())
    assert longrein.resume(first, overrides={"stop.steps": 288}, quiet=True)[STORED] == 288

    train(tmp_path / "next", 1, init_from=first)
    assert answers(tmp_path / "next") == [0, 1]
    with pytest.raises(SettingsError, match=r"init_from.*does not fit"):
        train(tmp_path / "ppo", 1, init_from=first, algorithm__name="ppo")

    (page,) = second.glob("trial_0/checkpoints/replay_0/*.npz")
    data = bytearray(page.read_bytes())
    data[1000] ^= 1
    page.write_bytes(data)
    with pytest.raises(StorageError, match=r"replay buffer.*damaged.*remove that folder"):
        longrein.resume(second, overrides={"stop.steps": 288}, quiet=True)
    page.unlink()
    assert longrein.resume(second, overrides={"stop.steps": 288}, quiet=True)[STORED] == 32


def test_under_pbt_a_trial_uses_its_new_values_and_keeps_its_own_buffer(tmp_path):
    search = {"algorithm.epsilon": {"uniform": [0, 1]}, "algorithm.n_steps": {"integer": [1, 5]}}
    population = {"size": 2, "scheduler": "pbt", "interval_steps": 128, "workers": 1}
    train(tmp_path / "run", 512, population=population | {"search": search})
    seen = set()
    for trial in (0, 1):
        for row in results(tmp_path / "run", trial):
            seen.add(epsilon := row["hyperparameters/algorithm.epsilon"])
            assert row["learner/default_policy/epsilon"] == pytest.approx(epsilon)
            assert row[STORED] == pytest.approx(row["steps_trained"] - 16, abs=16)
    assert len(seen) > 2


@pytest.mark.parametrize(
    ("action", "settings", "reason"),
    [
        (TWO, {"algorithm": {"name": "sac"}}, "sac needs continuous actions"),
        (BOX, {"algorithm": {"name": "sac"}}, "give its low and high"),
        (DIAL, {"algorithm": {"name": "dqn"}}, "dqn picks among discrete choices"),
        (TWO, {"algorithm": {"name": "dqn"}, "model": {"memory": "gru"}}, "cannot train a memory"),
        (TWO, {"algorithm": {"name": "dqn", "epsilon": [[0, 2]]}}, "at most 1"),
        (TWO, {"algorithm": {"name": "dqn", "batch_size": 64}}, "mean algorithm.minibatch_size"),
        (TWO, {"algorithm": {"name": "dqn", "prefill": "nowhere"}}, "prefill.*does not exist"),
        (TWO, {"model": {"memory": "gru"}, "population": ONLY_DQN}, "cannot train a memory"),
        (TWO, {"algorithm": {"name": "bc"}}, "bc learns from a recording"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, action, settings, reason):
    spaces = {"spaces": {"observation": BOX, "action": action}, "server": {"port": 0}}
    with pytest.raises(SettingsError, match=reason):
        longrein.Trainer(settings | spaces, tmp_path / "run", quiet=True)
