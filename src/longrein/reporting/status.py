"""How a run stands at one moment, for the console."""

from __future__ import annotations

from typing import Any

import msgspec


class TrialStatus(msgspec.Struct):
    index: int
    state: str
    """A word such as running, finished or failed."""
    iteration: int
    timesteps: int
    episodes: int
    reward: float | None = None
    """The mean of the latest episodes."""
    fraction: float | None = None
    """How near the stop rule is, from 0 to 1. None when there is no telling."""
    hyperparameters: dict[str, Any] = {}
    """Only those that differ between trials."""
    score: float | None = None
    """What the population is ranked by."""


class RunStatus(msgspec.Struct):
    trials: list[TrialStatus]
    address: str | None = None
    """Where simulators connect. None for in-process environments."""
    simulators: int = 0
    hint: str | None = None
    """Shown for as long as it is given."""

    @property
    def timesteps(self) -> int:
        return sum(trial.timesteps for trial in self.trials)

    @property
    def fraction(self) -> float | None:
        known = [min(trial.fraction, 1.0) for trial in self.trials if trial.fraction is not None]
        return sum(known) / len(known) if known else None
