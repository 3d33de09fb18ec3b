"""The `[algorithm]` table of the algorithms that learn from a recording."""

from __future__ import annotations

from typing import ClassVar

import msgspec

from longrein.algorithms.interface import Intake
from longrein.algorithms.schedules import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Schedule,
    check_numbers,
)


class BCSettings(
    msgspec.Struct, tag_field="name", tag="bc", forbid_unknown_fields=True, kw_only=True
):
    """Behaviour cloning: every recorded action is imitated alike."""

    lr: Schedule = 2e-3
    """Adam's step size."""
    batch_size: Count = 4096
    """Agents' steps in one update, and the most that are held out."""
    minibatch_size: Count = 256
    """The most steps in one gradient step."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""

    mutable: ClassVar[frozenset[str]] = frozenset({"lr", "max_grad_norm"})

    def __post_init__(self) -> None:
        check_numbers(self)

    def intake(self) -> Intake:
        return Intake(self.batch_size, 1, True, None)


class MARWILSettings(BCSettings, tag="marwil", kw_only=True):
    """Cloning that favours the actions which turned out better than expected."""

    beta: NonNegative = 2.0
    """How strongly better actions are favoured. 0 is plain cloning."""
    gamma: Fraction = 0.99
    """The discount for one step, or for one `time_unit` where the simulator sent its time."""
    time_unit: Positive = 1.0
    """The simulated time over which a reward is discounted by `gamma`."""
    gae_lambda: Fraction = 0.95
    """How far advantages trust rewards (1) over the critic (0)."""

    mutable: ClassVar[frozenset[str]] = BCSettings.mutable | {"beta", "gamma", "gae_lambda"}
