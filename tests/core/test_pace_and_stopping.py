"""Lag, liveness and stop rules."""

import signal
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import pytest
from paths import WIRE_PATHS, HttpClient, connect
from runs import ONE_AGENT, ZERO, books_balance, play, results, serving, started, table, until

import longrein

SETTINGS = """
[server]
port = 0
[spaces]
observation = { type = "box", shape = [2] }
action = { type = "discrete", n = 2 }
"""


def batches_of(size, **more):
    return ONE_AGENT | {"algorithm": {"batch_size": size}} | more


def statuses(run):
    return [row["status"] for row in table(run, "episodes")]


def timesteps(trainer):
    return trainer.status().timesteps


def fake_clock(trainer):
    now = [time.monotonic()]
    trainer._front.host.service.sessions.clock = lambda: now[0]
    return now


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_requests_do_not_stall_within_the_lag(path, run, learner):
    learner.free.clear()
    with serving(run, batches_of(60)) as trainer, connect(path, trainer.address) as client:
        play(client, [1] * 100)
        assert not learner.batches
        learner.free.set()
    assert len(learner.steps) == 60


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_simulators_that_outrun_the_learner_wait_for_it(path, run, learner):
    learner.free.clear()
    with serving(run, batches_of(50)) as trainer:

        def simulate():
            with connect(path, trainer.address) as client:
                play(client, [1] * 400)

        threads = [threading.Thread(target=simulate) for _ in range(3)]
        for thread in threads:
            thread.start()
        until(lambda: timesteps(trainer) >= 100)
        time.sleep(0.3)
        assert timesteps(trainer) <= 106
        with connect(path, trainer.address) as watcher:
            play(watcher, [1] * 5, training_enabled=False)
        learner.free.set()
        for thread in threads:
            thread.join()
    assert len({(step.life, step.index) for step in learner.steps}) == len(learner.steps) == 1200
    assert all(books_balance(row) for row in results(run))


def test_realtime_answers_and_drops_instead(run, learner):
    learner.free.clear()
    with serving(run, batches_of(50, server={"realtime": True})) as trainer:
        with longrein.PolicyClient(trainer.address) as client:
            play(client, [1] * 500)
        learner.free.set()
    last = results(run)[-1]
    assert (len(learner.steps), last["steps_dropped"], books_balance(last)) == (100, 400, True)


def test_a_step_from_weights_that_are_too_old_is_dropped(run, learner):
    settings = ONE_AGENT | {"algorithm": {"batch_size": 2, "max_staleness": 3}, "max_lag": 0}
    with serving(run, settings) as trainer, longrein.PolicyClient(trainer.address) as client:
        slow = client.start_episode()
        client.get_action(slow, ZERO)
        play(client, [0] * 12)
        client.end_episode(slow)
    assert (results(run)[-1]["steps_dropped"], len(learner.steps)) == (1, 12)


@pytest.mark.parametrize("wait", [0.0, 600.0], ids=["given up", "still gone at the end"])
def test_a_simulator_dies(wait, run, learner):
    code = (
        "import sys, time, longrein; client = longrein.PolicyClient(sys.argv[1]);"
        "e = client.start_episode(); [client.get_action(e, [0, 0]) for _ in range(2)];"
        "time.sleep(100)"
    )
    settings = batches_of(1, record=True, server={"abandon_after_seconds": wait})
    with serving(run, settings) as trainer:
        with subprocess.Popen([sys.executable, "-c", code, trainer.address]) as doomed:
            until(lambda: timesteps(trainer) == 2)
            doomed.kill()
        until(lambda: trainer.status().simulators == 0)
        with longrein.PolicyClient(trainer.address) as client:
            play(client, [5])
    assert sorted(statuses(run)) == ["abandoned", "completed"]
    assert results(run)[-1]["episode_reward_recent"] == 5
    (lost,) = [e for e in longrein.read_episodes(run) if e.status == "abandoned"]
    assert (lost.terminated.tolist(), lost.truncated.tolist()) == ([False] * 2, [False, True])
    assert len(learner.steps) == 2


def test_a_slow_simulator_is_never_given_up_but_a_silent_http_session_is(run, learner):
    with serving(run, batches_of(10)) as trainer, longrein.PolicyClient(trainer.address) as client:
        now, silent = fake_clock(trainer), HttpClient(trainer.address)
        silent.start_episode()
        episode = client.start_episode()
        for step in range(11):
            client.get_action(episode, ZERO)
            now[0] += 400
            trainer._front.host.server.run(trainer._front.host.service.tick)
            assert trainer.status().simulators == (2 if step < 8 else 1)
        until(lambda: learner.batches)
        client.end_episode(episode)
    assert statuses(run) == ["abandoned", "completed"]


@pytest.mark.parametrize("path", WIRE_PATHS)
def test_stop_steps_is_exact_and_keeps_the_last_reward(path, run, learner):
    with serving(run, ONE_AGENT | {"stop": {"steps": 7}}) as trainer:
        with connect(path, trainer.address) as client:
            play(client, [1] * 3)
            play(client, [1] * 4)
            with pytest.raises(longrein.TrainingFinished):
                client.start_episode()
    assert (results(run)[-1]["timesteps_total"], results(run)[-1]["episode_reward_mean"]) == (
        7,
        3.5,
    )


def test_a_slow_client_learns_of_the_stop_at_its_next_call(run, learner):
    with serving(run, ONE_AGENT) as trainer:
        client = longrein.PolicyClient(trainer.address)
        episode = client.start_episode()
        client.get_action(episode, ZERO)
    time.sleep(0.1)
    client.log_returns(episode, 1)
    client.end_episode(episode)
    client.log_metric(episode, "late", 1)
    for call in (client.start_episode, lambda: client.get_action(episode, ZERO)):
        with pytest.raises(longrein.TrainingFinished):
            call()
    client.close()
    assert statuses(run) == ["interrupted"]


@pytest.mark.parametrize(
    "rule, key, value",
    [
        ({"steps": 1003}, "timesteps_total", 1003),
        ({"episodes": 7}, "episodes_total", 7),
        ({"iterations": 3}, "training_iteration", 3),
        ({"reward": 5}, "episodes_total", 20),
    ],
)
def test_stop_rules_in_process(rule, key, value, run, learner):
    settings = {"env": {"id": "CartPole-v1"}, "algorithm": {"batch_size": 100}, "stop": rule}
    last = longrein.train(settings, run, quiet=True)
    assert last[key] == value
    assert last == results(run)[-1]
    assert books_balance(last)
    assert sum(int(row["length"]) for row in table(run, "episodes")) == last["timesteps_total"]


def test_stop_seconds_needs_no_simulator(run):
    assert longrein.train({"server": {"port": 0}, "stop": {"seconds": 0.2}}, run, quiet=True) == {}


def test_a_clean_stop(run, tmp_path):
    (tmp_path / "run.toml").write_text(SETTINGS + "[stop]\nepisodes = 3")
    with started(run, "train", tmp_path / "run.toml", "--out", run) as (process, address):
        with longrein.PolicyClient(address) as client:
            for _ in range(3):
                play(client, [1])
            with pytest.raises(longrein.TrainingFinished):
                client.start_episode()
        assert process.wait(100) == 0
    socket.create_server(("127.0.0.1", urlsplit(address).port)).close()
    assert statuses(run) == ["completed"] * 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_stop_cleanly(number, run, tmp_path):
    (tmp_path / "run.toml").write_text(SETTINGS)
    with started(run, "train", tmp_path / "run.toml", "--out", run) as (process, address):
        with longrein.PolicyClient(address) as client:
            play(client, [2])
            client.get_action(client.start_episode(), ZERO)
            process.send_signal(number)
            output, errors = process.communicate(timeout=100)
    assert (process.returncode, errors, "tensorboard --logdir" in output) == (0, "", True)
    assert statuses(run) == ["completed", "interrupted"]
    assert results(run)[-1]["episode_reward_mean"] == 2
