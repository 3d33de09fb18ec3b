"""Advantages, and the running scale of returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def advantages(
    reward_t: Array, discount_t: Array, trace_t: Array, value_t: Array, value_tp1: Array
) -> Array:
    """Generalised advantage estimation (Schulman et al. 2016).

        δₜ = rₜ + γₜ V(sₜ₊₁) − V(sₜ)        Aₜ = δₜ + γₜ λₜ Aₜ₊₁

    The discount γₜ is 0 where a life terminated. The trace λₜ is 0 where the next row is not the
    next step of the same life, so that such a step bootstraps from V(sₜ₊₁) alone.
    """

    def back(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = row[0] + row[1] * later
        return advantage, advantage

    delta_t = reward_t + discount_t * value_tp1 - value_t
    return lax.scan(back, jnp.zeros(()), (delta_t, discount_t * trace_t), reverse=True)[1]


def mean_and_std(x: Array, weight: Array) -> tuple[Array, Array]:
    """Along the last axis, with weights that add up to 1. No square overflows."""
    mean = x @ weight
    deviation = jnp.abs(x - mean[..., None])
    unit = deviation @ weight + 1e-30
    return mean, unit * jnp.sqrt(jnp.square(deviation / unit[..., None]) @ weight)


class ReturnScale(NamedTuple):
    """A critic predicts returns in these units, so the size of rewards does not matter."""

    mean: Any
    std: Any
    weight: Any
    """How many steps the figures rest on."""

    @staticmethod
    def new() -> ReturnScale:
        return ReturnScale(*np.zeros(3, np.float32))

    def merged(self, mean: Array, std: Array, weight: Array) -> ReturnScale:
        total = self.weight + weight
        share, gap = weight / total, mean - self.mean
        kept = jnp.sqrt(1 - share) * jnp.hypot(self.std, jnp.sqrt(share) * gap)
        return ReturnScale(self.mean + share * gap, jnp.hypot(kept, jnp.sqrt(share) * std), total)

    @property
    def unit(self) -> Array:
        return jnp.maximum(self.std, 1e-4 * jnp.abs(self.mean) + 1e-20)

    def raw(self, x: Array) -> Array:
        value: Array = x * self.unit + self.mean
        return value

    def scaled(self, x: Array) -> Array:
        value: Array = (x - self.mean) / self.unit
        return value
