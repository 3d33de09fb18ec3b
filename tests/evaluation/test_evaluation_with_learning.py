"""The tests that need real updates."""

import csv
import random
from pathlib import Path

import numpy as np
import runs

import longrein
from longrein.training import checkpoints

ECHO = f"{Path(__file__).with_name('evaluated_envs.py')}:Echo"
EXAMPLE = Path(__file__).parents[2] / "examples" / "evaluate_each_agent"


def test_evaluating_changes_nothing_in_training(tmp_path):
    settings = {
        "env": {"id": ECHO, "count": 2, "kwargs": {"global_random": True}},
        "algorithm": {"batch_size": 32, "minibatch_size": 32, "epochs": 1},
        "model": {"hidden": [8]},
        "stop": {"iterations": 4},
    }
    states = []
    for name, more in (("plain", {}), ("evaluated", {"evaluation": {"every": 1, "greedy": False}})):
        np.random.seed(0), random.seed(0)
        longrein.train(settings | more, tmp_path / name, quiet=True)
        saved = checkpoints.load(checkpoints.path_in(tmp_path / name / "trial_0"))
        states.append(saved.policies["default_policy"])
    np.testing.assert_equal(states[0].state, states[1].state)
    assert states[0].random_state == states[1].random_state
    assert runs.table(tmp_path / "plain", "episodes") == runs.table(
        tmp_path / "evaluated", "episodes"
    )
    rewards = runs.column(tmp_path / "evaluated", "progress", "evaluation/episode_reward_mean")
    assert len(set(rewards)) == 4
    # The normaliser has moved by now, and comes back from the checkpoint with the weights.
    assert longrein.evaluate(tmp_path / "evaluated").summary()["episode_reward_mean"] == rewards[-1]


def test_the_example_evaluates_each_agent_in_twelve_lines(tmp_path):
    own = [(EXAMPLE / name).read_text() for name in ("run.toml", "per_agent.py")]
    assert sum(len(text.splitlines()) for text in own) <= 12
    result = longrein.train(EXAMPLE / "run.toml", tmp_path, quiet=True)
    deliveries = [result[f"evaluation/case/{case}/stats/deliveries_mean"] for case in range(3)]
    assert 1 < deliveries[0] < deliveries[1] < deliveries[2]

    done = runs.command("evaluate", tmp_path, "--workers", 0, "--out", tmp_path / "again")
    assert done.returncode == 0 and "case/2/stats/deliveries_mean" in done.stdout
    during = max((tmp_path / "trial_0" / "evaluation").iterdir()) / "episodes.csv"
    assert during.read_text() == (tmp_path / "again" / "episodes.csv").read_text()
    rows = list(csv.DictReader(during.read_text().splitlines()))
    distances = [(row["case"], round(float(row["stats/distance"]), 6)) for row in rows]
    assert distances == [("0", 2.5)] * 5 + [("1", 5)] * 5 + [("2", 10)] * 5

    done = runs.command("evaluate", tmp_path, "--episodes", 3, "--workers", 0, "--sample")
    assert "95% interval" in done.stdout and "3 episodes are in" in done.stdout
