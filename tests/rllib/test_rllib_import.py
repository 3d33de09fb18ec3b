import base64
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from longrein.errors import StorageError
from longrein.reporting.reading import read_episodes, read_steps
from longrein.rllib.importing import import_rllib

SAMPLES = Path(__file__).parents[3] / "shared/rllib-recordings"


def batch(eps_id, t, done, **changes):
    """Steps whose observation is their t, and whose reward is t + 1."""
    columns = {
        "type": "SampleBatch",
        "obs": [[float(i)] for i in t],
        "new_obs": [[i + 1.0] for i in t],
        "actions": [i % 2 for i in t],
        "rewards": [i + 1.0 for i in t],
        "terminateds": [bool(flag) for flag in done],
        "eps_id": eps_id,
        "t": t,
    }
    return {key: column for key, column in (columns | changes).items() if column is not None}


def compressed(value):
    return base64.b64encode(pa.compress(pickle.dumps(value, 5), "lz4", asbytes=True)).decode()


def write(path, *lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    return path


@pytest.fixture
def imported(tmp_path):
    def episodes(*lines):
        import_rllib(write(tmp_path / "log.json", *lines), tmp_path / "out")
        return list(read_episodes(tmp_path / "out"))

    return episodes


def outline(episodes):
    return [(e.id, e.length, e.total_reward, e.status) for e in episodes]


@pytest.mark.parametrize("name", ["cartpole-plain", "cartpole-compressed", "two-agents-compressed"])
def test_logs_written_by_rllib_give_the_returns_that_it_reported(name, tmp_path):
    if not SAMPLES.is_dir():
        pytest.skip(f"the logs written by RLlib are not in {SAMPLES}")
    expected = json.loads((SAMPLES / name / "expected.json").read_text())
    import_rllib(SAMPLES / name, tmp_path)
    *finished, last = read_episodes(tmp_path)
    assert [e.total_reward for e in finished] == expected["episode_returns"]
    assert [e.length for e in finished] == expected["episode_lengths"]
    assert ({e.status for e in finished}, last.status) == ({"completed"}, "interrupted")
    for agent in finished[-1].agents.values():
        np.testing.assert_array_equal(agent.obs[1:], agent.next_obs[:-1])
        assert agent.obs.dtype == np.float32


def test_episodes_may_interleave_and_cross_files_numbered_past_nine(tmp_path):
    write(tmp_path / "logs/output-a_worker-0_9.json", batch([7, 8, 7], [0, 0, 1], [0, 0, 0]))
    write(tmp_path / "logs/output-a_worker-0_10.json", batch([7, 8], [2, 1], [1, 0]))
    assert import_rllib(tmp_path / "logs", tmp_path / "out") == (2, 5)
    first, second = read_episodes(tmp_path / "out")
    assert outline([first, second]) == [("7", 3, 6, "completed"), ("8", 2, 3, "interrupted")]
    assert (second.terminated.tolist(), second.truncated.tolist()) == ([0, 0], [0, 1])


def test_an_id_used_again_is_another_episode(imported):
    episodes = imported(batch([7, 7], [0, 1], [0, 1]), batch([7], [0], [1]))
    assert outline(episodes) == [("7", 2, 3, "completed"), ("7", 1, 1, "completed")]


def test_an_episode_without_its_beginning_is_not_completed(imported):
    assert outline(imported(batch([7], [4], [1]))) == [("7", 1, 5, "interrupted")]


def test_old_column_names(imported):
    old = {"terminateds": None, "dones": [False, True, True], "action_prob": [0.5, 0.25, 1]}
    infos = [{"k": 1}, {"TimeLimit.truncated": True}, {}]
    cut, ended = imported(batch([1, 1, 2], [0, 1, 0], [], infos=infos, **old))
    assert (cut.terminated.tolist(), cut.truncated.tolist()) == ([0, 0], [0, 1])
    assert ended.terminated.tolist() == [1]
    assert cut.infos == infos[:2]
    assert cut.logp.tolist() == pytest.approx([math.log(0.5), math.log(0.25)])


def test_times_may_start_below_zero_and_be_written_as_floats(imported):
    (episode,) = imported(batch([1, 1], [0, 1], [0, 1]) | {"t": [-1.0, 0.0]})
    assert (episode.t.tolist(), episode.status) == ([0, 1], "completed")


def test_without_ids_and_times_the_endings_divide_episodes(imported):
    bare = batch(None, [0, 1, 0], [0, 1, 1])
    del bare["t"]
    assert [(e.length, e.total_reward) for e in imported(bare)] == [(2, 3), (1, 1)]


def test_a_samplers_infos_move_to_the_step_that_caused_them(imported):
    infos = [{"from": "reset"}, {"from": "step 0"}]
    (episode,) = imported(batch([1, 1], [0, 1], [0, 1], infos=infos, unroll_id=[1, 1]))
    assert episode.infos == [{"from": "step 0"}, {}]


def test_an_agent_that_joins_after_the_others_have_ended_is_in_their_episode(imported):
    def line(policy, index, t, **changes):
        steps = batch([5], [t], [1], agent_index=[index], **changes)
        return {"type": "MultiAgentBatch", "policy_batches": {policy: steps}}

    (episode,) = imported(line("cats", 0, 0), line("mice", 1, 1, actions=[[0.5, 2.0]]))
    assert outline([episode]) == [("5", 2, 3, "completed")]
    assert episode.agents["mice_1"].actions.tolist() == [[0.5, 2.0]]
    assert episode.agents["cats_0"].policy == "cats"


def test_nested_values_keep_their_form_and_logits_count_the_actions(imported, tmp_path):
    seen = {"image": np.full((1, 2, 2, 1), 9, np.uint8), "place": np.array([[0.1]])}
    columns = {"obs": compressed(seen), "new_obs": compressed(seen)}
    (episode,) = imported(batch([1], [0], [1], action_dist_inputs=[[0.0] * 5], **columns))
    for key, column in seen.items():
        np.testing.assert_array_equal(episode.obs[key], column, strict=True)
    assert read_steps(tmp_path / "out")[0].policies["default_policy"].action.n == 5


GOOD = batch([1], [0], [1])
BAD_LINES = {
    "cut off": (json.dumps(GOOD)[:-20], "cut off"),
    "CSV": ("obs,action", "expected a batch"),
    "other JSON": ({"episode_returns": [1]}, "SampleBatch"),
    "missing column": (batch([2], [0], [1], actions=None), "no column 'actions'"),
    "short column": (GOOD | {"t": []}, "t: expected 1"),
    "a fraction of a step": (GOOD | {"t": [0.5]}, "t: expected whole numbers"),
    "NaN": (GOOD | {"rewards": [math.nan]}, "rewards: .*NaN"),
    "another shape": (GOOD | {"obs": [[1.0, 2.0]]}, r"obs: expected shape \(1,\)"),
    "damaged column": (GOOD | {"obs": compressed(np.eye(9))[:-40]}, "obs: cannot unpack"),
    "code in a column": (GOOD | {"obs": compressed(print)}, "builtins.print"),
    "deep nesting": ("[" * 100_000, "recursion"),
}


@pytest.mark.parametrize("case", BAD_LINES)
def test_a_bad_line_is_named_and_nothing_is_written(case, imported, tmp_path):
    line, cause = BAD_LINES[case]
    with pytest.raises(StorageError, match=f"log.json, line 3: .*{cause}"):
        imported(GOOD, "", line)
    assert not (tmp_path / "out").exists()


def test_nothing_to_import(tmp_path):
    with pytest.raises(StorageError, match="holds no RLlib step logs"):
        import_rllib(tmp_path, tmp_path / "out")
    with pytest.raises(StorageError, match="holds no steps"):
        import_rllib(write(tmp_path / "empty.json"), tmp_path / "out")
