import json
import os
import shutil
import socket
import subprocess
import threading
from unittest import mock

import pytest
from paths import HttpClient, post
from runs import BOX, ONE_AGENT, TWO, ZERO, board, column, play, results, serving, table, until
from two_nodes import HEAD, OTHER, Cluster

import longrein
from longrein.reporting.journal import read_journal

SMALL = {"algorithm": {"batch_size": 64, "minibatch_size": 64, "epochs": 1}}
USERS_CODE = """
import os
from threading import Lock

import gymnasium
import numpy as np

import longrein


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, odd_info=False):
        self.info = {"lock": Lock()} if odd_info else {}

    def reset(self, seed=None, options=None):
        from corridor_length import read

        self.left, self.place = read(), place()
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(2, np.float32), float(action), not self.left, False, self.info


def place():
    import sys

    ray = sys.modules.get("ray")
    return ray.get_runtime_context().get_actor_id() if ray and ray.is_initialized() else None


class Notes(longrein.Callbacks):
    def on_run_start(self, trial):
        import ray

        seen = os.path.exists(trial.config.parameters["folder"])
        with open(trial.dir / "notes.txt", "a") as notes:
            print(ray.util.get_node_ip_address(), seen, file=notes)

    def on_episode_end(self, episode, trial):
        if episode.env is not None:
            episode.custom_metrics["apart"] = episode.env.place not in (None, place())


def evaluate(trial, evaluator):
    places = set(evaluator.foreach_env(lambda env: place()))
    return evaluator.run().summary() | {"apart": float(places.isdisjoint({None, place()}))}
"""
SIBLING = """
from pathlib import Path


def read():
    return int((Path(__file__).parent / "data" / "length.txt").read_text())
"""


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    try:
        cluster.start_head()
        cluster.start_other()
        with mock.patch.dict(os.environ, cluster.credentials):
            yield cluster
    finally:
        cluster.close()


@pytest.fixture
def private(cluster):
    """A folder with a user's code, which no node can see."""
    folder = cluster.hidden / "project"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "length.txt").write_text("8")
    (folder / "mine.py").write_text(USERS_CODE)
    (folder / "corridor_length.py").write_text(SIBLING)
    return folder


def on(cluster, private):
    return SMALL | {
        "cluster": {"address": cluster.address, "files": [private / "data"]},
        "callbacks": [f"{private}/mine.py:Notes"],
        "parameters": {"folder": str(private)},
    }


def notes(run, trial):
    return [line.split() for line in (run / f"trial_{trial}/notes.txt").read_text().splitlines()]


def journalled(run, trial, episode):
    frames = read_journal(run / f"trial_{trial}" / "journal" / "episodes")
    return sum(episode.encode() in payload for payload, _ in frames)


def test_the_cluster_refuses_to_start_on_a_real_network(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="only loopback"):
        Cluster()


@pytest.mark.ray
def test_pbt_on_two_nodes_is_the_same_run_as_on_one_machine(cluster, private):
    search = {"algorithm.lr": {"log_uniform": [1e-4, 1e-2]}}
    settings = SMALL | {
        "env": {"id": "CartPole-v1", "count": 2},
        "population": {"size": 3, "scheduler": "pbt", "interval_steps": 256, "search": search},
        "record": 2,
        "stop": {"steps": 800},
    }
    here, there = private / "here", private / "there"
    longrein.train(settings, here, overrides={"population.workers": 1}, quiet=True)
    longrein.train(settings | on(cluster, private) | {"callbacks": []}, there, quiet=True)

    def outcome(run, trial):
        weights = longrein.load_policy(run, trial=trial).weights
        recorded = longrein.read_episodes(run / f"trial_{trial}")
        return (
            table(run, "episodes", trial),
            board(run, trial)["episode_reward_mean"],
            {name: array.tolist() for name, array in weights.items()},
            [(episode.id, episode.length) for episode in recorded],
        )

    assert (there / "lineage.jsonl").read_text()
    assert (there / "run.json").read_text() == (here / "run.json").read_text()
    for trial in range(3):
        assert outcome(there, trial) == outcome(here, trial)
        assert all(outcome(there, trial))


@pytest.mark.ray
def test_code_data_and_weights_reach_workers_that_cannot_see_them(cluster, private):
    env = {"id": f"{private}/mine.py:Corridor", "count": 2}
    first, run = private / "first", private / "run"
    longrein.train(SMALL | {"env": env, "seed": 5, "stop": {"steps": 64}}, first, quiet=True)
    settings = on(cluster, private) | {
        "env": env | {"workers": 1},
        "evaluation": {"episodes": 3, "workers": 1, "function": f"{private}/mine.py:evaluate"},
        "init_from": first,
        "stop": {"steps": 64},
    }
    last = longrein.train(settings, run, overrides={"algorithm.lr": 1e-12}, quiet=True)
    assert [seen for _, seen in notes(run, 0)] == ["False"]
    assert last["episode_len_mean"] == last["evaluation/episode_len_mean"] == 8
    assert last["custom_metrics/apart_min"] == last["evaluation/apart"] == 1
    (report,) = run.glob("trial_0/evaluation/*/report.json")
    assert len(json.loads(report.read_text())["episodes"]) == 3
    ours, theirs = (longrein.load_policy(path).weights for path in (run, first))
    for name in [name for name in ours if "normaliser" not in name]:
        assert ours[name] == pytest.approx(theirs[name], abs=1e-6)
    params = json.loads((run / "trial_0" / "params.json").read_text())
    assert params["env"]["id"] == env["id"]
    assert not list(cluster.scratch.glob("longrein-worker-*"))


@pytest.mark.ray
def test_offline_learning_gets_its_recording_and_resumes(cluster, private):
    first, run = private / "first", private / "run"
    env = {"id": f"{private}/mine.py:Corridor", "kwargs": {"odd_info": True}}
    recorded = {"env": env, "record": True, "stop": {"steps": 256}}
    settings = on(cluster, private)
    longrein.train(settings | recorded, first, quiet=True)
    settings |= {"offline": {"path": first}, "stop": {"iterations": 2}}
    settings |= {"algorithm": {"name": "bc", "batch_size": 64}}
    longrein.train(settings, run, overrides={"cluster.resources": {"CPU": 1}}, quiet=True)
    longrein.resume(run, overrides={"stop.iterations": 4}, quiet=True)
    assert column(run, "progress", "training_iteration") == [1, 2, 3, 4]
    assert [seen for _, seen in notes(run, 0)] == ["False", "False"]
    assert longrein.load_policy(run).version == 4


@pytest.mark.ray
@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"cluster.resources": {"GPU": 1}}, "no live node has the resources"),
        ({"cluster.files": ["missing"]}, "cluster.files: there is no"),
        ({"parameters.lock": threading.Lock()}, "cannot be copied to a node"),
        ({"init_from": "missing"}, "init_from: .*missing is not a run"),
    ],
)
def test_a_start_that_fails_says_why_and_leaves_no_run(cluster, private, wrong, cause):
    settings = on(cluster, private) | {"env": {"id": "CartPole-v1"}}
    with pytest.raises(longrein.SettingsError, match=cause):
        longrein.train(settings, private / "run", overrides=wrong, quiet=True)
    assert not (private / "run").exists()


@pytest.mark.ray
def test_simulators_share_one_address_and_each_call_runs_once(cluster, private):
    run = private / "run"
    settings = on(cluster, private) | {
        "population": {"size": 2},
        "evaluation": {"episodes": 2},
        "stop": {"steps": 120},
        "record": True,
    }
    with serving(run, settings) as trainer:
        client = longrein.PolicyClient(trainer.address, observation_space=BOX, action_space=TWO)
        plain = HttpClient(trainer.address)
        for who in (client, plain) * 3:
            assert play(who, [1, 2], episode_id="again") == "again"
            name = play(who, [1, 2])
            assert sum(journalled(run, trial, name) for trial in (0, 1)) == 1
        assert sum(journalled(run, trial, "again") for trial in (0, 1)) == 6

        # A relayed request that is sent twice, and a direct one whose reply is lost.
        started = plain.send({"call": "start_episode", "episode": "relayed"})
        with pytest.raises(longrein.CallRefused, match="already open"):
            plain.start_episode("relayed")
        calls = [
            {"call": "get_action", "episode": "relayed", "observation": ZERO},
            {"call": "log_returns", "episode": "relayed", "reward": 7},
        ]
        request = {"type": "request", "session": plain.session, "seq": 1, "calls": calls}
        assert post(started["address"], request) == post(started["address"], request)
        plain.send(*calls)
        plain.seq -= 1
        plain.send(*calls)
        plain.end_episode("relayed")
        plain.end_episode("relayed")
        client.start_episode("direct")
        client.log_media("direct", "plan", [[0, 255], [255, 0]])
        node = client._episodes["direct"].outbox.session
        assert node.address.startswith((f"http://{HEAD}:", f"http://{OTHER}:"))
        node._socket._read = lambda: (_ for _ in ()).throw(ConnectionResetError())
        client.get_action("direct", ZERO)
        client.log_returns("direct", 5)
        client.end_episode("direct")
        plain.start_episode("left")
        plain.get_action("left", ZERO)
        plain.__exit__()

        local, evaluated = longrein.PolicyClient(trainer.address, "local"), []
        with client, local, pytest.raises(longrein.TrainingFinished):
            while True:
                for who in client, local:
                    assignment = who.assignment(play(who, [1] * 4))
                    evaluated += [assignment.trial] * assignment.evaluation
        trainer.thread.join(60)
    assert {tuple(notes(run, trial)[0]) for trial in (0, 1)} == {
        (HEAD, "False"),
        (OTHER, "False"),
    }
    rows = {row["episode_id"]: row for trial in (0, 1) for row in table(run, "episodes", trial)}
    assert (rows["relayed"]["length"], rows["relayed"]["reward"]) == ("2", "14.0")
    assert (rows["direct"]["length"], rows["direct"]["reward"]) == ("1", "5.0")
    assert rows["left"]["status"] == "abandoned"
    assert list(run.glob("trial_*/media/*-direct/plan*"))
    assert sorted(evaluated) == [0, 0, 1, 1]
    for trial in (0, 1):
        last = results(run, trial)[-1]
        assert (last["timesteps_total"], last["evaluation/episode_reward_mean"]) == (120, 4)
        assert sum(column(run, "episodes", "length", trial)) == 120
        assert sum(e.length for e in longrein.read_episodes(run / f"trial_{trial}")) == 120


@pytest.mark.ray
def test_a_lost_node_s_trials_go_on_behind_the_token_and_tls(cluster, private, monkeypatch):
    """The last test, since it leaves one node."""
    run, pem = private / "run", private / "server.pem"
    subject = ["-subj", "/CN=first", "-addext", "subjectAltName=IP:127.0.0.1", "-days", "1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", pem]
    subprocess.run(["openssl", "req", "-x509", *key, "-out", pem, *subject], check=True)
    settings = on(cluster, private) | ONE_AGENT
    settings |= {"population": {"size": 2}, "checkpoint": {"every": 1}}
    settings |= {"server": {"token": "secret", "certificate": pem}}
    with serving(run, settings) as trainer:
        client = longrein.PolicyClient(trainer.address, token="secret", ca_file=pem)
        with monkeypatch.context() as firewall:
            firewall.setattr("longrein.client.policy_client.reach", lambda first, address: None)
            relayed = longrein.PolicyClient(trainer.address, token="secret", ca_file=pem)
            until(
                lambda: len({relayed.assignment(play(relayed, [1])).trial for _ in range(4)}) == 2
            )

        def simulate(who):
            for _ in range(20):
                play(who, [1] * 4)

        threads = [threading.Thread(target=simulate, args=(who,)) for who in (client, relayed)]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
        until(lambda: all(status.iteration for status in trainer.status().trials))
        steps = [sum(column(run, "episodes", "length", trial)) for trial in (0, 1)]
        assert abs(steps[0] - steps[1]) <= 24
        lost = next(trial for trial in (0, 1) if notes(run, trial)[0][0] == OTHER)

        def open_on(who, trial):
            while who.assignment(episode := who.start_episode()).trial != trial:
                who.get_action(episode, ZERO)
                who.end_episode(episode)
            who.get_action(episode, ZERO)
            return episode

        finished = open_on(client, lost)
        doomed = [(who, open_on(who, lost)) for who in (client, relayed)]
        safe = open_on(client, 1 - lost)
        node = client._episodes[finished].outbox.session
        assert node.address.startswith(f"https://{OTHER}:")
        node._token = "wrong"
        with pytest.raises(longrein.ConnectionFailed, match="token is wrong"):
            node._open(3)
        node._token = "secret"
        weights = longrein.load_policy(run, trial=lost).weights
        client.end_episode(finished)
        cluster.kill(OTHER)

        for who, episode in doomed:
            with pytest.raises(longrein.EpisodeLost):
                who.get_action(episode, ZERO)
        client.end_episode(safe)
        until(lambda: len(notes(run, lost)) == 2, 120)
        again = open_on(client, lost)
        assert client._episodes[again].outbox.session.address.startswith(f"https://{HEAD}:")
        client.end_episode(again)
        relayed.close()
        client.close()
    assert notes(run, lost) == [[OTHER, "False"], [HEAD, "False"]]
    statuses = {row["episode_id"]: row["status"] for row in table(run, "episodes", lost)}
    assert statuses[finished] == statuses[again] == "completed"
    assert journalled(run, 1 - lost, safe) == 1
    rows = results(run, lost)
    assert [row["training_iteration"] for row in rows] == list(range(1, len(rows) + 1))
    restored = longrein.load_policy(run, trial=lost).weights
    assert all((restored[name] == weights[name]).all() for name in weights)
    assert "go on from checkpoints" in (run / "status.json").read_text()
