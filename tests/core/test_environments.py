import os

import gymnasium
import numpy as np
import pytest
from runs import board, books_balance, column, command, results, table

import longrein

QUICK = {"algorithm": {"batch_size": 256}}


class Counter(gymnasium.Env):
    """Reuses its observation array, and runs out of time after three steps."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(3)

    def __init__(self, fault=None, marker=None):
        self.value, self.fault, self.marker = np.zeros(1, np.float32), fault, marker

    def reset(self, seed=None, options=None):
        self.value[0] = 0
        return self.value, self.info()

    def info(self):
        return {"action_mask": np.int8([0, 1, 0]), "clock": float(self.value[0]) ** 2}

    def step(self, action):
        assert action == 1
        self.value += 1
        if self.fault == "nan":
            self.value[0] = np.nan
        elif self.fault == "raise":
            raise KeyError("the model broke")
        elif self.fault == "exit" and not (self.marker and os.path.exists(self.marker)):
            open(self.marker or os.devnull, "w").close()
            os._exit(3)
        return self.value, 1, False, self.value[0] == 3, self.info()


def counter(**kwargs):
    return {"id": f"{__file__}:Counter", "count": 2, "kwargs": kwargs}


def test_a_time_limit_is_a_truncation_and_no_step_spans_a_reset(run, learner):
    settings = {"env": counter(), "algorithm": {"batch_size": 6}, "stop": {"episodes": 4}}
    longrein.train(settings, run, quiet=True)
    seen = [(*np.frombuffer(s.obs + s.next_obs, np.float32), s.truncated) for s in learner.steps]
    assert sorted(seen) == sorted([(0, 1, False), (1, 2, False), (2, 3, True)] * 4)
    assert not any(step.terminated for step in learner.steps)


def test_an_environments_clock_gives_each_step_its_duration(run, learner):
    env = counter() | {"count": 1, "time_key": "clock"}
    longrein.train({"env": env, "algorithm": {"batch_size": 3}, "stop": {"episodes": 1}}, run)
    assert [step.elapsed for step in learner.steps] == [1, 3, 5]


def test_a_seeded_run_repeats_exactly_whatever_the_workers(tmp_path):
    def outcome(name, seed, workers):
        env = {"id": "CartPole-v1", "count": 3, "workers": workers}
        settings = QUICK | {"seed": seed, "env": env, "stop": {"steps": 1500}}
        longrein.train(settings, tmp_path / name, quiet=True)
        weights = longrein.load_policy(tmp_path / name).weights
        rows = [row | {"time_total_s": 0} for row in results(tmp_path / name)]
        return rows, table(tmp_path / name, "episodes"), [w.tobytes() for w in weights.values()]

    first = outcome("first", 1, 0)
    assert outcome("again", 1, 2) == first
    assert outcome("other", 2, 0)[1] != first[1]


def test_cartpole_is_learned_and_tensorboard_agrees_with_the_csv(run):
    finished = command("train", "CartPole-v1", "--out", run, "--set", "stop.steps=40_000")
    assert (finished.returncode, finished.stderr) == (0, "")
    policy, env, returns = longrein.load_policy(run), gymnasium.make("CartPole-v1"), []
    for seed in range(10):
        (observation, _), over = env.reset(seed=seed), False
        returns.append(0)
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            returns[-1], over = returns[-1] + reward, terminated or truncated
    assert np.mean(returns) > 300

    scalars, rows = board(run), table(run, "progress")
    for key in ("episode_reward_mean", "episode_len_mean", "learner/default_policy/policy_loss"):
        in_csv = [(int(row["timesteps_total"]), float(row[key])) for row in rows if row[key]]
        assert np.allclose(scalars[key], in_csv, rtol=1e-6)
    for row in results(run):
        ended = [
            e for e in table(run, "episodes") if int(e["iteration"]) == row["training_iteration"]
        ]
        rewards = [float(e["reward"]) for e in ended if e["status"] == "completed"]
        assert row["episode_reward_mean"] == (pytest.approx(np.mean(rewards)) if rewards else None)


@pytest.mark.parametrize(
    "env_id, policies",
    [
        ("pettingzoo:mpe/simple_spread_v4", {"default_policy"}),
        ("pettingzoo:mpe/simple_adversary_v3", {"adversary", "agent"}),
        ("pettingzoo:classic/tictactoe-v3", {"default_policy"}),
        ("Taxi-v4", {"default_policy"}),
        ("Blackjack-v1", {"default_policy"}),
    ],
)
def test_real_environments(env_id, policies, run, learner):
    settings = QUICK | {"env": {"id": env_id, "count": 2}, "stop": {"episodes": 6}, "record": True}
    last = longrein.train(settings, run, quiet=True)
    assert {row["policy"] for row in table(run, "agents")} == policies
    assert books_balance(last)
    if "tictactoe" in env_id:  # An illegal move would cost its player 1, and pay the other nothing.
        assert set(column(run, "episodes", "reward")) == {0}
        assert 1 in column(run, "agents", "reward")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "fault, error, message",
    [("nan", longrein.SimulatorError, "bad value: observation.*NaN"), ("raise", KeyError, "broke")],
)
def test_a_faulty_environment_stops_the_run_with_a_checkpoint(
    fault, error, message, workers, run, learner
):
    with pytest.raises(error, match=message):
        longrein.train({"env": counter(fault=fault) | {"workers": workers}}, run, quiet=True)
    assert [row["status"] for row in table(run, "episodes")] == ["interrupted"] * 2
    assert longrein.load_policy(run).act([0], [0, 0, 1]) == 2


def test_a_dead_worker_is_replaced(run, learner, tmp_path):
    env = counter(fault="exit", marker=str(tmp_path / "died")) | {"workers": 1}
    longrein.train({"env": env, "stop": {"episodes": 2}}, run, quiet=True)
    statuses = [row["status"] for row in table(run, "episodes")]
    assert statuses == ["abandoned"] * 2 + ["completed"] * 2


def test_an_environment_that_keeps_killing_its_worker_ends_the_run(run, learner):
    with pytest.raises(longrein.SimulatorError, match="keeps killing its worker.*status 3"):
        longrein.train({"env": counter(fault="exit") | {"workers": 1}}, run, quiet=True)


def test_the_demo_learns_over_the_wire(run):
    finished = command(
        "demo", "--out", run, "--set", "stop.steps=8000", "--set", "stop.seconds=140"
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert f"tensorboard --logdir '{run}'" in finished.stdout
    parcels = [
        n for n in column(run, "episodes", "custom_metrics/parcels_delivered") if n is not None
    ]
    assert np.mean(parcels[-20:]) > np.mean(parcels[:20]) + 3
    assert "Training has finished" in (run / "simulators" / "simulator_0.log").read_text()
