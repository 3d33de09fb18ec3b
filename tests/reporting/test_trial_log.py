import csv
import json
import subprocess
import sys
import threading
import time

import duckdb
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from longrein.errors import CallRefused
from longrein.ledger.records import EpisodeRecord, LifeRecord, Medium
from longrein.reporting import csv_table
from longrein.reporting.log import TrialLog
from longrein.reporting.media import write_medium
from longrein.reporting.reducing import MAX_AGENT_KEYS, summarise

AWKWARD = [
    "a/b",
    "../up",
    "x,y",
    'say "hi"',
    "é漢",
    "two\nlines",
    "cr\rlf",
    "=1+1",
    "@x",
    "-x",
    "'q",
]


def episode(serial, rewards, status="completed", **fields):
    rewards = rewards if isinstance(rewards, dict) else {"agent0": rewards}
    lives = [
        LifeRecord(a, "p", 1000 * serial + i, 2, r) for i, (a, r) in enumerate(rewards.items())
    ]
    total = sum(rewards.values())
    return EpisodeRecord(f"e{serial}", serial, status, 2, total, lives, **fields)


def iterate(log, **extra):
    result = log.end_iteration() | {"timesteps_total": 100 * log.iteration} | extra
    log.write_result(result)
    return result


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    return [dict(zip(header, line, strict=True)) for line in lines]


def board(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0, "images": 0}).Reload()


def values(events, tag):
    return [event.value for event in events.Scalars(tag)]


@pytest.fixture
def log(tmp_path):
    log = TrialLog(tmp_path / "trial_0", {"algorithm": {"lr": 0.001, "hidden": [64, 64]}})
    yield log
    log.close()


def test_rewards_by_agent_agree_in_csv_json_and_tensorboard(log):
    log.episode(episode(0, {"a": 4.0, "b": 2.0}), None)
    result = iterate(log, note="fine", **{"learner/p/lr": np.float32(0.5)})
    expected = {"agent_reward_mean/a": 4, "agent_reward_mean/b": 2, "episode_reward_mean": 6}
    expected |= {"policy_reward_mean/p": 3, "episodes_this_iter": 1, "learner/p/lr": 0.5}
    assert result.items() >= expected.items()
    assert json.loads((log.directory / "result.json").read_text()) == result
    (row,), events = rows(log.directory / "progress.csv"), board(log.directory)
    assert row.pop("note") == "fine"
    assert row.keys() == {key for key in result if "hist_stats" not in key} - {"note"}
    for key, cell in row.items():
        assert [(e.step, e.value) for e in events.Scalars(key)] == [(100, float(cell))]
        assert float(cell) == result[key]
    assert values(events, "episode/agent_reward/a") == [4]
    agents = rows(log.directory / "agents.csv")
    assert [(row["agent"], row["reward"]) for row in agents] == [("a", "4.0"), ("b", "2.0")]


def test_only_completed_episodes_enter_means(log):
    for serial, status in enumerate(["empty", "abandoned", "interrupted", "completed"]):
        log.episode(episode(serial, float(serial), status), None)
    assert log.has_unreported
    result = iterate(log)
    assert (result["episode_reward_mean"], result["episodes_total"]) == (3, 1)
    assert [result[f"episodes_{s}"] for s in ("empty", "abandoned", "interrupted")] == [1, 1, 1]
    assert len(rows(log.directory / "episodes.csv")) == 4
    assert not log.has_unreported


def test_a_late_metric_gets_its_column_and_no_episode_means_blank(log):
    for serial, metrics in enumerate([{}, {}, {"cost": 7.0}]):
        log.episode(episode(serial, 1.0, metrics=metrics), None)
        iterate(log)
    iterate(log)
    progress = rows(log.directory / "progress.csv")
    assert [row["custom_metrics/cost_mean"] for row in progress] == ["", "", "7.0", ""]
    assert [row["episode_reward_mean"] for row in progress] == ["1.0", "1.0", "1.0", ""]
    episodes = rows(log.directory / "episodes.csv")
    assert [row["custom_metrics/cost"] for row in episodes] == ["", "", "7.0"]
    assert values(board(log.directory), "custom_metrics/cost_mean") == [7]


def test_long_history_from_several_threads(log):
    def play(first):
        for reward in range(first, 251, 5):
            log.episode(episode(reward, float(reward)), None)

    threads = [threading.Thread(target=play, args=(first,)) for first in range(1, 6)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert iterate(log)["episode_reward_mean"] == 125.5
    written = [float(row["reward"]) for row in rows(log.directory / "episodes.csv")]
    assert sorted(written) == list(range(1, 251))
    assert values(board(log.directory), "episode/reward") == written
    assert (log.recent_count, log.recent_reward) == (20, sum(written[-20:]) / 20)


def test_episodes_show_without_waiting_for_an_iteration(log):
    log.episode(episode(0, 5.0), None)
    while not rows(log.directory / "episodes.csv"):
        time.sleep(0.02)
    while "episode/reward" not in board(log.directory).Tags()["scalars"]:
        time.sleep(0.02)
    assert rows(log.directory / "agents.csv")[0]["reward"] == "5.0"


def test_names_stay_text(log, monkeypatch):
    monkeypatch.setattr(csv_table, "_BLOCK", 7)  # Widening then meets quotes at blocks' edges.
    for serial, name in enumerate(AWKWARD):
        record = episode(serial, {name: 1.0}, metrics={name: float(serial)})
        record.id, record.lives[0].metrics = name, {"m": 2.0}
        log.episode(record, None)
        log.media(serial, name, Medium(name, np.zeros((2, 2), np.uint8), name), 0)
        iterate(log, **{name: name})
        log.sync()
    guarded = [f"'{name}" if name[0] in "=@-'" else name for name in AWKWARD]
    assert [row["agent"] for row in rows(log.directory / "agents.csv")] == guarded
    for serial, row in enumerate(rows(log.directory / "episodes.csv")):
        assert row["episode_id"] == guarded[serial]
        assert row[f"custom_metrics/{AWKWARD[serial]}"] == str(float(serial))
    progress = rows(log.directory / "progress.csv")
    assert [row[name] for row, name in zip(progress, guarded)] == guarded
    assert len(duckdb.read_csv(str(log.directory / "episodes.csv")).fetchall()) == len(AWKWARD)
    pictures = list(log.directory.parent.rglob("*.png"))
    assert len(pictures) == len(AWKWARD)
    assert {path.parent.parent for path in pictures} == {log.directory / "media"}


def test_keys_that_are_spelled_alike_stay_apart():
    record = episode(0, {"b": 1.0}, metrics={"a/b": 1.0}, histograms={"episode_reward": [9.0]})
    record.lives[0].metrics = {"a": 2.0}
    result = summarise([record])
    assert (result["custom_metrics/a/b_mean"], result["custom_metrics/a/b #2_mean"]) == (1, 2)
    assert result["hist_stats/episode_reward"] == [1]
    assert result["hist_stats/episode_reward #2"] == [9]


def test_each_episode_weighs_the_same_however_many_lives_an_agent_had():
    twice, once = episode(0, {"a": 1.0}), episode(1, {"a": 8.0})
    twice.lives[0].metrics, once.lives[0].metrics = {"m": 0.0}, {"m": 5.0}
    twice.lives.append(LifeRecord("a", "p", 7, 1, 3.0, {"m": 2.0}))
    result = summarise([twice, once])
    assert (result["agent_reward_mean/a"], result["policy_reward_mean/p"]) == (6, 4)
    assert result["custom_metrics/m/a_mean"] == 3


def test_a_crowd_gets_a_bounded_number_of_keys_but_every_row(log):
    log.episode(episode(0, {f"a{i}": 1.0 for i in range(500)}), None)
    assert sum(key.startswith("agent_reward") for key in iterate(log)) == MAX_AGENT_KEYS
    assert len(rows(log.directory / "agents.csv")) == 500


def test_histograms_images_and_hyperparameters_reach_tensorboard(log):
    log.episode(episode(0, 1.0, histograms={"wait": [4.0, 2.0, 0.0]}), None)
    log.media(0, "e0", Medium("plan", np.zeros((3, 5, 3), np.uint8)), 7)
    iterate(log, odd=[1e300, -1e300, float("nan")], words=["a"])
    events = board(log.directory)
    for tag in "hist_stats/wait", "episode/hist_stats/wait":
        found = events.Histograms(tag)[0].histogram_value
        assert (found.min, found.max, found.sum, sum(found.bucket)) == (0, 4, 6, 3)
    assert [(i.step, i.height, i.width) for i in events.Images("media/plan")] == [(7, 3, 5)]
    (content,) = events.PluginTagToContent("hparams").values()
    assert (
        parse_session_start_info_plugin_data(content).hparams["algorithm.lr"].number_value == 1e-3
    )
    log.set_params({"lr": 2})
    assert json.loads((log.directory / "params.json").read_text()) == {"lr": 2}


def test_open_episodes_show_their_running_figures(log):
    log.running([episode(0, 1.0, "open", timesteps=5), episode(1, 2.0, "open", timesteps=5)])
    log.running([episode(1, 3.0, "open", timesteps=9, metrics={"queue": 4.0})])
    log.sync()
    (row,), events = rows(log.directory / "running.csv"), board(log.directory)
    assert (row["episode_id"], row["reward"], row["custom_metrics/queue"]) == ("e1", "3.0", "4.0")
    assert values(events, "running/1/reward") == [2, 3]
    assert values(events, "running/1/custom_metrics/queue") == [4]
    log.close()
    assert not (log.directory / "running.csv").exists()


@pytest.mark.parametrize(
    ("shape", "dtype", "suffixes"),
    [
        ((4, 5), "uint8", [".png"]),
        ((4, 5, 1), "uint8", [".png"]),
        ((4, 5, 4), "uint8", [".png"]),
        ((4, 5, 3), "float32", [".png", ".npy"]),
        ((4, 5), "int64", [".png", ".npy"]),
        ((4, 5), "bool", [".png", ".npy"]),
        ((3, 4, 5, 3), "uint8", [".gif", ".npy"]),
        ((3, 4, 5, 1), "float64", [".gif", ".npy"]),
        ((4, 5, 7), "float32", [".npy"]),
        ((), "float32", [".npy"]),
    ],
)
def test_media_keep_every_value_and_replace_nothing(tmp_path, shape, dtype, suffixes):
    array = np.asarray(np.random.default_rng(0).uniform(0, 255, shape)).astype(dtype)
    first, second = (write_medium(tmp_path, Medium("x" * 300, array)).paths for _ in range(2))
    assert [path.suffix for path in first] == suffixes
    assert not set(first) & set(second)
    if first[-1].suffix == ".npy":
        np.testing.assert_array_equal(np.load(first[-1]), array, strict=True)
    else:
        with Image.open(first[-1]) as image:
            np.testing.assert_array_equal(np.asarray(image).reshape(shape), array)


def test_a_plain_log_loads_nothing_heavy(tmp_path):
    code = (
        "import sys, pathlib, longrein.reporting.log as log, longrein.reporting.console\n"
        "log.TrialLog(pathlib.Path(sys.argv[1]), {}).close()\n"
        "assert not {'pyarrow', 'PIL', 'rich', 'jax', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize(
    "change", [{"training_iteration": 1}, {"timesteps_total": "many"}, {"time_total_s": None}]
)
def test_a_result_whose_counters_were_changed_is_refused(log, change):
    iterate(log)
    with pytest.raises(CallRefused, match=f"{next(iter(change))}' cannot be changed"):
        iterate(log, **change)
    assert len(rows(log.directory / "progress.csv")) == 1
