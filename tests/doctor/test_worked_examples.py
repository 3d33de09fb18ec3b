import json
import re
from pathlib import Path

import numpy as np
import pytest
from runs import board, column, results

import longrein

EXAMPLES = Path(__file__).parents[2] / "examples"


def train(name, run, **overrides):
    longrein.train(EXAMPLES / name / "run.toml", run, overrides=overrides, quiet=True)
    assert json.loads((run / "status.json").read_text())["warnings"] == []
    return run


def test_ten_trials_each_keep_the_metrics_of_their_own_episodes(tmp_path):
    short = {"algorithm.batch_size": 150, "population.interval_steps": 150, "stop.steps": 450}
    run = train("population", tmp_path / "run", **short)
    printed = (run / "simulators/simulator_0.log").read_text()
    for trial in range(10):
        told = [float(rate) for rate in re.findall(rf"trial {trial}: fill rate (\S+)", printed)]
        logged = np.array(column(run, "episodes", "custom_metrics/fill_rate", trial))
        assert len(logged) == 15 and logged == pytest.approx(told, abs=1e-3)
        first = logged[np.array(column(run, "episodes", "iteration", trial)) == 1].mean()
        assert results(run, trial)[0]["custom_metrics/fill_rate_mean"] == pytest.approx(first)
    assert board(run, 9)["custom_metrics/fill_rate_mean"][0][1] == pytest.approx(first)
    assert longrein.load_run(run).lineage.num_rows


def evaluated(run, episodes, **parameters):
    overrides = {f"parameters.{name}": value for name, value in parameters.items()}
    return longrein.evaluate(run, episodes=episodes, overrides=overrides).episodes


def test_job_shop(tmp_path):
    run = train("job_shop", tmp_path / "run", **{"stop.steps": 600, "algorithm.batch_size": 512})
    fifo, weighted = (evaluated(run, 2, rule=rule) for rule in ("fifo", "weighted_shortest"))
    for naive, better in zip(fifo, weighted):
        assert naive.seed == better.seed and naive.reward < better.reward
        assert naive.reward == pytest.approx(-150 * naive.metrics["cost_per_job"])


def test_traffic_lights(tmp_path):
    short = {"stop.episodes": 1, "algorithm.batch_size": 256}
    run = train("traffic_lights", tmp_path / "run", **short)
    assert "learner/lights/lr" in results(run)[0]
    (learned,), (actuated,) = evaluated(run, 1), evaluated(run, 1, controller="actuated")
    assert learned.metrics["cars"] == actuated.metrics["cars"] > 100
    assert len(learned.agent_rewards) == 4 and actuated.metrics["delay_per_car"] > 0
