"""Checks on the plain values in a call: numbers, names, infos, metrics and media."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.acting.limits import Limits
from longrein.errors import CallRefused
from longrein.spaces.codec import as_numbers, refusal, shown

REDUCERS = ("mean", "sum", "min", "max", "last", "hist")
_IMMUTABLE = frozenset({float, int, bool, str, np.float32, np.float64, np.int64, np.bool_})
LARGEST = float(np.finfo(np.float32).max)  # The learner and TensorBoard hold float32.


def as_number(value: Any, name: str) -> float:
    if type(value) is not float:
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            try:
                value = value.__float__()  # A tensor's or a Decimal's. Unlike float(), never text.
            except (AttributeError, TypeError, ValueError, RuntimeError):
                raise refusal(name, "a number", shown(value)) from None
    if not -LARGEST <= value <= LARGEST:
        raise refusal(name, "a finite number", "NaN" if value != value else shown(value))
    return float(value)


def as_flag(value: Any, name: str) -> bool:
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise refusal(name, "true or false", shown(value))


def as_name(value: Any, name: str, limits: Limits) -> str:
    """An id or a name as text. Integers are common ids, so they count as their digits."""
    if not isinstance(value, str | numbers.Integral) or isinstance(value, bool) or value == "":
        raise refusal(name, "text or an integer", shown(value))
    text = str.__str__(value) if isinstance(value, str) else str(int(value))
    limits.enforce("name_length", len(text), f"the length of {name}")
    if not text.isascii() and text.encode(errors="replace").decode() != text:
        raise refusal(name, "valid Unicode", ascii(text))
    return text


def as_info(info: Any, limits: Limits) -> dict[str, Any]:
    """A copy, since simulators reuse their dicts and arrays."""
    if type(info) is dict and _IMMUTABLE.issuperset(map(type, info.values())):
        return info.copy()
    if not isinstance(info, Mapping):
        raise refusal("info", "a dict", shown(info))
    copied: dict[str, Any] = _snapshot(info, 1, limits)
    return copied


def _snapshot(value: Any, depth: int, limits: Limits) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping | list | tuple):
        limits.enforce("nesting", depth, "the nesting of info")
        if isinstance(value, Mapping):
            return {key: _snapshot(item, depth + 1, limits) for key, item in value.items()}
        return [_snapshot(item, depth + 1, limits) for item in value]
    return value


def as_medium(name: str, array: Any, limits: Limits) -> NDArray[Any]:
    checked = as_numbers(array, f"media {name!r}", "an array of numbers")
    if not checked.size:
        raise refusal(f"media {name!r}", "at least one number", f"shape {checked.shape}")
    limits.enforce("media_bytes", checked.nbytes, f"the size of media {name!r}")
    return checked.copy()


class MetricNames:
    """Remembers each metric's reducer, since values reduced in two ways cannot be compared."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._names: set[str] = set()
        self._reducers: dict[str, str] = {}

    def check(self, name: Any, value: Any, reducer: Any) -> tuple[str, Any]:
        """The name and the value: a float or, for a histogram, a list of floats."""
        known = self._reducers.get(name) if type(name) is str else None
        if known == reducer != "hist" and known and type(value) is float and abs(value) <= LARGEST:
            return name, value
        if reducer not in REDUCERS:
            raise refusal(f"metric {name!r}", f"reduce to be one of {REDUCERS}", shown(reducer))
        name, value = self.check_reduced(name, value, reducer == "hist")
        if (known := self._reducers.setdefault(name, reducer)) != reducer:
            change = f"its reducer is {known!r} and cannot change to {reducer!r}"
            raise CallRefused(f"metric {name!r}: {change}")
        return name, value

    def check_reduced(self, name: Any, value: Any, histogram: bool) -> tuple[str, Any]:
        """The same for an episode's final value, which needs no reducer."""
        name = as_name(name, "a metric's name", self._limits)
        label = f"metric {name!r}"
        if histogram:
            values = as_numbers(value, label, "numbers").ravel().tolist()
            value = [as_number(item, label) for item in values]
        else:
            value = as_number(value, label)
        if name not in self._names:
            self._limits.enforce("metric_names", len(self._names) + 1, f"{label}: metric names")
            self._names.add(name)
        return name, value
