"""Settings that may follow the trial's timesteps."""

from __future__ import annotations

import math
from typing import Annotated

import msgspec
import numpy as np

Count = Annotated[int, msgspec.Meta(ge=1)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Schedule = (
    NonNegative | Annotated[list[tuple[NonNegative, NonNegative]], msgspec.Meta(min_length=1)]
)
"""A number, or [[timesteps, value], …]: straight lines between the points, and level outside."""


def value_at(schedule: Schedule, timesteps: int) -> float:
    if isinstance(schedule, int | float):
        return float(schedule)
    times, values = zip(*schedule)
    return float(np.interp(timesteps, times, values))


def check_numbers(settings: msgspec.Struct) -> None:
    """Refuse what bounds let through: infinities, and schedules that go back in time."""
    for name, value in msgspec.structs.asdict(settings).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name} must be finite, got {value}")
        if isinstance(value, list) and np.ndim(value) == 2:
            points = np.array(value, float)
            if not np.isfinite(points).all() or (np.diff(points[:, 0]) <= 0).any():
                raise ValueError(
                    f"{name} must be finite [timesteps, value] points with rising timesteps, "
                    f"got {value}"
                )
