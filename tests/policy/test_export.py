import itertools
import json

import numpy as np
import onnx
import pytest
from learning_probes import ACTION_SPACES, OBSERVATION_SPACES, Learner, sample, shaken
from msgspec import to_builtins

import longrein
from longrein.acting.graph import leaf_names, session_for
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box, Discrete, as_space
from longrein.training import checkpoints
from longrein.training import export as exporting
from longrein.training.export import export
from longrein.training.run_folder import find_checkpoint

PAIRS = list(zip(itertools.cycle(OBSERVATION_SPACES), ACTION_SPACES))


def saved_run(run, observation, action, model=None, change=None, learns=True):
    """A run whose checkpoint holds weights far from their start, without the time to train them."""
    model = model or ModelSettings()
    spaces = {"observation": to_builtins(observation), "action": to_builtins(action)}
    settings = {"policies": {"p": spaces | {"frozen": True}}, "model": to_builtins(model)}
    longrein.Trainer(settings | {"server": {"port": 0}}, run, quiet=True).close()
    learner, path = Learner(observation, action, model), find_checkpoint(run)
    saved = checkpoints.load(path)
    saved.policies["p"].weights = shaken(learner.algorithm.acting(), learner.rng, 0.1)
    saved.policies["p"].weights.update(change or {})
    saved.policies["p"].state = learner.algorithm.state() if learns else {}
    checkpoints.save(saved, path)
    return learner.role


def exported(run, **options):
    return session_for(export(run, run.parent / "policy.onnx", **options).read_bytes())


def random_mask(role, rng):
    while True:
        try:
            return np.frombuffer(role.masks.pack(rng.random(role.masks.size) < 0.7, ""), bool)
        except longrein.CallRefused:
            continue


def as_table(columns):
    return np.hstack([np.reshape(column, (len(column), -1)).astype(float) for column in columns])


@pytest.mark.parametrize(("observation", "action"), PAIRS)
def test_served_loaded_and_exported_actions_agree(tmp_path, observation, action):
    run, rng = tmp_path / "run", np.random.default_rng(0)
    space = OBSERVATION_SPACES[observation]
    role = saved_run(run, space, ACTION_SPACES[action])
    seen = [sample(space, rng) for _ in range(10_000)]
    some_masks = [random_mask(role, rng) if role.masks.size else None for _ in range(97)]
    masks = [some_masks[row % 97] for row in range(len(seen))]

    policy = longrein.load_policy(run)
    loaded = [policy.act(*given) for given in zip(seen, masks)]

    served = []
    with longrein.PolicyServer(run) as server, longrein.PolicyClient(server.address) as client:
        episode = client.start_episode()
        for at in range(0, len(seen), 500):
            asked = [{f"a{i}": x for i, x in enumerate(xs[at : at + 500])} for xs in (seen, masks)]
            answer = client.get_action(episode, asked[0], asked[1] if role.masks.size else None)
            served += [answer[agent] for agent in asked[0]]

    columns = role.observations.columns(role.observations.pack(x, "") for x in seen)
    inputs = dict(zip(leaf_names("observation", role.observations), columns))
    inputs |= {"action_mask": np.array(masks)} if role.masks.size else {}
    from_file = exported(run).run(leaf_names("action", role.actions), inputs)

    assert [(x.dtype, x.shape[1:]) for x in from_file] == [
        (leaf.dtype, leaf.shape) for leaf in role.actions.leaves
    ]
    assert len(np.unique(as_table(from_file), axis=0)) > 1
    for actions in (loaded, served):
        rows = [role.actions.pack(action, "within bounds") for action in actions]
        table = as_table(role.actions.columns(rows))
        np.testing.assert_allclose(as_table(from_file), table, rtol=1e-3, atol=1e-4)
    if role.masks.size:
        assert all(role.masks.allows(masks[at].tobytes(), rows[at]) for at in range(500))


def test_the_file_normalises_and_describes_itself(tmp_path):
    weights = {
        "normaliser/observation/mean": np.float32([10]),
        "normaliser/observation/inverse_std": np.float32([0.5]),
        "policy/mlp/output/weight": np.float32([[1]]),
        "policy/mlp/output/bias": np.float32([0]),
    }
    saved_run(tmp_path / "run", Box((1,)), Box((1,)), ModelSettings(hidden=[]), weights)
    session = exported(tmp_path / "run")
    assert [port.name for port in session.get_inputs()] == ["observation"]
    assert session.run(None, {"observation": np.float32([[14]])}) == [[[2]]]
    model = onnx.load(tmp_path / "policy.onnx")
    assert {node.domain for node in model.graph.node} == {""}
    described = json.loads(session.get_modelmeta().custom_metadata_map["longrein"])
    assert as_space(described["observation_space"]) == Box((1,))
    assert (described["format"], described["policy"]) == (1, "p")


@pytest.mark.parametrize("learns", [True, False])
def test_an_exported_mask_beats_any_logit(tmp_path, learns):
    bias = {"policy/mlp/output/bias": np.where(np.arange(210) == 7, 100, 0).astype("f4")}
    saved_run(tmp_path / "run", Box((4,)), Discrete(210), change=bias, learns=learns)
    rng, mask = np.random.default_rng(0), np.isin(np.arange(210), [3, 100, 209])
    session = exported(tmp_path / "run")
    for _ in range(10):
        seen = rng.normal(0, 3, (10_000, 4)).astype("f4")
        (chosen,) = session.run(
            None, {"observation": seen, "action_mask": np.tile(mask, (10_000, 1))}
        )
        assert mask[chosen].all()


def test_the_caller_carries_the_memory(tmp_path):
    saved_run(tmp_path / "run", Box((2,)), Box((1,)), ModelSettings(memory="gru", memory_size=5))
    session, policy = exported(tmp_path / "run"), longrein.load_policy(tmp_path / "run")
    memory, seen, actions = np.zeros((1, 5), "f4"), np.float32([[1, -2]]), set()
    for _ in range(4):
        action, memory = session.run(
            ["action", "next_memory"], {"observation": seen, "memory": memory}
        )
        np.testing.assert_allclose(action[0], policy.act(seen[0]), atol=1e-5)
        actions.add(action.item())
    assert len(actions) == 4


def test_a_model_that_acts_differently_is_not_written(tmp_path, monkeypatch):
    saved_run(tmp_path / "run", Box((1,)), Box((1,)))
    freeze, wrong = exporting.frozen_graph, {"normaliser/observation/mean": np.float32([1])}
    monkeypatch.setattr(exporting, "frozen_graph", lambda g, w, m: freeze(g, w | wrong, m))
    with pytest.raises(longrein.StorageError, match="act differently"):
        export(tmp_path / "run", tmp_path / "policy.onnx")
    assert not (tmp_path / "policy.onnx").exists()


def test_a_wrong_policy_or_place_is_named(tmp_path):
    run = tmp_path / "run"
    saved_run(run, Box((1,)), Box((1,)))
    with pytest.raises(longrein.SettingsError, match="'q' is not among"):
        export(run, tmp_path / "policy.onnx", policy="q")
    with pytest.raises(longrein.SettingsError, match="expected a file name"):
        export(run, tmp_path)
    with pytest.raises(longrein.StorageError, match="nowhere"):
        export(run, tmp_path / "nowhere" / "policy.onnx")
