"""What an evaluation plays, fixed beforehand: the policies, and each episode's case and seed."""

from __future__ import annotations

import os
import reprlib
import traceback
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from longrein.acting.actor import Actor
from longrein.acting.limits import Limits
from longrein.acting.roster import Layout, Roster
from longrein.acting.step import Step, by_policy
from longrein.algorithms.interface import Arrays
from longrein.errors import LongreinError, SimulatorError, TrainingFinished
from longrein.ledger.ledger import MetricsSettings
from longrein.ledger.records import EpisodeRecord, Medium
from longrein.training.evaluation.settings import EvaluationSettings
from longrein.training.scripted import Scripted

if TYPE_CHECKING:
    from longrein.training.callbacks import Hooks
    from longrein.training.views import TrialView


class Ticket(NamedTuple):
    """One episode to play."""

    place: int
    """In the order of dealing, which takes the cases by turns so that workers get even shares."""
    case: Any
    repeat: int
    seed: int

    def failure(self, what: str) -> SimulatorError:
        case = "" if self.case is None else f"case {_BRIEF.repr(self.case)}, "
        return SimulatorError(f"evaluation {case}episode {self.repeat} (seed {self.seed}): {what}")

    def crash(self, error: BaseException) -> SimulatorError:
        """With the traceback in the message, so that it survives the way from a worker."""
        if isinstance(error, LongreinError):
            return self.failure(str(error))
        stack = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in stack if not frame.filename.startswith(_PACKAGE)]
        frames = "".join(traceback.format_list(theirs or stack)).rstrip()
        return self.failure(f"{type(error).__name__}: {error}\n{frames}")

    def endless(self, steps: int) -> SimulatorError:
        advice = "give it a time limit, or raise evaluation.max_steps"
        return self.failure(f"it has not ended after {steps:,} steps; {advice}")

    def stuck(self, seconds: float) -> SimulatorError:
        advice = "raise evaluation.step_timeout_seconds if it is only slow"
        return self.failure(f"nothing has happened for {seconds:g} s; {advice}")


_PACKAGE = os.path.join(Path(__file__).parents[2], "")
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100
_BRIEF.maxdict = _BRIEF.maxlist = _BRIEF.maxtuple = 12


def tickets_for(cases: list[Any], episodes: int, seed: int) -> list[Ticket]:
    firsts = [zlib.crc32(f"evaluation {seed} {number}".encode()) for number in range(len(cases))]
    return [
        Ticket(repeat * len(cases) + number, case, repeat, (firsts[number] + repeat) % 2**31)
        for repeat in range(episodes)
        for number, case in enumerate(cases)
    ]


class Outcome(NamedTuple):
    place: int
    record: EpisodeRecord
    media: list[Medium]
    stats: Any = None


@dataclass
class Snapshot:
    """A trial at one moment, in a form that can go to a worker."""

    trial: int
    layout: Layout
    networks: dict[str, tuple[bytes, Arrays, int]]
    """Each policy's graph, weights and version."""
    scripts: dict[str, Any]
    limits: Limits
    metrics: MetricsSettings
    parameters: dict[str, Any]
    watching: tuple[Hooks, TrialView] | None
    """Set if any callback has an episode hook."""

    def actors(self, roster: Roster) -> dict[str, Actor]:
        """New ones, so that training's random streams and buffers are left alone."""
        actors = {
            name: Actor(roster.roles[name], *network, seed=0)
            for name, network in self.networks.items()
        }
        for actor in actors.values():
            actor.keep_outputs = self.watching is not None
        return actors | {
            name: cast(Actor, Scripted(roster.roles[name], script))
            for name, script in self.scripts.items()
        }


class Venue(Protocol):
    """Where episodes are played: in environments, or by simulators."""

    def prepare(self, snapshot: Snapshot, settings: EvaluationSettings) -> None:
        """Get ready, and raise now if these settings cannot work here."""

    def play(
        self, snapshot: Snapshot, settings: EvaluationSettings, tickets: list[Ticket]
    ) -> list[Outcome]:
        """One outcome for each ticket, in any order. The settings' functions are loaded."""

    def foreach_env(
        self, snapshot: Snapshot, settings: EvaluationSettings, function: Callable[[Any], Any]
    ) -> list[Any]: ...


class Stopped(TrainingFinished):
    def __init__(self) -> None:
        super().__init__("the evaluation was stopped")


def sampler(ticket: Ticket, greedy: bool) -> np.random.Generator | None:
    """Not seeded as the environment is, or actions would follow its own random numbers."""
    return None if greedy else np.random.default_rng([ticket.seed, 1])


def choose_alone(
    actors: Mapping[str, Actor], steps: list[Step], rng: np.random.Generator | None
) -> None:
    """Answer one episode's request by itself, so that no other episode affects its rounding."""
    for policy, team in by_policy(steps).items():
        actors[policy].choose(team, rng is None, None if rng is None else [rng] * len(team))
