"""Run as a script, this file is the writer that the tests kill."""

import csv
import json
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from longrein.acting.roster import sole_layout
from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, LifeRecord, Step
from longrein.reporting import journal, step_journal
from longrein.reporting import log as log_module
from longrein.reporting.frames import frame
from longrein.reporting.log import TrialLog
from longrein.reporting.reading import read_episodes
from longrein.spaces import Discrete


def opened(folder):
    log = TrialLog(folder, {})
    log.set_layout(sole_layout(Discrete(2), Discrete(2)))
    return log


def play(log, recorded=True):
    """Episode n has 3 steps worth n each, and every 40th brings a new metric."""
    n = log.next_serial
    steps = [
        Step("agent0", "default_policy", bytes(8), action=bytes(8), life=n, t=t, reward=float(n))
        for t in range(3)
    ]
    if recorded and n % 4 == 0:
        log.spill(n, [steps.pop(0)])
    life = LifeRecord("agent0", "default_policy", n, 3, 3.0 * n)
    record = EpisodeRecord(f"e\n{n}", n, "completed", 3, 3.0 * n, [life], timesteps=3 * n + 3)
    record.metrics = {f"m{n // 40}": 1.0}
    log.episode(record, steps if recorded else None)
    return n


def result_of(log):
    return log.end_iteration() | {"timesteps_total": log.timesteps, "time_total_s": log.seconds + 1}


def write_until_killed(folder):
    step_journal.SEGMENT_BYTES, log_module.FLUSH_SECONDS = 4000, 0.003
    print("opening", flush=True)
    log, pending = opened(folder), []
    while True:
        n = play(log)
        print(n, flush=True)
        if n % 5 == 0:
            pending.append(result_of(log))
        if n % 15 == 2:
            while pending:
                log.write_result(pending.pop(0))
        if n % 50 == 49:
            log.sync()


def rows(path):
    with path.open(newline="") as file:
        header, *lines = csv.reader(file)
    return [dict(zip(header, line, strict=True)) for line in lines]


def finish_and_check(folder, at_least):
    """Resume, close, and find each episode exactly once in every file."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log = opened(folder)
    log.write_result(result_of(log))
    log.close()
    assert log.episodes >= at_least
    rewards = [3.0 * n for n in range(log.episodes)]
    episodes, progress = rows(folder / "episodes.csv"), rows(folder / "progress.csv")
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    assert [float(row["reward"]) for row in episodes] == rewards
    assert [float(row["reward"]) for row in rows(folder / "agents.csv")] == rewards
    assert [event.value for event in events.Scalars("episode/reward")] == rewards
    assert [episode.rewards.sum() for episode in read_episodes(folder)] == rewards
    iterations = list(range(1, log.iteration + 1))
    lines = (folder / "result.json").read_text().splitlines()
    assert [json.loads(line)["training_iteration"] for line in lines] == iterations
    assert [int(row["training_iteration"]) for row in progress] == iterations
    assert [event.value for event in events.Scalars("training_iteration")] == iterations
    for row in progress:
        own = [float(e["reward"]) for e in episodes if e["iteration"] == row["training_iteration"]]
        assert int(row["episodes_this_iter"]) == len(own)
        assert row["episode_reward_mean"] == (str(sum(own) / len(own)) if own else "")
    assert [path.name for path in (folder / "journal").iterdir()] == ["episodes"]


def test_nothing_acknowledged_is_lost_to_kill_9(tmp_path):
    rng, acknowledged = random.Random(0), -1
    for round_ in range(12):
        command = [sys.executable, __file__, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
            # Every third writer dies while it repairs what the one before left.
            count = 1 if round_ % 3 == 2 else rng.randrange(2, 90)
            seen = [writer.stdout.readline() for _ in range(count)]
            time.sleep(rng.uniform(0, 0.02))
            writer.kill()
            seen += writer.stdout
        assert writer.returncode == -signal.SIGKILL
        acknowledged = max([acknowledged, *map(int, seen[1:])])
    assert acknowledged > 100
    finish_and_check(tmp_path, acknowledged + 1)


def test_resume_restores_the_counters_and_writes_the_rows_that_were_missed(tmp_path):
    log = opened(tmp_path)
    play(log)
    log.write_result(first := result_of(log))
    for episodes in 2, 0, 1:
        [play(log) for _ in range(episodes)]
        result_of(log)
    log.close()
    (tmp_path / "episodes.csv").write_text("edited by hand")

    log = opened(tmp_path)
    assert (log.iteration, log.episodes, log.timesteps, log.seconds) == (3, 4, 12, 1)
    assert (log.next_serial, log.next_life, log.has_unreported) == (4, 4, True)
    assert (log.recent_reward, log.last_result["training_iteration"]) == (4.5, 3)
    assert json.loads((tmp_path / "result.json").read_text().splitlines()[0]) == first
    log.close()
    finish_and_check(tmp_path, 4)


@pytest.mark.parametrize(
    "tail", [frame(b"x" * 50)[:size] for size in (3, 12, 30, 65)] + [bytes(99)]
)
def test_a_torn_end_of_the_journal_is_dropped(tmp_path, tail):
    log = opened(tmp_path)
    play(log)
    log.close()
    with (tmp_path / "journal" / "episodes").open("ab") as file:
        file.write(tail)
    log = opened(tmp_path)
    play(log)
    log.close()
    finish_and_check(tmp_path, 2)


def test_a_damaged_newer_or_missing_journal_is_refused_and_nothing_is_changed(tmp_path):
    log = opened(tmp_path)
    [play(log) for _ in range(3)]
    log.close()
    path = tmp_path / "journal" / "episodes"
    whole, start = path.read_bytes(), len(journal.HEADER)
    for data, message in [
        (whole[: start + 2] + b"\xff" + whole[start + 3 :], "is damaged"),
        (whole[: start + 20] + b"\xff" + whole[start + 21 :], "is damaged"),
        (frame(b"longrein journal 2") + whole[start:], "version 1, got '2'"),
    ]:
        path.write_bytes(data)
        before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
        with pytest.raises(StorageError, match=message):
            opened(tmp_path)
        assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    path.unlink()
    with pytest.raises(StorageError, match="is missing"):
        opened(tmp_path)
    assert len(rows(tmp_path / "episodes.csv")) == 3


def write_until_full(folder, limit):
    """The system cuts short, and then refuses, any write that takes a file past the limit."""
    log = opened(folder)
    most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most[1]))
    with pytest.raises(StorageError, match="cannot write .*too large"):
        while True:
            if play(log) % 3 == 0:
                log.write_result(result_of(log))
                log.sync()
    with pytest.raises(StorageError):
        while True:
            play(log)
    resource.setrlimit(resource.RLIMIT_FSIZE, most)
    assert len(rows(folder / "episodes.csv")) <= log.episodes
    print(log.episodes)


@pytest.mark.parametrize("limit", [2500, 9000, 30_000])
def test_a_full_disk_is_an_error_that_spoils_nothing(tmp_path, limit):
    command = [sys.executable, __file__, tmp_path, str(limit)]
    writer = subprocess.run(command, capture_output=True, text=True)
    assert (writer.returncode, writer.stderr) == (0, "")
    finish_and_check(tmp_path, int(writer.stdout))
    assert len(rows(tmp_path / "episodes.csv")) == int(writer.stdout)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        write_until_full(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        write_until_killed(Path(sys.argv[1]))
