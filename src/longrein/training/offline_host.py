"""Trials that learn from a recording."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import cast

import numpy as np

from longrein.acting.roster import Layout, Role
from longrein.algorithms.imitation import Imitation
from longrein.errors import SettingsError, StorageError
from longrein.loading import copy_of
from longrein.reporting.blocks import RecordingFile, recording_files
from longrein.sources.offline import Offline, OfflineSettings
from longrein.training import layouts
from longrein.training.algorithm_checks import check_policies
from longrein.training.config import Config, StopSettings
from longrein.training.host import Host, TrialValues
from longrein.training.lessons import Lessons
from longrein.training.results import Result
from longrein.training.score import Standing
from longrein.training.trial import Trial

MEMORY_BYTES = 2**28
"""For the recording's steps, shared between the trials and their policies."""
_AMPLE_PASSES, _AMPLE_STEPS = 100, 5_000_000
"""After both, a run ends even if its loss still moves, as MARWIL's may for ever."""


class OfflineHost(Host):
    def __init__(self, config: Config, run: Path, values: TrialValues) -> None:
        super().__init__(config, run, values)
        assert config.offline
        self._settings: OfflineSettings = config.offline
        self._pass_steps: dict[int, int] = {}
        try:
            self._files = recording_files(copy_of(self._settings.path, "recording:"))
            self._layout = _layout_of(self._files, config)
            sources = {index: Offline() for index in values}
            self.trials = self._make_trials(self._layout, sources.__getitem__, lambda: None)
            if not _algorithms(self.trials[min(values)]):
                raise SettingsError("[offline] needs a policy that is neither frozen nor scripted")
            lessons = {name: self._lessons(name) for name in _algorithms(self.trials[min(values)])}
            for index, trial in self.trials.items():
                self._attach(trial, sources[index], lessons)
        except BaseException:
            self.close()
            raise

    def _lessons(self, policy: str) -> Lessons:
        """All trials hold out the same steps, so that their losses can be compared."""
        trials = list(self.trials.values())
        batch = min(t.learners.settings[policy].intake().steps_per_update for t in trials)
        memory = MEMORY_BYTES // sum(len(_algorithms(trial)) for trial in trials)
        role = Role(policy, self._layout.policies[policy])
        return Lessons(self._files, role, self._settings.held_out, batch, memory, self.config.seed)

    def _attach(self, trial: Trial, source: Offline, lessons: dict[str, Lessons]) -> None:
        ledger, streams = trial.collector.ledger, {}
        for number, (name, algorithm) in enumerate(_algorithms(trial).items()):
            algorithm.hold_out(lessons[name].held_out)
            rng = np.random.default_rng([trial.config.seed, trial.index, number, ledger.timesteps])
            streams[name] = lessons[name].stream(rng, algorithm.has_memory)
            # What waited at a stop bears the numbers that the new stream gives to other lives.
            ledger.books[name].drop_before(sys.maxsize)
            ledger.books[name].oldest_version = 0
        sizes = {name: ledger.books[name].batch_size or 1 for name in lessons}
        largest = max(sizes.values())
        one_pass = max(-(-lessons[name].steps * largest // sizes[name]) for name in lessons)
        self._pass_steps[trial.index] = one_pass
        epochs = self._settings.epochs
        source.attach(
            trial.collector, streams, epochs and -(-epochs * one_pass // largest) * largest
        )
        trial.collector.advance()

    def _note(self, trial: Trial, rows: list[Result]) -> None:
        super()._note(trial, rows)
        if not rows or self._settings.epochs or trial.config.stop != StopSettings():
            return
        read, one_pass = rows[-1]["timesteps_total"], self._pass_steps[trial.index]
        level = all(algorithm.has_levelled_off for algorithm in _algorithms(trial).values())
        if read >= (one_pass if level else max(_AMPLE_PASSES * one_pass, _AMPLE_STEPS)):
            trial.stop("learned")

    def _standing(self, trial: Trial) -> Standing:
        """There are no episodes for a comparison to wait for."""
        return super()._standing(trial)._replace(episodes=sys.maxsize)


def _algorithms(trial: Trial) -> dict[str, Imitation]:
    return cast(dict[str, Imitation], trial.learners.algorithms)


def _layout_of(files: list[Path], config: Config) -> Layout:
    layout = RecordingFile(files[0]).layout
    for file in files[1:]:
        if RecordingFile(file).layout != layout:
            raise StorageError(f"{file} has other spaces or policies than {files[0]}")
    given = layouts.from_settings(config)
    for name in [*config.policies, *(given.policies if given else ())]:
        if name not in layout.policies:
            raise SettingsError(
                f"policy {name!r} is not among the recording's {[*layout.policies]}"
            )
        if given:
            layouts.require_same_spaces(given.policies[name], layout.policies[name], "recording")
    check_policies(config, layout.policies)
    return layout
