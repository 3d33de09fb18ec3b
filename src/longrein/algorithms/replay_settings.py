"""The `[algorithm]` table of the algorithms that learn from a replay buffer."""

from __future__ import annotations

from typing import Annotated, ClassVar

import msgspec

from longrein.algorithms.interface import Intake
from longrein.algorithms.schedules import Count, Fraction, Positive, Schedule, check_numbers

Ratio = Annotated[float, msgspec.Meta(gt=0, le=10_000)]
Horizon = Annotated[int, msgspec.Meta(ge=1, le=1000)]
Width = Annotated[int, msgspec.Meta(ge=1, le=65_536)]
Rate = Annotated[float, msgspec.Meta(gt=0, le=1)]


class ReplaySettings(msgspec.Struct, tag_field="name", forbid_unknown_fields=True, kw_only=True):
    """What DQN and SAC share."""

    lr: Schedule = 1e-3
    """Adam's step size."""
    minibatch_size: Width = 128
    """Replayed steps in one gradient step."""
    updates_per_step: Ratio = 1.0
    """Gradient steps for each new step. Raise it to use the time that a slow simulator leaves."""
    steps_per_update: Count = 32
    """Agents' steps that are gathered before the learner takes them and publishes new weights."""
    update_every_seconds: Positive | None = None
    """If set, fewer steps are taken after this long."""
    steps_per_iteration: Count = 1024
    """Agents' steps for one row of results."""
    learning_starts: Annotated[int, msgspec.Meta(ge=0)] = 500
    """Learning waits until the buffer holds this many steps."""
    buffer_size: Annotated[int, msgspec.Meta(ge=16, le=2**40)] | None = None
    """The most steps kept. Unset, a million, or as many as fill 4 GiB before compression."""
    prefill: str | None = None
    """A recording, or a run that made one, whose steps fill the buffer first."""
    gamma: Fraction = 0.99
    """The discount for one step, or for one `time_unit` where the simulator sends its time."""
    time_unit: Positive = 1.0
    """The simulated time over which a reward is discounted by `gamma`."""
    n_steps: Horizon = 3
    """How many rewards a target adds up before it trusts an estimate."""
    tau: Rate = 0.01
    """How far the slow copy of the networks follows them at each gradient step."""
    max_grad_norm: Positive = 10.0
    """Longer gradients are scaled down to this length."""
    layer_norm: bool = True
    """Normalise the hidden layers of the networks that estimate values."""

    mutable: ClassVar[frozenset[str]] = frozenset(
        {"lr", "updates_per_step", "gamma", "n_steps", "tau", "max_grad_norm"}
    )

    def __post_init__(self) -> None:
        check_numbers(self)

    def intake(self) -> Intake:
        updates = max(1, round(self.steps_per_iteration / self.steps_per_update))
        return Intake(self.steps_per_update, updates, True, None, self.update_every_seconds)


class DQNSettings(ReplaySettings, tag="dqn", kw_only=True):
    """Deep Q-learning, for discrete actions."""

    lr: Schedule = 5e-4
    """Adam's step size."""
    n_steps: Horizon = 5
    """How many rewards a target adds up before it trusts an estimate."""
    updates_per_step: Ratio = 0.25
    """Gradient steps for each new step. Raise it to use the time that a slow simulator leaves."""
    steps_per_update: Count = 128
    """Agents' steps that are gathered before the learner takes them and publishes new weights."""
    epsilon: Schedule = msgspec.field(default_factory=lambda: [(0.0, 1.0), (10_000.0, 0.02)])
    """The chance of a random legal action."""
    double: bool = True
    """One network picks the next action and another values it, against overestimates."""
    dueling: bool = True
    """Learn a state's value and each action's advantage apart."""

    mutable: ClassVar[frozenset[str]] = ReplaySettings.mutable | {"epsilon"}

    def __post_init__(self) -> None:
        super().__post_init__()
        points = self.epsilon if isinstance(self.epsilon, list) else [(0, self.epsilon)]
        if any(value > 1 for _, value in points):
            raise ValueError(f"epsilon is a chance, so it must be at most 1, got {self.epsilon}")


class SACSettings(ReplaySettings, tag="sac", kw_only=True):
    """Soft actor-critic, for continuous actions with bounds."""

    minibatch_size: Width = 256
    """Replayed steps in one gradient step."""
    updates_per_step: Ratio = 0.5
    """Gradient steps for each new step. Raise it to use the time that a slow simulator leaves."""
    layer_norm: bool = False
    """Normalise the critics' hidden layers. Try it with `updates_per_step` above 1."""
    target_entropy: Annotated[float, msgspec.Meta(ge=-20, le=0.65)] = -1.0
    """How random the policy is kept, in nats for each number of an action. Uniform is 0.69."""

    mutable: ClassVar[frozenset[str]] = ReplaySettings.mutable | {"target_entropy"}
