"""Adam on all of a network's weights as one vector, which is far fewer operations to run."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from longrein.policy.arrays import Tree

_ADAM = optax.scale_by_adam(eps=1e-5)


def new_adam(network: Any) -> Any:
    zeros = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(network)), np.float32)
    return optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros)


def adam_step(
    weights: Array, gradient: Array, adam: Any, lr: Array, max_norm: Array
) -> tuple[Array, Any]:
    """The weights are as `jax.flatten_util.ravel_pytree` gives them."""
    gradient *= jnp.minimum(1.0, max_norm / (jnp.sqrt(jnp.square(gradient).sum()) + 1e-12))
    direction, adam = _ADAM.update(gradient, adam)
    return weights - lr * direction, adam


def ravelled(tree: Any) -> Any:
    """`ravel_pytree`'s vector, on the host."""
    return np.concatenate(jax.tree.leaves(tree), axis=None)


def unravelled(weights: Any, like: Tree) -> Tree:
    """The inverse of `ravel_pytree`, on the host, where it has nothing to compile."""
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(np.asarray(weights), np.cumsum([leaf.size for leaf in leaves[:-1]]))
    tree: Tree = jax.tree.unflatten(structure, [p.reshape(x.shape) for p, x in zip(parts, leaves)])
    return tree


def all_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
