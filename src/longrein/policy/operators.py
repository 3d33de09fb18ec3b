"""Functions that become one ONNX node each. The translator knows them by their names."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array


@jax.jit
def last_axis_log_softmax(logits: Array) -> Array:
    return jax.nn.log_softmax(logits)


@jax.jit
def last_axis_pick(values: Array, index: Array) -> Array:
    """`values` at `index`, whose last axis has length 1. A sum differentiates quickly."""
    chosen = jnp.arange(values.shape[-1]) == index
    return jnp.where(chosen, values, 0.0).sum(-1, keepdims=True)
