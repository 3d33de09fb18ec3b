"""Try a simulator or an environment with random actions, before any training."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from longrein.acting.roster import Layout, Roster
from longrein.errors import SettingsError, SimulatorError
from longrein.loading import stop_if_loading
from longrein.running.signals import on_stop_signals
from longrein.sources.environments import Environments
from longrein.sources.making import owns_its_loop
from longrein.training import layouts
from longrein.training.checking.examiner import Examiner
from longrein.training.checking.findings import Findings
from longrein.training.config import Config
from longrein.training.config_checks import check_config
from longrein.training.config_reading import load_config, with_values
from longrein.training.population.rounds import first_summary
from longrein.training.run_folder import PathLike
from longrein.workers import Processes


def check(
    config: Config | Mapping[str, Any] | PathLike | None = None,
    *,
    episodes: int = 5,
    seconds: float = 30.0,
    overrides: Mapping[str, Any] | None = None,
) -> Findings:
    """Play at least `episodes` at random, for `seconds` at most, and say what is wrong.

    It takes the settings that `train` does, and leaves no files. Ctrl-C ends it early.
    """
    stop_if_loading()
    if not (episodes >= 1 and seconds > 0):
        raise SettingsError(f"episodes and seconds must be above 0, not {episodes} and {seconds:g}")
    settings = load_config(config, overrides)
    check_config(settings)
    if settings.offline:
        raise SettingsError("there is no simulator or environment to check in an [offline] run")
    settings = with_values(settings, first_summary(settings).trials[0].values)
    findings, stop = Findings(), threading.Event()

    def make_examiner(layout: Layout) -> Examiner:
        return Examiner(settings, Roster(layout), episodes, findings)

    in_process = settings.env and not owns_its_loop(settings.env.id)
    with on_stop_signals(stop.set):
        (_play if in_process else _answer)(settings, make_examiner, findings, seconds, stop)
    return findings


def _play(
    config: Config,
    make_examiner: Callable[[Layout], Examiner],
    findings: Findings,
    seconds: float,
    stop: threading.Event,
) -> None:
    assert config.env
    with closing(Environments(config.env, Processes())) as source:
        examiner = make_examiner(layouts.from_env(config, *source.envs.describe()))
        source.attach(examiner, np.random.SeedSequence(config.seed))
        deadline = time.monotonic() + seconds
        try:
            while not (source.collect() or stop.is_set() or time.monotonic() > deadline):
                pass
        except SimulatorError as error:
            findings.add_fault(str(error))
        examiner.conclude()


def _answer(
    config: Config,
    make_examiner: Callable[[Layout], Examiner],
    findings: Findings,
    seconds: float,
    stop: threading.Event,
) -> None:
    from longrein.running.answering import Answering

    with (
        tempfile.TemporaryDirectory(prefix="longrein-check-") as folder,
        closing(Answering(config, make_examiner, findings, Path(folder))) as answering,
    ):
        answering.play(seconds, stop)
    answering.conclude()
