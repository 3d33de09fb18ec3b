"""A row of the table: what is compared with what, and how its samples become a verdict."""

import math
import statistics
from typing import NamedTuple

from harness.jobs import Job

UNITS = {
    "rate": "steps/s",
    "seconds": "s",
    "steps": "steps",
    "megabytes": "MB",
    "median_us": "µs",
    "p99_us": "µs",
    "dropped_percent": "%",
}

Samples = dict[str, list[float | None]]
"""By contender's name. None stands for a run that gave no result."""


class Fixed(NamedTuple):
    """A figure to compare with that needs no measuring."""

    name: str
    value: float


class Row(NamedTuple):
    name: str
    title: str
    figure: str
    """A key of UNITS. More is better for a rate, and less for the others."""
    ours: Job
    rivals: list[Job] | Fixed
    at_least: float | None = None
    """The target: this many times better than the best rival."""
    within: float | None = None
    """Or: at most this many times the best rival's figure."""
    limit: Job | None = None
    """Shown beside the others, and not compared with."""

    def jobs(self) -> list[Job]:
        rivals = [] if isinstance(self.rivals, Fixed) else self.rivals
        return [self.ours, *rivals, *([self.limit] if self.limit else [])]

    def median(self, values: list[float | None]) -> float | None:
        """A run without a result counts as the worst."""
        worst = -math.inf if self.figure == "rate" else math.inf
        middle = statistics.median([worst if v is None else v for v in values] or [worst])
        return middle if math.isfinite(middle) else None

    def best_rival(self, samples: Samples) -> Fixed | None:
        if isinstance(self.rivals, Fixed):
            return self.rivals
        names = [job.contender.name for job in self.rivals]
        medians = [Fixed(name, self.median(samples.get(name, []))) for name in names]
        best = max if self.figure == "rate" else min
        return best(
            (m for m in medians if m.value is not None), key=lambda m: m.value, default=None
        )

    def ratio(self, samples: Samples) -> float | None:
        """In the direction that the target is stated in."""
        ours, rival = self.median(samples[self.ours.contender.name]), self.best_rival(samples)
        if ours is None or rival is None:
            return None
        return ours / rival.value if self.figure == "rate" or self.within else rival.value / ours

    def is_met(self, ratio: float) -> bool:
        return ratio <= self.within if self.within else ratio >= self.at_least
