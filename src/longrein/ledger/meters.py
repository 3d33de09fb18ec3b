"""Reduce a metric's values as they come, in constant memory for all but histograms."""

from __future__ import annotations

from typing import Any

Reading = tuple[str, Any, str]
"""A metric's name, a value and the reducer."""


class Meters:
    """The metrics of one episode, or of one life."""

    __slots__ = ("_counts", "_histograms", "_values")

    def __init__(self) -> None:
        self._values: dict[str, float] = {}
        self._counts: dict[str, int] = {}
        self._histograms: dict[str, list[float]] = {}

    def add(self, readings: list[Reading]) -> None:
        values, counts = self._values, self._counts
        for name, value, reducer in readings:
            if reducer == "mean":
                values[name] = values.get(name, 0.0) + value
                counts[name] = counts.get(name, 0) + 1
            elif reducer == "hist":
                self._histograms.setdefault(name, []).extend(value)
            elif reducer == "last" or name not in values:
                values[name] = value
            elif reducer == "sum":
                values[name] += value
            else:
                values[name] = (min if reducer == "min" else max)(values[name], value)

    def values(self) -> dict[str, float]:
        return {name: value / self._counts.get(name, 1) for name, value in self._values.items()}

    def histograms(self) -> dict[str, list[float]]:
        return {name: list(values) for name, values in self._histograms.items()}
