"""Kill a trainer at random moments while simulators play, then check all that it acknowledged."""

import csv
import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import Future

from reliability.trainers import LEARNING, TrainerProcess
from runs import ZERO, board, books_balance, results, table

import longrein
from longrein.training import checkpoints

SETTINGS = LEARNING | {"record": True, "checkpoint": {"every": 1}}


class Simulator:
    """One client for the whole run. It never reconnects by hand."""

    def __init__(self, address, mode):
        self.acknowledged, self.lost, self.leave = {}, 0, threading.Event()
        self._client, self._mode = longrein.PolicyClient(address, mode, timeout=600), mode

    def play(self):
        for number in itertools.count():
            name, length = f"{self._mode}-{number}", 1 + number % 9
            try:
                self._client.start_episode(name)
                for _ in range(length):
                    self._client.get_action(name, ZERO)
                    self._client.log_returns(name, number)
                self._client.end_episode(name)
                self.acknowledged[name] = (length, length * number)
            except longrein.EpisodeLost:
                self.lost += 1
            if self.leave.wait(0.002):
                break
        self._client.close()


def saved_version(run):
    return checkpoints.load(checkpoints.path_in(run / "trial_0")).policies["default_policy"].version


def crash_and_resume(run, kills, seed):
    """Returns what happened, in figures. Raises AssertionError if a promise is broken."""
    draws, trainer = random.Random(seed), TrainerProcess(run, SETTINGS)
    version, early, began = 0, 0, time.monotonic()
    try:
        simulators = [Simulator(trainer.address, mode) for mode in ("remote", "local")]
        playing = [_in_thread(simulator.play) for simulator in simulators]
        start_seconds = 0.0
        for kill in range(kills):
            if kill % 3 == 2:  # While it starts, and repairs what the one before left.
                early += 1
                time.sleep(draws.uniform(0, start_seconds))
            else:
                assert trainer.address
                start_seconds = time.monotonic() - began
                trainer.until(lambda before=version: saved_version(run) > before)
                time.sleep(draws.uniform(0, 0.2))
            assert trainer.kill() == -signal.SIGKILL, trainer.output
            assert (saved := saved_version(run)) >= version
            version, began, trainer = saved, time.monotonic(), TrainerProcess(run)
        trainer.until(lambda: saved_version(run) > version)
        for simulator, done in zip(simulators, playing):
            simulator.leave.set()
            done.result(120)
        assert trainer.stop() == 0, trainer.output
    finally:
        trainer.kill()
    acknowledged = simulators[0].acknowledged | simulators[1].acknowledged
    assert all(simulator.acknowledged for simulator in simulators)
    check_logs(run, acknowledged)
    return {
        "kills": kills,
        "kills while starting": early,
        "episodes acknowledged": len(acknowledged),
        "episodes reported lost": sum(simulator.lost for simulator in simulators),
        "iterations": len(results(run)),
        "updates kept": saved_version(run),
    }


def check_logs(run, acknowledged):
    """`acknowledged` has the length and reward of each episode whose end_episode returned."""
    for name in ("episodes", "agents", "progress"):
        with open(run / "trial_0" / f"{name}.csv", newline="", encoding="utf-8-sig") as file:
            header, *rows = csv.reader(file)
        assert all(len(row) == len(header) and row != header for row in rows), name
    listed = [
        (r["episode_id"], r["status"], int(r["length"]), float(r["reward"]))
        for r in table(run, "episodes")
    ]
    recorded = [(e.id, e.status, e.length, e.rewards.sum()) for e in longrein.read_episodes(run)]
    assert recorded == listed
    assert set(Counter(name for name, *_ in listed).values()) == {1}
    completed = {name: tuple(rest) for name, status, *rest in listed if status == "completed"}
    assert acknowledged.items() <= completed.items()

    rows = results(run)
    iterations = list(range(1, len(rows) + 1))
    assert [row["training_iteration"] for row in rows] == iterations
    assert [int(row["training_iteration"]) for row in table(run, "progress")] == iterations
    assert [value for _, value in board(run)["training_iteration"]] == iterations
    assert (
        sum(row["episodes_this_iter"] for row in rows)
        == len(completed)
        == rows[-1]["episodes_total"]
    )
    steps = [row["timesteps_total"] for row in rows]
    assert steps == sorted(steps)
    assert all(books_balance(row) for row in rows if "steps_accepted" in row)


def _in_thread(function):
    """A daemon, so that a failed check is not held up by a client that waits for its server."""
    future = Future()

    def call():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
