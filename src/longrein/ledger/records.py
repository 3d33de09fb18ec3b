"""What the ledger hands on: steps, and the records of episodes."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from longrein.acting.roster import Layout, Role, Roster
from longrein.acting.step import Step

__all__ = [
    "EpisodeRecord", "Layout", "LifeRecord", "Medium", "Role", "Roster", "Status", "Step",
]  # fmt: skip

Status = Literal["completed", "abandoned", "interrupted", "empty", "open"]


class LifeRecord(msgspec.Struct):
    """One life of one agent."""

    agent: str
    policy: str
    life: int
    """The same number as on its steps."""
    steps: int
    reward: float
    """Raw, and with whatever came before the first action."""
    metrics: dict[str, float] = {}
    histograms: dict[str, list[float]] = {}


class EpisodeRecord(msgspec.Struct):
    """A finished episode or, with the status "open", a running one so far."""

    id: str
    """Chosen by the user, so it may be any text, and a finished episode's id may be used again."""
    serial: int
    """Tells this episode from every other in the trial."""
    status: Status
    length: int
    reward: float
    lives: list[LifeRecord]
    training: bool = True
    timesteps: int = 0
    """The trial's timesteps_total when the record was made."""
    metrics: dict[str, float] = {}
    """Reduced, and only those logged without an agent."""
    histograms: dict[str, list[float]] = {}


class Medium(msgspec.Struct):
    """An image, a short video or any other array of numbers, logged during an episode."""

    name: str
    array: Any
    agent: str | None = None
    t: int = 0
    """The episode's length when it was logged."""
