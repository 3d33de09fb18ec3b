"""The in-process source: steps a trial's environments in rounds, the same way on every run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from longrein.errors import CallRefused, SimulatorError
from longrein.sources.adapters import play
from longrein.sources.collector import Asking, Collector
from longrein.sources.env_groups import LocalEnvs, WorkerEnvs
from longrein.sources.settings import EnvSettings
from longrein.workers import Executor

T = TypeVar("T")
_DEFAULT_COUNT = 8
_SLICE_SECONDS = 0.25
_MOST_EMPTY_EPISODES = 100


class Environments:
    def __init__(self, settings: EnvSettings, executor: Executor) -> None:
        count = settings.count or _DEFAULT_COUNT
        self.envs = (
            WorkerEnvs(settings, count, executor)
            if settings.workers
            else LocalEnvs(settings, count)
        )
        self._requests: list[Asking] = []
        self._idle = set(range(count))
        self._seeded: set[int] = set()
        self._empty_in_a_row = 0
        self._tick_at = 0.0

    def attach(self, collector: Collector, seed: np.random.SeedSequence) -> None:
        self._collector = collector
        self._seeds = np.random.default_rng(seed)
        ledger = collector.ledger
        self.envs.keep(
            info=bool(ledger.record_every or ledger.from_info or ledger.listener.wants_steps),
            state=any(not role.spaces.state_is_team for role in ledger.roster.centralised),
        )

    def collect(self) -> bool:
        """Play until the collector is held or finished (True), or for a moment (False)."""
        try:
            return self._collect(self._collector)
        except CallRefused as error:
            raise SimulatorError(f"the environment gave a bad value: {error}") from None

    def run(self, function: Callable[[], T]) -> T:
        """Call something that touches the collector, on the thread that drives it."""
        return function()

    def close(self) -> None:
        self.envs.close()

    def _collect(self, collector: Collector) -> bool:
        requests, idle, step = self._requests, self._idle, self.envs.step
        while not (collector.held or collector.finished):
            if idle:
                self._start(min(idle))
                continue
            asking = requests if collector.room >= len(requests) else requests[: collector.room]
            collector.answer(asking)
            if collector.finished:
                break
            turns = step([episode.cast.actions(steps) for episode, steps in asking])
            for index, turn in enumerate(turns):
                episode = requests[index][0]
                if turn is None:
                    self._lose(index)
                elif (steps := play(episode, turn)) is not None:
                    requests[index] = (episode, steps)
                else:
                    idle.add(index)
                    collector.advance()
                    if collector.finished:
                        break
            if not collector.room:
                collector.finish()
            elif time.monotonic() > self._tick_at:
                self._tick_at = time.monotonic() + _SLICE_SECONDS
                collector.tick()
                break
        return collector.held or collector.finished

    def _start(self, index: int) -> None:
        seed = None if index in self._seeded else int(self._seeds.integers(2**31))
        self._seeded.add(index)
        turn = self.envs.reset(index, seed)
        if turn is None:
            self._lose(index)
            return
        episode = self._collector.ledger.start(env=self.envs.env(index))
        if (steps := play(episode, turn)) is not None:
            self._requests[index : index + 1] = [(episode, steps)]
            self._idle.remove(index)
            self._empty_in_a_row = 0
            return
        self._empty_in_a_row += 1
        if self._empty_in_a_row >= _MOST_EMPTY_EPISODES:
            raise SimulatorError(f"the environment had no agent in {_MOST_EMPTY_EPISODES} resets")

    def _lose(self, index: int) -> None:
        """A worker died, and took the episodes of all its copies with it."""
        assert isinstance(self.envs, WorkerEnvs)
        for lost in self.envs.neighbours(index):
            self._seeded.discard(lost)
            self._idle.add(lost)
            if lost < len(self._requests):
                self._requests[lost][0].cut_short("abandoned")
