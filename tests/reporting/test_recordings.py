import math

import duckdb
import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longrein.acting.roster import Layout, PolicySpaces, Roster, sole_layout
from longrein.errors import LongreinError, StorageError
from longrein.ledger.records import EpisodeRecord, LifeRecord, Step
from longrein.reporting import recorder, step_journal
from longrein.reporting.log import TrialLog
from longrein.reporting.reading import read_episodes, read_steps
from longrein.reporting.recorder import Recorder
from longrein.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

VECTOR = Box((3,))
NESTED = Dict(
    {
        "a.b": Box((2, 3, 2), 0, 255, "uint8"),
        "flags": Tuple([MultiBinary(3), Box((2,), dtype="bool"), Discrete(4, start=-1)]),
        "half": Box((2,), dtype="float16"),
        "lone": Box((), dtype="float64"),
        "units": Sequence(Dict({"at": Box((2,)), "kind": Discrete(3)}), 4),
    }
)
ORDERS = Dict({"move": MultiDiscrete([2, 3]), "speed": Box((1,), -1, 1)})
LAYOUTS = {
    "one agent": sole_layout(VECTOR, Discrete(2)),
    "nested": sole_layout(NESTED, ORDERS),
    "a bare sequence": sole_layout(Sequence(Box((2,)), 3), Box((2,), -1, 1)),
    "same types, other sizes": Layout(
        True, {"p": PolicySpaces(VECTOR, Discrete(2)), "q": PolicySpaces(Box((5,)), Discrete(7))}
    ),
    "other types": Layout(
        True,
        {
            "p": PolicySpaces(NESTED, Discrete(2), state=VECTOR),
            "q": PolicySpaces(Discrete(9), Box((2,), -1, 1)),
            "unused": PolicySpaces(VECTOR, ORDERS),
        },
    ),
}


def sample(space, rng):
    if isinstance(space, Dict):
        return {key: sample(part, rng) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(sample(part, rng) for part in space.spaces)
    if isinstance(space, Sequence):
        return [sample(space.space, rng) for _ in range(rng.integers(space.max_length + 1))]
    if isinstance(space, Discrete):
        return space.start + int(rng.integers(space.n))
    if isinstance(space, MultiDiscrete):
        return rng.integers(space.nvec)
    if isinstance(space, MultiBinary):
        return rng.integers(2, size=space.n)
    if space.dtype.startswith("float"):
        return rng.uniform(-1, 1, space.shape)
    return rng.integers(2 if space.dtype == "bool" else 256, size=space.shape)


def play(layout, serial, length, rng):
    roles = [role for name, role in Roster(layout).roles.items() if name != "unused"]
    lives = [
        LifeRecord(f"é,{r.name}", r.name, 10 * serial + i, 0, 0.0) for i, r in enumerate(roles)
    ]

    def row(codec, chance=1.0):
        return codec.pack(sample(codec.space, rng), "") if codec and rng.random() < chance else None

    steps = []
    for t in range(length):
        which = rng.integers(len(roles))
        role, life = roles[which], lives[which]
        step = Step(life.agent, role.name, row(role.observations), action=row(role.actions))
        step.life, step.index, step.t, step.version = life.life, life.steps, t, serial
        step.reward, step.next_obs = rng.normal(), row(role.observations, 0.8)
        step.state, step.next_state = row(role.states), row(role.states, 0.5)
        step.terminated, step.truncated = rng.random() < 0.2, rng.random() < 0.2
        if rng.random() < 0.5:
            step.logp, step.time, step.elapsed, step.info = -rng.random(), t / 2, 0.5, {"k": t}
            step.mask = step.next_mask = bytes([1] + [0] * role.masks.size)[:-1] or None
        life.steps += 1
        life.reward += step.reward
        steps.append(step)
    total, status = sum(life.reward for life in lives), "completed" if length else "empty"
    return EpisodeRecord(f"e{serial % 3}", serial, status, length, total, lives), steps


def record_all(folder, layout, episodes):
    with Recorder(folder, layout) as writer:
        for episode in episodes:
            writer.add(*episode)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_step_comes_back_exactly_and_other_readers_agree(tmp_path, monkeypatch, name):
    monkeypatch.setattr(recorder, "GROUP_BYTES", 1500)
    monkeypatch.setattr(step_journal, "SEGMENT_BYTES", 6000)
    layout, rng = LAYOUTS[name], np.random.default_rng(0)
    played = [play(layout, i, n, rng) for i, n in enumerate([0, 1, 7, 60, 0, 3, 25, 2, 0])]
    log = TrialLog(tmp_path / "trial_0", {})
    log.set_layout(layout)
    for record, steps in played:
        if len(steps) > 20:
            log.spill(record.serial, steps[:10])
            log.spill(record.serial, steps[10:20])
    for record, steps in played:
        log.episode(record, steps[20:] if len(steps) > 20 else steps)
        if record.serial == 0:
            log.sync()
    log.close()

    found_layout, found = read_steps(tmp_path)
    assert found_layout == layout
    assert list(found) == [steps for _, steps in played if steps]

    roles = Roster(layout).roles
    for episode, (record, steps) in zip(read_episodes(tmp_path), played, strict=True):
        assert (episode.id, episode.status) == (record.id, record.status)
        assert (episode.length, episode.total_reward) == (record.length, record.reward)
        for life in record.lives:
            agent, own = episode.agents[life.agent], [s for s in steps if s.agent == life.agent]
            assert agent.rewards.tolist() == [step.reward for step in own]
            assert agent.has_next_obs.tolist() == [step.next_obs is not None for step in own]
            assert agent.infos == [step.info or {} for step in own]
            assert agent.early_reward == 0
            expected = roles[life.policy].observations.columns(step.obs for step in own)
            for got, leaf in zip(leaves(agent.obs), expected, strict=True):
                np.testing.assert_array_equal(got, leaf, strict=True)

    folder = tmp_path / "trial_0" / "recording"
    assert len(list(folder.iterdir())) > 2
    rewards = [step.reward for _, steps in played for step in steps]
    assert pd.read_parquet(folder)["reward"].tolist() == rewards
    assert pl.read_parquet(folder)["reward"].to_list() == rewards
    assert duckdb.sql(f"select * from '{folder}/*.parquet'").df()["reward"].tolist() == rewards
    assert [path.name for path in (tmp_path / "trial_0" / "journal").iterdir()] == ["episodes"]


def leaves(tree):
    if isinstance(tree, np.ndarray):
        return [tree]
    return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in leaves(part)]


def test_nested_observations_are_columns_that_sql_can_reach(tmp_path):
    record, steps = play(LAYOUTS["nested"], 0, 5, np.random.default_rng(1))
    record_all(tmp_path, LAYOUTS["nested"], [(record, steps)])
    query = f"select obs.lone, len(obs.units), action.move[2] from '{tmp_path}/*.parquet'"
    role = Roster(LAYOUTS["nested"]).sole
    seen = [(role.observations.unpack(s.obs), role.actions.unpack(s.action)) for s in steps]
    assert duckdb.sql(query).fetchall() == [
        (obs["lone"], len(obs["units"]), action["move"][1]) for obs, action in seen
    ]


def test_reader_ends_after_episodes_with_dict_actions_over_two_files(tmp_path):
    layout, rng = LAYOUTS["nested"], np.random.default_rng(2)
    played = [play(layout, serial, length, rng) for serial, length in enumerate([2, 3, 4])]
    log = TrialLog(tmp_path, {})
    log.set_layout(layout)
    for serial, episode in enumerate(played):
        log.episode(*episode)
        if serial == 1:
            log.sync()
            assert [episode.length for episode in read_episodes(tmp_path)] == [2, 3]
    log.close()
    files = sorted((tmp_path / "recording").iterdir())
    assert [[episode.length for episode in read_episodes(f)] for f in files] == [[2, 3], [4]]
    assert list(read_steps(str(tmp_path / "recording"))[1]) == [steps for _, steps in played]
    assert [episode.actions["move"].shape for episode in read_episodes(tmp_path)][2] == (4, 2)


def test_infos_of_any_shape_survive_including_the_last(tmp_path):
    grid = np.array([[1.5, np.nan], [np.inf, 0.1]], np.float32)
    loop = []
    loop.append(loop)
    infos = [
        {"k": 1, "deep": {"list": [1, "é\n", None, {"x": np.int8(3)}], "big": 2**80}},
        {"k": 2, "grid": grid, "none": np.zeros((0, 3), np.uint16), "low": -math.inf, 7: True},
        {"odd": range(2), (1, 2): "\ud800", "loop": loop},
    ]
    record, steps = play(LAYOUTS["one agent"], 0, 3, np.random.default_rng(3))
    steps = [msgspec.structs.replace(step, info=info) for step, info in zip(steps, infos)]
    record_all(tmp_path, LAYOUTS["one agent"], [(record, steps)])
    first, second, third = next(read_episodes(tmp_path)).infos
    assert first == infos[0]
    np.testing.assert_array_equal(second.pop("grid"), grid, strict=True)
    np.testing.assert_array_equal(second.pop("none"), infos[1]["none"], strict=True)
    assert second == {"k": 2, "low": -math.inf, "7": True}
    assert third == {"odd": "range(0, 2)", "(1, 2)": "\ud800", "loop": ["..."]}
    query = f"select info ->> 'k' from '{tmp_path}/*.parquet' where t < 2"
    assert duckdb.sql(query).fetchall() == [("1",), ("2",)]


def test_early_rewards_and_episodes_without_steps_come_back(tmp_path):
    layout = LAYOUTS["one agent"]
    record, steps = play(layout, 1, 2, np.random.default_rng(4))
    record.lives[0].reward += 5
    record.reward += 5
    record.status = "abandoned"
    record_all(
        tmp_path, layout, [(EpisodeRecord("x", 0, "empty", 0, 0.0, []), []), (record, steps)]
    )
    empty, abandoned = read_episodes(tmp_path)
    assert (empty.status, empty.agents, empty.obs.shape) == ("empty", {}, (0, 3))
    assert (abandoned.status, abandoned.early_reward) == ("abandoned", pytest.approx(5))
    assert abandoned.action_masks.tolist() == [[True, step.mask is None] for step in steps]


def test_shortcuts_are_refused_where_there_are_several_agents(tmp_path):
    layout = LAYOUTS["other types"]
    record_all(tmp_path, layout, [play(layout, 0, 4, np.random.default_rng(5))])
    with pytest.raises(LongreinError, match="no single agent: use episode.agents"):
        _ = next(read_episodes(tmp_path)).obs


def test_what_is_not_a_whole_recording_is_refused_by_name(tmp_path):
    with pytest.raises(StorageError, match="record = true"):
        read_episodes(tmp_path)
    layout = LAYOUTS["one agent"]
    record_all(tmp_path, layout, [play(layout, 0, 200, np.random.default_rng(6))])
    with pytest.raises(StorageError, match="already holds a recording"):
        Recorder(tmp_path, layout)
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[1500] ^= 1
    for damaged in data, data[:-20]:
        file.write_bytes(damaged)
        with pytest.raises(StorageError, match=file.name):
            list(read_episodes(file))
    pq.write_table(pa.table({"x": [1]}, metadata={"longrein.version": "2"}), file)
    with pytest.raises(StorageError, match="expected format version 1, got 2"):
        list(read_episodes(file))
