"""The `[algorithm]` table."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

import msgspec

from longrein.algorithms.imitation_settings import BCSettings, MARWILSettings
from longrein.algorithms.interface import Intake
from longrein.algorithms.replay_settings import DQNSettings, SACSettings
from longrein.algorithms.schedules import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Schedule,
    check_numbers,
)


class PPOSettings(
    msgspec.Struct, tag_field="name", tag="ppo", forbid_unknown_fields=True, kw_only=True
):
    """Proximal policy optimisation."""

    lr: Schedule = 1e-3
    """Adam's step size."""
    batch_size: Count = 2048
    """Agents' steps in one update."""
    minibatch_size: Count = 256
    """The most steps in one gradient step."""
    epochs: Count = 10
    """Passes over each batch."""
    gamma: Fraction = 0.99
    """The discount for one step, or for one `time_unit` where the simulator sends its time."""
    time_unit: Positive = 1.0
    """The simulated time over which a reward is discounted by `gamma`."""
    gae_lambda: Fraction = 0.95
    """How far advantages trust rewards (1) over the critic (0)."""
    clip: Positive = 0.2
    """How far one update may move an action's probability, as a ratio."""
    max_kl: Positive = 0.03
    """A minibatch on which the update has moved the policy further than this pulls it back."""
    entropy_coeff: Schedule = 0.0
    """The bonus for keeping choices random."""
    entropy_floor: Fraction | None = None
    """Discrete choices get a further bonus while their entropy is under this share of the most
    that it can be. Unset, 0.35 where agents are named, and 0 for one agent."""
    value_coeff: NonNegative = 0.5
    """The weight of the critic's loss."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    critic: Literal["own", "central"] = "own"
    """A "central" critic also sees the global state, or else the teammates' observations."""
    max_staleness: Annotated[int, msgspec.Meta(ge=0)] = 50
    """A step chosen more updates ago than this is dropped."""
    update_every_seconds: Positive | None = None
    """If set, a partial batch is trained on after this long."""

    mutable: ClassVar[frozenset[str]] = frozenset(
        {"lr", "epochs", "gamma", "gae_lambda", "clip", "max_kl"}
        | {"entropy_coeff", "entropy_floor", "value_coeff", "max_grad_norm"}
    )

    def __post_init__(self) -> None:
        check_numbers(self)

    def intake(self) -> Intake:
        return Intake(self.batch_size, 1, False, self.max_staleness, self.update_every_seconds)


AlgorithmSettings = PPOSettings | DQNSettings | SACSettings | BCSettings | MARWILSettings
