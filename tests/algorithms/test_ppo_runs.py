"""Memory, time, teams and starting points, through whole runs."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from runs import BOX, ZERO, results, serving, until

import longrein
from longrein.algorithms.ppo import PPO
from longrein.training.export import export

THREE = {"type": "discrete", "n": 3}
SPACES = {"observation": BOX, "action": THREE}
SMALL = {"batch_size": 256, "minibatch_size": 64}
MODES = ["remote", "local"]


@pytest.fixture
def batches(monkeypatch):
    """The steps of each update."""
    seen, update = [], PPO.update

    def spy(self, steps, *rest):
        seen.append(steps)
        return update(self, steps, *rest)

    monkeypatch.setattr(PPO, "update", spy)
    return seen


def train(run, settings, episode, steps, mode="remote"):
    settings = {**settings, "algorithm": SMALL | settings.get("algorithm", {})}
    with (
        serving(run, settings | {"stop": {"steps": steps}}) as trainer,
        contextlib.suppress(longrein.TrainingFinished),
        longrein.PolicyClient(trainer.address, mode) as client,
    ):
        while True:
            episode(client, client.start_episode())


@pytest.mark.parametrize("mode", MODES)
def test_memory_carries_a_cue_from_a_logged_step(tmp_path, mode):
    rng = np.random.default_rng(0)

    def episode(client, id):
        cue = int(rng.integers(2))
        client.log_action(id, [2 * cue - 1, 0], 2)
        client.log_returns(id, float(client.get_action(id, [0, 1]) == cue))
        client.end_episode(id)

    model = {"memory": "gru", "memory_size": 16}
    train(tmp_path / "run", {"spaces": SPACES, "model": model}, episode, 3000, mode)
    policy = longrein.load_policy(tmp_path / "run")
    for cue in (0, 1):
        policy.reset()
        policy.act([2 * cue - 1, 0])
        assert policy.act([0, 1]) == cue


@pytest.mark.parametrize("mode", MODES)
def test_the_simulators_time_and_state_reach_the_learner(tmp_path, batches, mode):
    def episode(client, id):
        for time in (10, 10.5, 14):
            client.get_action(id, [time, 0], time=time, state=[-time])
        client.end_episode(id, ZERO, truncated=True, time=21, state=[-21])

    spaces = SPACES | {"state": {"type": "box", "shape": [1]}}
    train(
        tmp_path / "run", {"spaces": spaces, "algorithm": {"critic": "central"}}, episode, 300, mode
    )
    rows = {
        (*np.frombuffer(step.state + step.next_state, "f4").tolist(), step.elapsed)
        for step in batches[0]
    }
    assert rows == {(-10, -10.5, 0.5), (-10.5, -14, 3.5), (-14, -21, 7)}


def test_without_a_state_the_central_critic_reads_teammates(tmp_path):
    rng = np.random.default_rng(0)

    def episode(client, id):
        a, b = rng.normal(size=2)
        client.get_action(id, {"a": [a, 0], "b": [b, 1]})
        client.log_returns(id, {"a": b, "b": a})
        client.end_episode(id)

    team = {"policies": {"team": SPACES | {"agents": ["a", "b"]}}}
    train(tmp_path / "run", team | {"algorithm": {"critic": "central"}}, episode, 800)
    explained = [row.get("learner/team/explained_variance") for row in results(tmp_path / "run")]
    assert max(filter(None, explained)) > 0.9


def always_two(observation):
    return 2


def test_policies_that_are_loaded_frozen_or_scripted(tmp_path, batches):
    def alone(client, id):
        client.log_returns(id, float(client.get_action(id, [5, 5]) == 1))
        client.end_episode(id)

    first, second = tmp_path / "first", tmp_path / "second"
    train(first, {"spaces": SPACES}, alone, 1300)
    batches.clear()
    taken = []

    def together(client, id):
        taken.append(client.get_action(id, dict.fromkeys(policies, [5, 5])))
        client.log_returns(id, {agent: float(action == 0) for agent, action in taken[-1].items()})
        client.end_episode(id)

    policies = {
        "heir": SPACES | {"init_from": str(first)},
        "statue": SPACES | {"init_from": str(first), "frozen": True},
        "clockwork": SPACES | {"script": f"{__file__}:always_two"},
    }
    train(second, {"policies": policies}, together, 300)
    for agent in ("heir", "statue"):
        assert np.mean([actions[agent] == 1 for actions in taken[:200]]) > 0.5
    assert {actions["clockwork"] for actions in taken} == {2}
    assert {step.policy for steps in batches for step in steps} == {"heir"}
    start = longrein.load_policy(first).weights["policy/mlp/output/bias"]
    for agent, unchanged in (("heir", False), ("statue", True)):
        bias = longrein.load_policy(second, agent).weights["policy/mlp/output/bias"]
        assert np.array_equal(bias, start) == unchanged
        assert export(second, tmp_path / f"{agent}.onnx", agent).exists()
    with pytest.raises(longrein.SettingsError, match="is a script"):
        export(second, tmp_path / "clockwork.onnx", "clockwork")


def test_a_partial_batch_is_trained_on_when_its_time_is_up(tmp_path, batches):
    settings = {"spaces": SPACES, "algorithm": SMALL | {"update_every_seconds": 0.05}}
    with (
        serving(tmp_path / "run", settings) as trainer,
        longrein.PolicyClient(trainer.address) as client,
    ):
        episode = client.start_episode()
        for _ in range(6):
            client.get_action(episode, ZERO)
        until(lambda: sum(map(len, batches)) == 5)
    assert results(tmp_path / "run")[-1]["steps_trained"] == 5


def test_the_example_saves_a_heat_map_for_each_evaluated_agent(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "attention_heat_maps" / "run.toml"
    overrides = {"stop.steps": 160, "algorithm.batch_size": 256}
    longrein.train(example, tmp_path / "run", overrides=overrides, quiet=True)
    pictures = sorted((tmp_path / "run").rglob("attention-*.png"))
    assert [path.name.split("-")[1] for path in pictures] == ["east", "north", "south"]
    for path in pictures:
        rows = np.asarray(Image.open(path).convert("L"), float)[::16, ::16]
        np.testing.assert_allclose(rows.sum(1), [251] * 20, atol=4.1)
