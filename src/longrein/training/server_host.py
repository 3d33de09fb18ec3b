"""Trials behind one address: each new episode is dealt to the one that is furthest behind."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from longrein.acting.roster import Layout, Roster
from longrein.errors import LongreinError, TrainingFinished
from longrein.protocol.messages import Assignment, Hello
from longrein.sources.access import Access
from longrein.sources.collector import Collector
from longrein.sources.server import Server
from longrein.sources.service import Service
from longrein.sources.sessions import Seat, episode_seed
from longrein.training import checkpoints, layouts
from longrein.training.config import Config
from longrein.training.host import Host, Report, TrialValues
from longrein.training.run_folder import trial_path
from longrein.training.trial import Trial

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Guest(Protocol):
    """Something other than training that wants episodes played, such as an evaluation."""

    collector: Collector

    def deal(self, episode_id: str) -> Seat | None:
        """Start one of its episodes, if it has one to give. Runs on the serving loop."""


class ServerHost(Host):
    remote = True

    def __init__(self, config: Config, run: Path, values: TrialValues, access: Access) -> None:
        super().__init__(config, run, values)
        self.service = Service(self, config.server, config.limits)
        self.server = Server(self.service, access)
        self.guests: list[Guest] = []
        """Replaced whole, never changed in place, since the serving loop reads it."""
        self.roster: Roster | None = None
        self._settling = threading.Lock()
        self._failure: Exception | None = None
        self.evaluations.serve_from(self)
        self.simulators = self.evaluations.simulators

    def start(self) -> None:
        """Make the trials if the spaces are known already, and begin to answer."""
        if layout := known_layout(self.config, self.run):
            self._settle(layout)
        self.server.start()

    @property
    def finished(self) -> bool:
        if self.guests or self.evaluations.keep_simulators:
            return False
        trials = self.trials.values()
        return not any(trial.collector.room for trial in trials) if trials else self.stopping

    def agree(self, hello: Hello) -> Roster:
        with self._settling:
            if self.roster:
                layouts.require_agreement(self.roster.layout, hello)
            elif self.stopping:
                raise TrainingFinished
            else:
                self._settle_for(layouts.from_hello(self.config, hello))
            assert self.roster
            return self.roster

    def deal(self, episode_id: str, training: bool) -> Seat:
        for guest in self.guests if training else ():
            if seat := guest.deal(episode_id):
                return seat
        running = [trial for trial in self.trials.values() if trial.collector.room]
        trial = min(running or self.trials.values(), key=load_of)
        collector = trial.collector if running else trial.collector.spectator()
        episode = collector.ledger.start(episode_id, training)
        seed = episode_seed(trial.config.seed, trial.index, episode.serial)
        return Seat(
            episode, collector, Assignment(trial.index, seed, None, trial.config.parameters, False)
        )

    def collectors(self) -> Iterable[Collector]:
        trials = [trial.collector for trial in self.trials.values()]
        return [*trials, *(guest.collector for guest in self.guests)]

    def report(self) -> Report:
        report = super().report()
        report.error = report.error or self._failure
        return report

    def stop(self, reason: str) -> None:
        with self._settling:
            super().stop(reason)

    def close(self) -> None:
        self.stop("closed")
        try:
            self.server.close()
        finally:
            super().close()

    def _settle_for(self, layout: Layout) -> None:
        """Off the main thread, where only the simulator would hear of a failure."""
        try:
            self._settle(layout)
        except LongreinError as error:  # Another simulator's spaces may yet suit the settings.
            self._warnings.append(f"a simulator was refused: {error}")
            raise
        except Exception as error:
            self._failure = error
            raise LongreinError(f"the trainer failed: {error!r}") from None

    def _settle(self, layout: Layout) -> None:
        trials = self._make_trials(layout, lambda index: self.server, self.server.wake)
        for trial in trials.values():
            trial.collector.before_finish = self.service.sessions.abandon_disconnected
            trial.collector.advance()
        self.trials, self.roster = trials, Roster(layout)


def known_layout(config: Config, run: Path) -> Layout | None:
    """None if the first simulator must declare the spaces."""
    latest = checkpoints.path_in(trial_path(run, 0))
    return checkpoints.load(latest).layout if latest.exists() else layouts.from_settings(config)


def load_of(trial: Trial) -> tuple[bool, float, float]:
    """Its steps so far and, roughly, those that its open episodes have yet to take.

    Ties go in an order that has no period. In strict turns, a simulator that cycles through
    scenarios of one length, or tests every nth episode, would always give a trial the same kind.
    """
    ledger = trial.collector.ledger
    usual_length = (ledger.timesteps + 1) / (ledger.completed + len(ledger.open) + 1)
    steps = ledger.timesteps + len(ledger.open) * max(usual_length / 2, 1)
    turn = trial.index / trial.config.population.size + ledger.next_serial * _GOLDEN_RATIO
    return trial.collector.held, steps, turn % 1
