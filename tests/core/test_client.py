import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runs import (
    BOX,
    MANY_AGENTS,
    ONE_AGENT,
    TWO,
    ZERO,
    column,
    play,
    results,
    serving,
    table,
    until,
)

import longrein


@pytest.mark.parametrize("mode", ["remote", "local"])
def test_a_simulator_loads_neither_jax_nor_the_trainer(mode, run, learner):
    code = (
        f"import sys, longrein; client = longrein.PolicyClient(inference_mode={mode!r});"
        "client.get_action(client.start_episode(), [0, 0]);"
        "print([m for m in sys.modules if m.startswith(('jax', 'longrein.train', 'aiohttp'))])"
    )
    with serving(run, ONE_AGENT) as trainer:
        environment = {"LONGREIN_ADDRESS": trainer.address}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == "[]\n"


@pytest.mark.parametrize("mode", ["remote", "local"])
@pytest.mark.parametrize("shared", [True, False], ids=["one client", "a client each"])
def test_many_episodes_at_once(shared, mode, run, learner):
    with serving(run, ONE_AGENT) as trainer:
        clients = [longrein.PolicyClient(trainer.address, mode) for _ in range(1 if shared else 8)]
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda n: play(clients[n % len(clients)], [n] * 20), range(40)))
        for client in clients:
            client.close()
    assert sorted(column(run, "episodes", "reward")) == [20 * n for n in range(40)]


def test_two_simulators_may_use_the_same_episode_id(run, learner):
    with (
        serving(run, ONE_AGENT) as trainer,
        longrein.PolicyClient(trainer.address) as a,
        longrein.PolicyClient(trainer.address) as b,
    ):
        for reward, client in enumerate([a, b], 1):
            client.get_action(client.start_episode(0), ZERO)
            client.log_returns(0, reward)
        for client in (a, b):
            client.end_episode(0)
    assert column(run, "episodes", "reward") == [1, 2]


def test_integer_agent_ids_come_back_as_given(run, learner):
    with serving(run, MANY_AGENTS) as trainer, longrein.PolicyClient(trainer.address) as client:
        episode = client.start_episode()
        assert list(client.get_action(episode, {np.int64(3): ZERO, 1: ZERO})) == [3, 1]
        assert client.get_action(episode, {}) == {}
        client.log_returns(episode, {3: np.float32(2), "1": 1})
        client.end_episode(episode)
    assert [(r["agent"], float(r["reward"])) for r in table(run, "agents")] == [("3", 2), ("1", 1)]


def test_a_client_declares_policies_and_later_ones_must_agree(run, learner):
    five = {"type": "discrete", "n": 5}
    policies = {
        "cars": {"agents": ["car_*"], "observation": BOX, "action": TWO},
        "boss": (TWO, five),
    }
    with serving(run, {}) as trainer:
        assert "observation_space=" in trainer.status().hint
        with pytest.raises(longrein.SettingsError, match="spaces are not known yet"):
            longrein.PolicyClient(trainer.address)
        with longrein.PolicyClient(trainer.address, policies=policies) as client:
            assert trainer.status().hint is None
            episode = client.start_episode()
            client.get_action(episode, {"car_1": ZERO, "boss": 1})
            client.log_returns(episode, {"car_1": 1, "boss": 2})
            client.end_episode(episode)
        with pytest.raises(longrein.SettingsError, match='action space is .*"n":5.*client.*"n":2'):
            longrein.PolicyClient(trainer.address, policies={"boss": (TWO, TWO)})
    (result,) = results(run)
    assert (result["policy_reward_mean/cars"], result["policy_reward_mean/boss"]) == (1, 2)


def test_each_policy_updates_when_its_own_batch_is_full(run, learner):
    policy = {"observation": BOX, "action": TWO}
    settings = {"policies": {"busy": policy, "rare": policy}, "algorithm": {"batch_size": 4}}
    with serving(run, settings) as trainer, longrein.PolicyClient(trainer.address) as client:
        episode = client.start_episode()
        for t in range(12):
            client.get_action(episode, {"busy": ZERO} | ({} if t % 3 else {"rare": ZERO}))
        client.end_episode(episode)
    assert sorted(batch[0].policy for batch in learner.batches) == ["busy"] * 3 + ["rare"]
    assert column(run, "progress", "training_iteration") == [1, 2, 3]


def test_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(longrein.ConnectionFailed, match="is `longrein train` running"):
            longrein.PolicyClient(f"127.0.0.1:{unused.getsockname()[1]}", connect_timeout=0.1)


@pytest.mark.parametrize(
    "interval, fresh", [("auto", True), (0, True), (3600, False), (None, False)]
)
def test_when_a_local_client_takes_new_weights(interval, fresh, run, learner):
    with serving(run, ONE_AGENT | {"algorithm": {"batch_size": 64}}) as trainer:
        with longrein.PolicyClient(trainer.address, "local", interval) as client:
            play(client, [0] * 640)
            until(lambda: trainer.status().trials[0].iteration == 10)
            newest = max(step.version for step in learner.steps)
            client.update_policy_weights()
            play(client, [0] * 64)
    assert newest >= 7 if fresh else newest == 0
    assert learner.batches[-1][-1].version == 10


def test_the_server_checks_a_local_clients_steps(run, learner):
    from paths import HttpClient

    with serving(run, ONE_AGENT) as trainer, HttpClient(trainer.address) as client:
        episode = client.start_episode()
        for action, choices, message in [
            (2, [[-0.5, 0]], "an integer from 0 to 1"),
            (1, [[-0.5, 9]], "a version from 0 to 0"),
            (1, [], "one for each of 1 agents"),
            (1, [[-0.5, 0, "AAAA"]], "draw"),
        ]:
            with pytest.raises(longrein.CallRefused, match=message):
                client.log_action(episode, ZERO, action, choices=choices)
        assert trainer.status().timesteps == 0


def test_a_frozen_policy_is_served_over_the_same_protocol(run, learner):
    action = {"type": "box", "shape": [1], "low": 0, "high": 10}
    with serving(run, {"spaces": {"observation": BOX, "action": action}}):
        pass
    policy, observations = longrein.load_policy(run), np.random.default_rng(0).normal(size=(20, 2))
    with longrein.PolicyServer(run) as server:
        for mode in ("remote", "local"):
            with longrein.PolicyClient(server.address, mode) as client:
                episode = client.start_episode()
                for observation in observations:
                    assert client.get_action(episode, observation) == policy.act(observation)
                    client.log_returns(episode, 1)
                client.end_episode(episode)
    assert not table(run, "episodes")
