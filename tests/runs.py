"""Start runs and read what they leave, for any test."""

import csv
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import longrein

BOX = {"type": "box", "shape": [2]}
TWO = {"type": "discrete", "n": 2}
ONE_AGENT = {"spaces": {"observation": BOX, "action": TWO}}
MANY_AGENTS = {"policies": {"shared": {"observation": BOX, "action": TWO}}}
ZERO = [0.0, 0.0]
LONGREIN = [sys.executable, "-m", "longrein"]


@contextmanager
def serving(out, settings, callbacks=None, learning=True):
    """A trainer on a free port. With `learning`, it trains on a thread until the block ends."""
    settings = {**settings, "server": {"port": 0, **settings.get("server", {})}}
    trainer = longrein.Trainer(settings, out, callbacks, quiet=True)
    failures = []

    def run():
        try:
            trainer.run()
        except BaseException as error:
            failures.append(error)

    trainer.thread = threading.Thread(target=run, daemon=True)
    if learning:
        trainer.thread.start()
    try:
        yield trainer
    finally:
        trainer.stop()
        if trainer.thread.ident is None:
            trainer.thread.start()
        trainer.thread.join(60)
    assert not trainer.thread.is_alive()
    if failures:
        raise failures[0]


def play(client, rewards, **start):
    """One single-agent episode with these rewards."""
    episode = client.start_episode(**start)
    for reward in rewards:
        client.get_action(episode, ZERO)
        client.log_returns(episode, reward)
    client.end_episode(episode)
    return episode


def table(run, name, trial=0):
    with open(Path(run, f"trial_{trial}", f"{name}.csv"), newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def column(run, name, key, trial=0):
    return [float(row[key]) if row[key] else None for row in table(run, name, trial)]


def results(run, trial=0):
    lines = Path(run, f"trial_{trial}", "result.json").read_text().splitlines()
    return [json.loads(line) for line in lines]


def board(run, trial=0):
    """Each scalar tag's (step, value) pairs, as TensorBoard's own reader finds them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(run, f"trial_{trial}")), {"scalars": 0}).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def books_balance(row):
    parts = ("steps_trained", "steps_waiting", "steps_untrained", "steps_dropped")
    return row["steps_accepted"] == sum(row[part] for part in parts)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def command(*arguments, **options):
    arguments = [*LONGREIN, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=150, **options)


@contextmanager
def started(run, *arguments):
    """A `longrein` command in its own process, with its address once it listens."""
    process = subprocess.Popen(
        [*LONGREIN, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        address = Path(run, "address.txt")
        until(lambda: address.exists() or process.poll() is not None, 120)
        assert process.poll() is None, process.communicate()
        yield process, address.read_text().strip()
    finally:
        process.kill()
        process.communicate()
