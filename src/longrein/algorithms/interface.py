"""What a trial needs from an algorithm."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from longrein.ledger.records import Step

if TYPE_CHECKING:
    from longrein.policy.acting import Acting

Arrays = dict[str, NDArray[Any]]


class Progress(NamedTuple):
    """How far the trial had come when a batch was cut. Schedules read it."""

    timesteps: int
    fraction: float | None
    """Of `stop.steps`, or None without that rule."""
    on_dispatch: Callable[[], None] = lambda: None
    """Called once compiled code is running, and the update no longer needs Python's lock."""


class Intake(NamedTuple):
    """Which steps an algorithm takes, and how many at a time."""

    steps_per_update: int
    updates_per_iteration: int
    takes_logged: bool
    """Whether it can learn from actions that someone else chose."""
    max_staleness: int | None
    """A step chosen more versions ago than this is dropped. None for off-policy learners."""
    update_every_seconds: float | None = None
    """If set, a partial batch is cut after this long."""


class Algorithm(Protocol):
    """Learns one policy. Only one thread at a time calls it."""

    def graph(self) -> bytes:
        """The ONNX model that acts. It never changes; its weights are among its inputs."""

    def weights(self) -> Arrays:
        """The graph's current weights, normalisers included, by input name."""

    def update(self, steps: list[Step], settings: Any, progress: Progress) -> dict[str, float]:
        """Learn from ready steps under the settings as they now stand; returns what to log.

        The steps are in the order in which they became ready, and at most `steps_per_update`.
        """

    def warm_up(self) -> None:
        """Compile the update, changing nothing."""

    def adopt(self, weights: Arrays) -> None:
        """Start from another run's policy, or raise SettingsError if it does not fit."""

    def acting(self) -> Acting:
        """The JAX function that the graph is generated from."""

    def state(self) -> Arrays:
        """Everything that learning depends on: weights, optimiser, normalisers, random state."""

    def restore(self, state: Arrays) -> None:
        """Take over a state, from a checkpoint or from another trial."""
