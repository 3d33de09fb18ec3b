"""The work that every contender is given, and the one stopwatch that times them all.

This runs in each peer's own environment, so it needs only the standard library.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

WINDOW_SECONDS = 2.0
RECENT_EPISODES = 20
REPLAY_STEPS = 100_000
LR_RANGE = (1e-4, 1e-2)
PBT_INTERVAL_BATCHES = 5
FIGURES_FILE = "figures.json"


class Work(NamedTuple):
    """What to learn and how much of it, in no library's terms."""

    task: str = "CartPole-v1"
    algorithm: str = "ppo"
    envs: int = 1
    hidden: Sequence[int] = (64, 64)
    recurrent: bool = False
    batch: int = 2048
    """Steps collected between two rounds of learning."""
    minibatch: int = 256
    epochs: int = 10
    """For PPO."""
    updates: int = 0
    """For DQN and SAC: gradient steps in a round of learning."""
    lr: float = 1e-3
    score: float | None = None
    """If set, the run is timed from process start to this mean reward, and not over a window."""
    tuned: bool = False
    """Use the library's own recommended settings for the task, in place of those above."""
    extra: str | None = None
    """Something else that Longrein does meanwhile: record, callbacks or checkpoints."""
    threads: int = 1
    """For PyTorch. A second one slows small networks down."""
    workers: int = 0
    episodes: int = 200
    transport: str = "remote"
    """remote, local or http."""
    clients: int = 1
    step_seconds: float = 0.0
    """How long the simulator takes over a step."""
    trials: int = 4
    steps: int = 20 * 2048
    """For each trial of a population."""
    seed: int = 0
    launched: float = 0.0
    """When the harness started this process, in seconds since the epoch."""
    prepared: str | None = None
    """The folder of the job that this one needs."""

    def age(self) -> float:
        return time.time() - self.launched

    def is_reached(self, recent_reward: float | None) -> bool:
        return recent_reward is not None and recent_reward >= self.score


class Stopwatch:
    """Call `lap` at the end of every round of learning. It reports and exits when it has enough.

    The window opens after two rounds, so that compilation is outside it, and holds whole rounds.
    """

    def __init__(self, work: Work) -> None:
        self._work = work
        self._opened: tuple[float, int] | None = None

    def lap(self, steps: int, recent_reward: float | None = None) -> None:
        work, now = self._work, time.perf_counter()
        if work.score is not None:
            if work.is_reached(recent_reward):
                report(seconds=work.age(), steps=steps)
        elif self._opened is None:
            if steps >= warm_up_steps(work):
                self._opened = now, steps
        elif now - self._opened[0] >= WINDOW_SECONDS:
            report(rate=(steps - self._opened[1]) / (now - self._opened[0]))


def warm_up_steps(work: Work) -> int:
    return 2 * work.batch if work.algorithm == "ppo" else work.minibatch + 4 * work.batch


def recent_mean(rewards: Sequence[float]) -> float | None:
    enough = len(rewards) >= RECENT_EPISODES
    return statistics.fmean(rewards[-RECENT_EPISODES:]) if enough else None


def report(**figures: float) -> NoReturn:
    """Hand the figures to the harness, which then ends whatever this process has started."""
    Path(FIGURES_FILE).write_text(json.dumps(figures))
    os._exit(0)


def main(*measures: Callable[[Work], None]) -> None:
    """Run the function that the command line names, on the work that it gives."""
    name, fields = sys.argv[1:]
    {measure.__name__: measure for measure in measures}[name](Work(**json.loads(fields)))
