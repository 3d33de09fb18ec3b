import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from paths import HttpClient
from runs import BOX, ONE_AGENT, TWO, command

import longrein
from longrein.acting.roster import PolicySpaces, Role
from longrein.acting.step import Step
from longrein.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence
from longrein.training.checking.bounds import violations
from longrein.training.checking.random_play import RandomActor

ROOT = Path(__file__).parents[2]
HEALTHY = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "FrozenLake-v1"]
HEALTHY += ["pettingzoo:classic/tictactoe-v3", "pettingzoo:mpe/simple_spread_v4"]
SMALL_EXAMPLES = ["simulator_metric", "rewards_by_agent", "evaluate_each_agent"]
SMALL_EXAMPLES += ["attention_heat_maps", "job_shop"]


class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 10, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=8, stride=1.0, reward=1.0, terminates=False):
        self.length, self.stride, self.reward, self.terminates = length, stride, reward, terminates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        over, seen = self.t == self.length, np.float32([self.t % 9 * self.stride])
        return seen, self.reward, over and self.terminates, over, {}


def faults(settings, **options):
    return list(longrein.check(settings, **options).faults.values())


@pytest.mark.parametrize("env", HEALTHY)
def test_healthy_environments_pass(env):
    found = longrein.check({"env": {"id": env, "count": 2}})
    assert not found.faults and not found.doubts and found.episodes >= 5


@pytest.mark.parametrize(
    "settings",
    [ROOT / "src/longrein/demo/demo.toml"]
    + [ROOT / "examples" / name / "run.toml" for name in SMALL_EXAMPLES],
    ids=lambda path: path.parent.name,
)
def test_examples_pass(settings):
    found = longrein.check(settings, episodes=2)
    assert not found.faults and not found.doubts and found.episodes >= 2


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"reward": 0.0}, "no reward other than 0"),
        ({"length": None}, "episodes never end"),
        ({"terminates": True}, "exactly 8 steps"),
        ({"stride": 0.0}, "never changes"),
        ({"stride": 2.0}, "12 at index [0] is outside its bounds, 0 to 10"),
        ({"stride": np.nan}, "got NaN"),
    ],
)
def test_each_mistake_of_an_environment_is_found_alone(kwargs, words):
    (fault,) = faults({"env": {"id": Walk, "kwargs": kwargs, "count": 1}})
    assert words in fault


def test_a_bandit_passes_and_its_figures_are_right():
    bandit = {"length": 1, "stride": 0.0, "reward": 2.5, "terminates": True}
    found = longrein.check({"env": {"id": Walk, "kwargs": bandit}, "algorithm": {"name": "dqn"}})
    assert not found.faults
    (returns,) = found.rewards.values()
    assert (returns.lives, returns.total) == (found.episodes, 2.5 * found.episodes)
    steps, seconds = found.first_updates["default_policy"]
    assert steps == 512  # The first multiple of 128 past learning_starts.
    assert seconds == pytest.approx(512 * found.seconds / found.steps)


def test_the_command_leaves_no_files_loads_no_jax_and_fails_on_a_fault(tmp_path):
    script = "import sys, longrein.cli\ntry: longrein.cli.main()\n"
    script += "finally: print('JAX' if 'jax' in sys.modules else 'light')"
    arguments = [sys.executable, "-c", script, "check", "CartPole-v1"]
    passed = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert passed.returncode == 0 and passed.stdout.endswith("No faults found.\nlight\n")
    assert not os.listdir(tmp_path)

    (tmp_path / "run.toml").write_text(
        'server.port = 0\nsimulator.command = ["python", "wrong.py"]\n'
    )
    (tmp_path / "wrong.py").write_text(
        "import longrein\n"
        f"client = longrein.PolicyClient(observation_space={BOX}, action_space={TWO})\n"
        "client.get_action(client.start_episode(), [1, 2, 3])\n"
    )
    failed = command("check", "run.toml", cwd=tmp_path)
    assert failed.returncode == 1 and "expected shape (2,), got shape (3,)" in failed.stdout
    assert sorted(os.listdir(tmp_path)) == ["run.toml", "wrong.py"]


def checking(simulator, settings):
    """The faults of a simulator that connects by itself."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(simulator, f"http://127.0.0.1:{port}")
        found = faults(settings | {"server": {"port": port}}, seconds=60)
        playing.result()
    return found


def test_a_local_client_that_leaves_early_without_logging_rewards():
    def simulator(address):
        spaces = {"observation_space": BOX, "action_space": TWO}
        with longrein.PolicyClient(address, "local", **spaces) as client:
            episode = client.start_episode()
            for t in range(5):
                assert client.get_action(episode, [t, 0], [0, 1]) == 1
            client.end_episode(episode, [5, 0], truncated=True)

    (fault,) = checking(simulator, {})
    assert "Call log_returns" in fault


def test_a_call_that_the_server_refuses():
    def simulator(address):
        longrein.PolicyClient(address).close()  # It waits until the server listens.
        with HttpClient(address) as client:
            episode = client.start_episode()
            with pytest.raises(longrein.CallRefused):
                client.get_action(episode, [0])

    (fault,) = checking(simulator, ONE_AGENT)
    assert "get_action was refused" in fault and "expected shape (2,)" in fault


def test_random_actions_are_legal_and_reach_every_choice():
    parts = {
        "a": Discrete(3, start=-1),
        "b": Box((2,), [0, -np.inf], [5, -7]),
        "c": MultiDiscrete([2, 3]),
        "d": MultiBinary(1),
        "e": Box((1,), 1, 3, "uint8"),
    }
    role = Role("p", PolicySpaces(Box((1,)), Dict(parts)))
    mask = bytes([1, 0, 1, 1, 1, 0, 1, 1])
    steps = [Step("x", "p", b"", mask) for _ in range(400)]
    RandomActor(role, np.random.default_rng(0)).choose(steps)
    assert all(role.masks.allows(mask, role.actions.pack(s.action, "action")) for s in steps)
    a, _, c, d, e = role.actions.columns(step.action for step in steps)
    assert len(np.unique(np.column_stack([a, c, d, e]), axis=0)) == 2 * 4 * 2 * 3


def test_a_sequences_padding_is_not_held_to_its_bounds():
    role = Role("p", PolicySpaces(Dict({"cars": Sequence(Box((1,), 1, 2), 4)}), Discrete(2)))
    good, bad = (role.observations.pack({"cars": cars}, "") for cars in ([[1.5]], [[1], [3]]))
    assert not list(violations(role, [good]))
    ((part, case),) = violations(role, [good, bad])
    assert "cars" in part and case.startswith("3 at index [0]")
