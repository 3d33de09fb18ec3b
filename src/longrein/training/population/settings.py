"""The `[population]` table."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

from longrein.training.population.scheduler import Range

Count = Annotated[int, msgspec.Meta(ge=1)]
Factor = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class PopulationSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Several trials at once, each with its own folder and hyperparameters."""

    size: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    """How many trials."""
    scheduler: Literal["none", "pbt"] = "none"
    """With "none" the trials are independent. With "pbt" the worst copy the best, and mutate."""
    metric: str | None = None
    """The result key that ranks trials, averaged over the interval. Unset, episode_reward_mean."""
    mode: Literal["max", "min"] = "max"
    """Whether a high or a low metric is good."""
    interval_steps: Count = 10_000
    """Each trial's steps between two comparisons."""
    min_episodes: Count = 5
    """An interval is drawn out until every trial has finished this many episodes in it."""
    search: dict[str, Range] = {}
    """Each setting to vary, such as "algorithm.lr" or "parameters.NAME", and its range."""
    quantile: Annotated[float, msgspec.Meta(gt=0, le=0.5)] = 0.25
    """The share of trials at the bottom that copy the same share at the top."""
    resample_probability: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.25
    """The chance that a copied value is drawn afresh instead of scaled."""
    factors: Annotated[list[Factor], msgspec.Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: [0.8, 1.2]
    )
    """What a copied value may be multiplied by."""
    workers: Count | None = None
    """Processes that share in-process trials. Unset, one a core; but just this process when
    callbacks are given as Python objects, so that what they collect stays within reach."""

    @property
    def ranked_by(self) -> str:
        return self.metric or "episode_reward_mean"
