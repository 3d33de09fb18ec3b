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
    """A critic's output times `unit` plus `offset` is a return, so rewards can be of any size."""

    offset: Any
    std: Any
    steps: Any
    """How many steps the deviation rests on."""

    @staticmethod
    def new() -> ReturnScale:
        return ReturnScale(*np.zeros(3, np.float32))

    def fitted(self, mean: Array, std: Array, steps: Array, mean_output: Array) -> ReturnScale:
        """After returns with these moments. The offset makes the critic right on average."""
        share = steps / (self.steps + steps)
        std = jnp.hypot(jnp.sqrt(1 - share) * self.std, jnp.sqrt(share) * std)
        std = jnp.maximum(std, 1e-4 * jnp.abs(mean))
        scale = ReturnScale(mean, std, self.steps + steps)
        return scale._replace(offset=mean - scale.unit * mean_output)

    @property
    def unit(self) -> Any:
        return self.std + 1e-20

    def raw(self, output: Array) -> Any:
        return output * self.unit + self.offset

    def scaled(self, value: Array) -> Any:
        return (value - self.offset) / self.unit
