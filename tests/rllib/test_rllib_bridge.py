import json
import os
import pickle
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from runs import BOX, ONE_AGENT, ZERO, column, serving, table, until

ON = {"server": {"rllib_clients": True}}
QUICK = {"algorithm": {"batch_size": 64, "minibatch_size": 32, "lr": 0.003, "gamma": 0}}
DIAL = {"type": "box", "shape": [1], "low": -1, "high": 1}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """One run of RLlib's client against three servers, since Ray is slow to import."""
    python = os.environ.get("RLLIB_PYTHON")
    if not python:
        missing = "RLLIB_PYTHON does not name an interpreter that has ray[rllib]"
        pytest.fail(missing) if os.environ.get("CI") else pytest.skip(missing)
    out = tmp_path_factory.mktemp("rllib")
    shared = {"policies": {"shared": {"observation": BOX, "action": DIAL}}}
    with (
        serving(out / "learning", ONE_AGENT | ON | QUICK | {"stop": {"episodes": 60}}) as learning,
        serving(out / "team", shared | ON) as team,
        serving(out / "off", {}) as off,
    ):
        script = Path(__file__).with_name("rllib_simulator.py")
        command = [python, script, learning.address, team.address, off.address]
        done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(out=out, saw=json.loads(done.stdout.splitlines()[-1]))


def test_rllibs_client_trains_until_it_is_told_that_the_run_is_over(real):
    rewards = column(real.out / "learning", "episodes", "reward")
    assert len(rewards) == 60
    assert sum(rewards[:10]) / 10 < 8 < 9 < sum(rewards[-10:]) / 10
    assert "training has finished" in real.saw["finished"]


def test_rllibs_client_plays_agents_with_integer_ids(real):
    assert real.saw["episode"] == "named"
    assert real.saw["first"] == [[0, "float32", [1]], [1, "float32", [1]]]
    assert real.saw["second"] == [0], "a done agent's last observation asks for no action"
    lives = [
        (r["agent"], r["steps"], float(r["reward"])) for r in table(real.out / "team", "agents")
    ]
    assert lives == [("0", "3", 4), ("1", "1", 2)]


def test_rllibs_client_is_told_what_to_change(real):
    assert "expected shape (2,), got shape (3,)" in real.saw["wrong shape"]
    assert "inference_mode='remote'" in real.saw["local"]
    assert "server.rllib_clients = true" in real.saw["off"]


def post(trainer, body):
    try:
        with urllib.request.urlopen(trainer.address, body, timeout=60) as response:
            return pickle.loads(response.read())
    except urllib.error.HTTPError as error:
        with error:
            return f"{error.code} {error.read().decode()}"


def send(trainer, command, episode_id=None, **fields):
    return post(trainer, pickle.dumps({"command": command, "episode_id": episode_id, **fields}))


def test_simulators_play_side_by_side_and_refusals_spoil_nothing(tmp_path):
    with serving(tmp_path, ONE_AGENT | ON) as trainer:

        def play(number):
            episode = send(trainer, "START_EPISODE")["episode_id"]
            for _ in range(3):
                assert send(trainer, "GET_ACTION", episode, observation=ZERO)["action"] in (0, 1)
                send(trainer, "LOG_RETURNS", episode, reward=number)
            assert "already open" in send(trainer, "START_EPISODE", episode)
            assert "reward" in send(trainer, "LOG_RETURNS", episode, reward="much")
            assert send(trainer, "END_EPISODE", episode, observation=ZERO) == {}
            return episode

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(play, range(11)))
        assert send(trainer, "END_EPISODE", play(11)) == {}, "ending twice ends once"
        assert "'nobody' is unknown" in send(trainer, "GET_ACTION", "nobody", observation=ZERO)
        assert "'DANCE' is not supported" in send(trainer, "DANCE", "x")
        assert "400 the pickle names 'builtins.print'" in post(trainer, pickle.dumps(print))
        assert "expected a command" in post(trainer, pickle.dumps([1]))
        assert "expected a pickle" in post(trainer, b"{}")
    assert sorted(column(tmp_path, "episodes", "reward")) == [3 * n for n in range(12)]


def test_a_silent_simulators_episode_is_abandoned_when_its_lease_runs_out(tmp_path):
    settings = ONE_AGENT | {"server": {"rllib_clients": True, "lease_seconds": 1}}
    with serving(tmp_path, settings) as trainer:
        send(trainer, "START_EPISODE", "left")
        until(lambda: (tmp_path / "trial_0/episodes.csv").exists() and table(tmp_path, "episodes"))
        assert "'left' is unknown" in send(trainer, "GET_ACTION", "left", observation=ZERO)
    assert [row["status"] for row in table(tmp_path, "episodes")] == ["abandoned"]
