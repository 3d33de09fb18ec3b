"""The trials of one process. The trainer drives hosts alike, here or in workers."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from longrein.acting.roster import Layout, Roster
from longrein.algorithms.interface import Arrays
from longrein.reporting.status import TrialStatus
from longrein.sources.environments import Environments
from longrein.training import layouts
from longrein.training.config import Config
from longrein.training.config_reading import with_values
from longrein.training.evaluation.during import Evaluations
from longrein.training.heap import without_collecting
from longrein.training.results import Result
from longrein.training.run_folder import trial_path
from longrein.training.score import Standing
from longrein.training.trial import Site, Source, Surroundings, Trial
from longrein.workers import portable

TrialValues = dict[int, dict[str, Any]]
_IDLE_SECONDS = 0.1


@dataclass
class Report:
    """What has happened since the last one."""

    statuses: list[TrialStatus]
    rows: list[Result] = field(default_factory=list)
    standings: dict[int, Standing] = field(default_factory=dict)
    """Of the trials that have just reached the end of their interval, or of their run."""
    warnings: list[str] = field(default_factory=list)
    error: BaseException | None = None
    done: bool = False
    idle: bool = False
    """Nothing will happen until the trainer gives a new interval, or stops the run."""
    ending: bool = False
    """No trial has anything left to collect or to learn."""
    learner_waits: dict[int, float] = field(default_factory=dict)


class Host:
    remote = False
    """Whether the source runs by itself, on another thread."""
    site = Site()

    def __init__(self, config: Config, run: Path, values: TrialValues) -> None:
        self.config, self.run, self._values = config, run, values
        self.trials: dict[int, Trial] = {}
        self.stopping = False
        self._work = threading.Event()
        self._learner = ThreadPoolExecutor(1, "longrein-learner")
        self._began = time.monotonic()
        self._boundaries: dict[int, int] = {}
        self._current: Trial | None = None
        self._rows: list[Result] = []
        self._standings: dict[int, Standing] = {}
        self._warnings: list[str] = []
        self.evaluations = Evaluations(
            config, len(values), self.site.executor, lambda t: self._warnings.append(t)
        )

    def statuses(self) -> list[TrialStatus]:
        if not self.trials:
            return [TrialStatus(index, "waiting", 0, 0, 0) for index in self._values]
        return [trial.status() for trial in self.trials.values()]

    def step(self) -> Report:
        """Move on the trial that is furthest behind, or wait a moment for one to have work."""
        self._work.clear()
        if not self._advance() and self.remote:
            self._work.wait(_IDLE_SECONDS)
        return self.report()

    def report(self) -> Report:
        trials = list(self.trials.values())
        error = next((trial.error for trial in trials if trial.error), None)
        done = all(trial.done for trial in trials) if trials else self.stopping
        idle = not self.remote and not any(trial.has_work for trial in trials)
        ending = bool(trials) and all(trial.collector.learned_all for trial in trials)
        rows, standings, warnings = self._rows, self._standings, self._warnings
        self._rows, self._standings, self._warnings = [], {}, []
        waits = {trial.index: trial.collector.waited for trial in trials}
        return Report(self.statuses(), rows, standings, warnings, error, done, idle, ending, waits)

    def interrupt(self) -> None:
        """From any thread: end the evaluation under way, which would hold up a stop."""
        self.evaluations.stopping = True

    def stop(self, reason: str) -> None:
        self.stopping = self.evaluations.stopping = True
        for trial in self.trials.values():
            trial.stop(reason)

    def play_interval(self, index: int, boundary: int, fresh: bool) -> None:
        """Have a trial report its standing at `boundary` steps; over new episodes, if `fresh`."""
        self._boundaries[index] = boundary
        if trial := self.trials.get(index):
            if fresh and trial.score:
                trial.score.restart()
            if not self.remote and self.config.population.scheduler == "pbt":
                trial.collector.play_until(boundary)

    def donate(self, index: int) -> dict[str, Arrays]:
        trial = self.trials[index]
        self._note(trial, trial.settle())
        return trial.learners.states()

    def take_over(self, index: int, states: dict[str, Arrays], values: dict[str, Any]) -> int:
        """Returns the trial's timesteps at the swap."""
        trial = self.trials[index]
        self._note(trial, trial.settle())
        trial.take_over(states, values)
        return trial.collector.ledger.timesteps

    def close(self) -> None:
        self._learner.shutdown(cancel_futures=True)
        with ExitStack() as closing:
            closing.callback(self.evaluations.close)
            for trial in self.trials.values():
                closing.callback(trial.close)

    def _make_trials(
        self, layout: Layout, source_of: Callable[[int], Source], wake_source: Callable[[], None]
    ) -> dict[int, Trial]:
        notify, warn = self._work.set, lambda text: self._warnings.append(text)
        around = Surroundings(
            self.config,
            Roster(layout),
            self._learner,
            self.remote,
            notify,
            wake_source,
            warn,
            self.evaluations,
            self.site,
        )
        with ExitStack() as undo, without_collecting():
            trials = {}
            for index, values in self._values.items():
                folder = trial_path(self.run, index)
                trials[index] = Trial(index, values, folder, source_of(index), around)
                undo.callback(trials[index].close)
            for trial in trials.values():
                trial.start()
            undo.pop_all()
        return trials

    def _advance(self) -> bool:
        self._check_clock()
        trial = self._next_trial()
        if trial is None:
            return False
        try:
            self._note(trial, trial.step())
        except Exception as error:
            if trial.error and trial.collector.finished:
                trial.state = "failed"  # Even stopping has failed.
            trial.fail(error)
        if trial.done and trial.score:
            self._standings[trial.index] = self._standing(trial)
        return True

    def _next_trial(self) -> Trial | None:
        """A trial keeps its turn until its update is in, since they share the learner's thread."""
        if not (self._current and self._current.is_learning and not self._current.done):
            busy = [trial for trial in self.trials.values() if trial.has_work]
            self._current = min(busy, key=lambda t: t.collector.ledger.timesteps, default=None)
        return self._current

    def _note(self, trial: Trial, rows: list[Result]) -> None:
        self._rows += rows
        boundary = self._boundaries.get(trial.index)
        arrived = boundary and rows and rows[-1]["timesteps_total"] >= boundary
        if arrived and not trial.collector.finished:
            del self._boundaries[trial.index]
            self._standings[trial.index] = self._standing(trial)

    def _standing(self, trial: Trial) -> Standing:
        assert trial.score
        standing = trial.score.standing()
        return standing._replace(score=math.nan) if trial.collector.diverged else standing

    def _check_clock(self) -> None:
        limit = self.config.stop.seconds
        if limit and not self.trials and time.monotonic() - self._began >= limit:
            self.stop("seconds")
        for trial in self.trials.values():
            if trial.config.stop.seconds and trial.rows.seconds() >= trial.config.stop.seconds:
                trial.stop("seconds")


class EnvHost(Host):
    """Trials that each step environments of their own."""

    def __init__(self, config: Config, run: Path, values: TrialValues) -> None:
        super().__init__(config, run, values)
        self._sources: dict[int, Environments] = {}
        try:
            for index, own in values.items():
                env = with_values(config, own).env
                assert env
                self._sources[index] = Environments(env, self.site.executor)
            layout = layouts.from_env(config, *self._sources[min(values)].envs.describe())
            self.trials = self._make_trials(layout, self._sources.__getitem__, lambda: None)
            for index, trial in self.trials.items():
                start = [trial.config.seed, index, trial.collector.ledger.timesteps]
                self._sources[index].attach(trial.collector, np.random.SeedSequence(start))
                trial.collector.advance()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(super().close)
            for source in self._sources.values():
                closing.callback(source.close)


class WorkerHost(EnvHost):
    """A host in a worker process, which reports once it has news and not after every update."""

    def step(self) -> Report:
        deadline = time.monotonic() + _IDLE_SECONDS
        while self._advance() and not (self._rows or self._standings):
            if time.monotonic() > deadline:
                break
        report = self.report()
        report.error = report.error and portable(report.error)
        return report
