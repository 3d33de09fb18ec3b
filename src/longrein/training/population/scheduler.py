"""Population Based Training's exploit and explore, as pure functions of scores and values."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

Values = dict[str, Any]


class Range(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Where one value may lie. Give exactly one of the four."""

    uniform: tuple[float, float] | None = None
    """A number from low to high."""
    log_uniform: tuple[float, float] | None = None
    """A number from low to high, with each order of magnitude as likely."""
    integer: tuple[int, int] | None = None
    """A whole number from low to high, both included."""
    choice: Annotated[list[Any], msgspec.Meta(min_length=1)] | None = None
    """One of these. A mutation moves to a neighbour, so list them in order."""

    def __post_init__(self) -> None:
        if sum(kind is not None for kind in msgspec.structs.astuple(self)) != 1:
            raise ValueError("give exactly one of uniform, log_uniform, integer and choice")
        if self.choice is None:
            low, high = self.extremes()
            if not (math.isfinite(low) and math.isfinite(high) and low <= high):
                raise ValueError(f"expected [low, high], both finite, got [{low}, {high}]")
            if self.log_uniform and low <= 0:
                raise ValueError(f"log_uniform needs a low end above 0, got {low}")

    def extremes(self) -> Sequence[Any]:
        """Both ends, or every choice."""
        return self.uniform or self.log_uniform or self.integer or self.choice or ()

    def sample(self, rng: random.Random) -> Any:
        if self.choice:
            return rng.choice(self.choice)
        if self.integer:
            return rng.randint(*self.integer)
        low, high = self.extremes()
        if self.log_uniform:
            return self._clamp(math.exp(rng.uniform(math.log(low), math.log(high))))
        return rng.uniform(low, high)

    def can_scale(self, value: Any) -> bool:
        """Not always, since a resumed run may search other keys and choices."""
        return value in self.choice if self.choice else isinstance(value, int | float)

    def scale(self, value: Any, factor: float, from_one: bool = False) -> Any:
        """Multiply a value, or with `from_one` its distance from 1. A choice moves one place."""
        direction = (factor > 1) - (factor < 1)
        if self.choice:
            place = self.choice.index(value) + direction
            return self.choice[min(max(place, 0), len(self.choice) - 1)]
        if self.integer:
            scaled = round(value * factor)
            return self._clamp(scaled if scaled != value else value + direction)
        return self._clamp(1 - (1 - value) * factor if from_one else value * factor)

    def _clamp(self, value: Any) -> Any:
        low, high = self.extremes()
        return min(max(value, low), high)


class Exploit(NamedTuple):
    target: int
    donor: int
    values: Values


class Pbt(NamedTuple):
    search: Mapping[str, Range]
    maximise: bool = True
    quantile: float = 0.25
    resample_probability: float = 0.25
    factors: Sequence[float] = (0.8, 1.2)
    from_one: frozenset[str] = frozenset()
    """The values that matter by how near to 1 they are."""

    def exploits(
        self, scores: Mapping[int, float], values: Mapping[int, Values], rng: random.Random
    ) -> list[Exploit]:
        """Who copies whom. One whose score is not finite always copies, and is never copied."""
        ranked = rank(scores, self.maximise)
        broken = [member for member in scores if member not in ranked]
        count = min(math.ceil(len(scores) * self.quantile), len(scores) // 2)
        targets = [*ranked, *broken][len(scores) - max(count, len(broken)) :]
        donors = [rng.choice(ranked[:count]) for _ in targets] if ranked else []
        return [Exploit(t, d, self.explore(values[d], rng)) for t, d in zip(targets, donors)]

    def explore(self, values: Values, rng: random.Random) -> Values:
        return {
            key: span.sample(rng)
            if rng.random() < self.resample_probability or not span.can_scale(values.get(key))
            else span.scale(values[key], rng.choice(self.factors), key in self.from_one)
            for key, span in self.search.items()
        }


def rank(scores: Mapping[int, float], maximise: bool) -> list[int]:
    """Those with a finite score, the best first."""
    sound = [member for member, score in scores.items() if math.isfinite(score)]
    return sorted(sound, key=scores.__getitem__, reverse=maximise)
