"""Run a training from settings to its last checkpoint, an iteration at a time."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  (Its exit hook must run after ours.)
import contextlib
import os
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from longrein.errors import SettingsError, TrainingFinished
from longrein.loading import anchored, stop_if_loading
from longrein.reporting.console import Console
from longrein.reporting.status import RunStatus
from longrein.running.signals import on_stop_signals
from longrein.training.activity import Activity
from longrein.training.config import Config
from longrein.training.config_checks import check_config
from longrein.training.config_reading import as_stored, load_config
from longrein.training.population.outcome import conclude
from longrein.training.population.rounds import Rounds, first_summary
from longrein.training.run_folder import (
    PathLike,
    RunFolder,
    default_path,
    read_summary,
    write_file,
)

if TYPE_CHECKING:
    from longrein.running.front import Front
    from longrein.training.hosts import Hosts

Result = dict[str, Any]


class Trainer:
    """Starts a run, with its server if it has one. Close it, or use it as a context manager.

    Simulators are answered from the start, but updates happen only inside `train` and `run`.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any] | PathLike | None = None,
        out: PathLike | None = None,
        callbacks: Any = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        quiet: bool = False,
        _resume: bool = False,
    ) -> None:
        stop_if_loading()
        self.config = settings = load_config(config, overrides)
        given = callbacks if isinstance(callbacks, list | tuple) else [callbacks] * bool(callbacks)
        settings.callbacks += [anchored(each, Path.cwd()) for each in given]
        check_config(settings)
        self._folder = RunFolder(Path(out or default_path(_name(config, settings))), _resume)
        self.dir = self._folder.path
        self._front: Front | None = None
        self._rows: deque[Result] = deque()
        self._latest: dict[int, Result] = {}
        self._error: BaseException | None = None
        self._stop_reason: str | None = None
        self._stopping = self._closed = self._running = False
        self._between_iterations: threading.Thread | None = None
        """The thread that `train` last returned to, until the run is moved on again."""
        self._console = Console(self.dir, self.status, quiet)
        self._activity = Activity(self._console.warn)
        self._closing = contextlib.ExitStack()
        self._closing.callback(self._folder.release if _resume else self._release_or_discard)
        self._started = False
        try:
            self._start(_resume)
        except BaseException:
            self._closing.close()
            raise

    @classmethod
    def resume(
        cls,
        run: PathLike,
        callbacks: Any = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        quiet: bool = False,
    ) -> Trainer:
        """Go on with a run from its latest checkpoints. `callbacks` replace the run's own."""
        read_summary(Path(run))
        changes = {**(overrides or {}), **({"callbacks": []} if callbacks is not None else {})}
        return cls(
            Path(run, "config.toml"), run, callbacks, overrides=changes, quiet=quiet, _resume=True
        )

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def address(self) -> str | None:
        """Where simulators connect. None for in-process environments."""
        return self._front.access.address if self._front else None

    @property
    def finished(self) -> bool:
        return self._closed and not self._rows

    def train(self) -> Result:
        """Run one iteration and return its result; in a population, the next of any trial.

        Raises TrainingFinished once a stop rule has ended the run.
        """
        self._between_iterations = None
        while not self._rows and not self._closed:
            self._pump()
        # The last row comes with the run closed, so that `while not trainer.finished` ends.
        while not self._closed and len(self._rows) == 1 and self._hosts.ending:
            self._pump()
        self._between_iterations = threading.current_thread()
        if not self._rows:
            raise TrainingFinished("training has finished")
        return self._rows.popleft()

    def run(self) -> Result:
        """Train until a stop rule, Ctrl-C or SIGTERM. Returns the best trial's last result."""
        self._running, self._between_iterations = True, None
        with self._closing, on_stop_signals(self.stop):
            while not self._closed:
                self._pump()
                self._rows.clear()
        return self._latest.get(self._rounds.summary.best_trial, {})

    def stop(self) -> None:
        """Ask for a clean stop. Safe from any thread, and from a callback.

        After `train`, on its thread, this closes, since nothing else would carry the stop out.
        """
        if self._between_iterations is threading.current_thread():
            self.close()
        self._stop_reason = self._stop_reason or "asked"
        self._hosts.interrupt()

    def close(self) -> None:
        """Stop, write the last rows and checkpoints, and free the port."""
        self._between_iterations = None
        self.stop()
        while not self._closed:
            self._pump()

    def status(self) -> RunStatus:
        trials = self._hosts.statuses()
        for status in trials:
            status.score = self._rounds.summary.trials[status.index].score
        front = self._front
        return (
            RunStatus(trials, self.address, front.simulators, front.hint)
            if front
            else RunStatus(trials)
        )

    def _start(self, resume: bool) -> None:
        from longrein.running.starting import start_hosts

        config, folder = self.config, self._folder
        summary = read_summary(self.dir) if resume else first_summary(config)
        if len(summary.trials) != config.population.size:
            raise SettingsError(f"population.size cannot change from {len(summary.trials)}")
        if not resume:
            self._write_settings()
            folder.write_summary(summary)
        values = {index: trial.values for index, trial in enumerate(summary.trials)}
        self._hosts: Hosts
        self._hosts, self._front = start_hosts(config, folder, values, self._activity)
        if self._front:
            self._closing.callback(self._front.close)
        self._closing.callback(self._hosts.close)
        self._rounds = Rounds(config, summary, folder, self._hosts, self._console.say)
        if resume:
            self._write_settings()
        self._closing.enter_context(self._console)
        if self._front:
            self._console.say(f"Listening at {self.address}, which also shows the run in a browser")
        self._started = True
        _OPEN.add(self)
        self._closing.callback(_OPEN.discard, self)

    def _write_settings(self) -> None:
        write_file(self._folder.path / "config.toml", msgspec.toml.encode(as_stored(self.config)))

    def _release_or_discard(self) -> None:
        (self._folder.release if self._started else self._folder.discard)()

    def _pump(self) -> None:
        try:
            if self._stop_reason and not self._stopping:
                self._stopping = True
                self._hosts.stop(self._stop_reason)
            for report in self._hosts.step():
                self._rows += report.rows
                self._latest |= {row["trial_index"]: row for row in report.rows}
                for warning in report.warnings:
                    self._activity.warn(warning)
                self._activity.learner_waits |= report.learner_waits
                if report.error:
                    self._fail(report.error)
                self._rounds.hear(report)
            if self._front and not self._stop_reason:
                self._front.watch()
        except Exception as error:
            if self._stopping and self._error:
                self._shut()  # Even stopping has failed.
            self._fail(error)
        if self._hosts.done:
            self._shut()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._stop_reason = self._stop_reason or "error"

    def _shut(self) -> None:
        self._closed = True
        try:
            with self._closing:
                self._rounds.save()
                write_file(self.dir / "status.json", msgspec.json.encode(self._activity.snapshot()))
                closing_words = conclude(self.config, self._rounds.summary, self._folder)
        except Exception as error:
            self._fail(error)
        if self._error:
            raise self._error
        self._console.say(closing_words)


_OPEN: set[Trainer] = set()


def _close_open_trainers() -> None:
    for trainer in list(_OPEN):
        if not trainer._running:
            trainer.close()


# A script that never closes its trainer still gets its last row and checkpoint. Plain atexit would
# be too late, since thread pools have shut down by then.
threading._register_atexit(_close_open_trainers)  # type: ignore[attr-defined]


def train(
    config: Config | Mapping[str, Any] | PathLike | None = None,
    out: PathLike | None = None,
    callbacks: Any = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Train until a stop rule, Ctrl-C or SIGTERM, and return the best trial's last result."""
    return Trainer(config, out, callbacks, overrides=overrides, quiet=quiet).run()


def resume(
    run: PathLike,
    callbacks: Any = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Like `train`, from where a run stopped."""
    return Trainer.resume(run, callbacks, overrides=overrides, quiet=quiet).run()


def _name(source: Any, config: Config) -> str:
    if isinstance(source, str | os.PathLike):
        return Path(source).stem
    named = config.env and config.env.id
    return named.rpartition(":")[2] if isinstance(named, str) else "run"
