"""Means, spreads and confidence intervals, and collected statistics as flat columns."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

_DEEPEST = 32


def describe(values: Sequence[float]) -> dict[str, float | None]:
    """The sample's deviation, and Student's 95% interval for the mean. One value has neither."""
    count = len(values)
    mean = math.fsum(values) / count
    std = low = high = None
    if count > 1:
        std = math.hypot(*(value - mean for value in values)) / math.sqrt(count - 1)
        margin = student_t(count - 1) * std / math.sqrt(count)
        low, high = mean - margin, mean + margin
    spread = {"std": std, "min": min(values), "max": max(values)}
    return {"count": count, "mean": mean, **spread, "ci95_low": low, "ci95_high": high}


@functools.cache
def student_t(degrees: int) -> float:
    """The t with P(|T| < t) = 0.95. Importing SciPy for it would take longer than many evaluations.

    With t = √ν tan θ, the density of θ is proportional to cos θ to the power ν − 1.
    """
    angles = np.linspace(0, min(math.pi / 2, 8 / math.sqrt(degrees)), 10_001)
    areas = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, angles[1:]))


def plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """As numbers, text, lists and dicts with text keys. An object gives its public attributes."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in within or len(within) >= _DEEPEST:
        return "..."
    within = (*within, id(value))
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "_asdict") or hasattr(value, "to_dict"):  # Named tuples, and pandas.
        value = value._asdict() if hasattr(value, "_asdict") else value.to_dict()
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.tolist() if array.dtype.kind in "biufU" else plain(array.tolist(), within)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "__dict__") and not (isinstance(value, Collection) or callable(value)):
        value = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    if isinstance(value, Mapping):
        return {str(key): plain(item, within) for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [plain(item, within) for item in items]
    return getattr(value, "__name__", None) or str(value)


def columns(value: Any, name: str, into: dict[str, Any]) -> dict[str, Any]:
    """Plain data under flat names: {"a": {"b": 1}} has the column NAME/a/b."""
    if isinstance(value, dict):
        for key, item in value.items():
            columns(item, f"{name}/{key}", into)
    elif value is not None:
        while name in into:  # {"a/b": 1} is spelled as {"a": {"b": 1}} is.
            name += "'"
        into[name] = value
    return into
