"""The user's own Equinox module, as the first part of a network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from longrein.errors import SettingsError
from longrein.policy.convolutions import convolves
from longrein.policy.layers import Rng
from longrein.spaces import Codec, Dict, Sequence, Space, Tuple


class Entities(NamedTuple):
    """A sequence as a module sees it: padded to its `max_length` along the first axis."""

    present: Any
    items: Any


class _Fixed(NamedTuple):
    """An array of integers in the module. It is not trained, and JAX can compare it."""

    data: bytes
    dtype: str
    shape: tuple[int, ...]


class Custom(eqx.Module):
    weights: Any
    """The module, with None in place of all but its floating-point arrays."""
    rest: tuple[Any, ...] = eqx.field(static=True)
    rest_structure: Any = eqx.field(static=True)
    observation_structure: Any = eqx.field(static=True)
    size: int = eqx.field(static=True)
    convolves: bool = eqx.field(static=True)

    def __init__(self, name: str, codec: Codec, shapes: list[tuple[int, ...]], rng: Rng) -> None:
        from longrein.loading import load_object

        build = load_object(name)
        self.observation_structure = jax.tree.structure(_nested(codec.space))
        example = [
            np.zeros(shape, bool if isinstance(leaf.space, Sequence) else np.float32)
            for leaf, shape in zip(codec.leaves, shapes)
        ]
        try:
            module = build(
                self.observation_structure.unflatten(example),
                key=jax.random.key(rng.integers(2**31)),
            )
            weights, rest = eqx.partition(eqx.nn.inference_mode(module), eqx.is_inexact_array)
            self.weights = jax.tree.map(lambda x: np.asarray(x, np.float32), weights)
            leaves, self.rest_structure = jax.tree.flatten(rest)
            self.rest = tuple(
                _Fixed(x.tobytes(), x.dtype.str, x.shape) if eqx.is_array(x) else x for x in leaves
            )
            hash(self.rest)
            traced = jax.make_jaxpr(lambda x: self(x)[0])(example)
            self.size, self.convolves = traced.out_avals[0].size, convolves(traced)
        except Exception as error:
            raise SettingsError(
                f"model.module: {name} failed when built as Name(example_observation, key=key) "
                f"and called on one observation: {type(error).__name__}: {error}"
            ) from error

    def __call__(self, prepared: list[Array]) -> tuple[Array, dict[str, Array]]:
        rest = [
            jnp.asarray(np.frombuffer(x.data, x.dtype).reshape(x.shape))
            if isinstance(x, _Fixed)
            else x
            for x in self.rest
        ]
        weights = jax.tree.map(jnp.asarray, self.weights)
        module = eqx.combine(weights, self.rest_structure.unflatten(rest))
        result = module(self.observation_structure.unflatten(prepared))
        features, extras = result if isinstance(result, tuple) else (result, {})
        if not isinstance(extras, Mapping) or not eqx.is_array(features):
            raise TypeError("expected it to return features, or (features, {name: array})")
        named = {str(name): jnp.asarray(extra) for name, extra in extras.items()}
        return features.reshape(-1).astype(jnp.float32), named


def _nested(space: Space) -> Any:
    """The space's structure. JAX orders its leaves as the codec does."""
    if isinstance(space, Dict):
        return {key: _nested(part) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_nested(part) for part in space.spaces)
    return Entities(0, _nested(space.space)) if isinstance(space, Sequence) else 0
