from pathlib import Path

import numpy as np
import pytest
from runs import board, column, results, table

import longrein

EXAMPLES = Path(__file__).parents[2] / "examples"


def train(name, run):
    overrides = {"stop.steps": 1200, "algorithm.batch_size": 300}
    longrein.train(EXAMPLES / name / "run.toml", run, overrides=overrides, quiet=True)


def test_rewards_by_agent(run, learner):
    train("rewards_by_agent", run)
    scalars = board(run)
    boats = [
        dict(scalars[f"agent_reward_mean/boat_{size}"]) for size in ("small", "medium", "large")
    ]
    for step, team in scalars["episode_reward_mean"]:
        assert sum(boat[step] for boat in boats) == pytest.approx(team, rel=1e-5)
    assert len(table(run, "agents")) == 3 * len(table(run, "episodes")) == 180


def test_simulator_metric(run, learner):
    train("simulator_metric", run)
    served = np.array(column(run, "episodes", "custom_metrics/customers_served"))
    iterations = np.array(column(run, "episodes", "iteration"))
    assert len(served) == 20
    for row in results(run):
        expected = served[iterations == row["training_iteration"]].mean()
        assert row["custom_metrics/customers_served_mean"] == pytest.approx(expected)
