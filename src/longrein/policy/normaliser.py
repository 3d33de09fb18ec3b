"""Running means and deviations of observations."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from longrein.acting.graph import OBSERVATION, leaf_names
from longrein.policy.columns import Columns, kind_of
from longrein.spaces import Codec

LIMIT = 10.0
"""Normalised values are held within this many deviations."""
_IMAGES_SAMPLED = 16
_ADOPTED_COUNT = 1e5


class Scale(NamedTuple):
    """What a network needs of the moments."""

    mean: Any
    inverse_std: Any

    def __call__(self, x: Array) -> Array:
        return lax.clamp(-LIMIT, (x.astype(jnp.float32) - self.mean) * self.inverse_std, LIMIT)


class Moments(NamedTuple):
    """Kept on the host in float64, where the square of any float32 is finite."""

    count: Any
    mean: Any
    variance: Any

    def merged(self, rows: Any) -> Moments:
        if not len(rows):
            return self
        mean = rows.mean(0, np.float64)
        deviations = rows - mean
        variance = np.einsum("i...,i...->...", deviations, deviations) / len(rows)
        count = self.count + len(rows)
        share, gap = len(rows) / count, mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * variance
        return Moments(*map(np.asarray, (count, self.mean + share * gap, variance)))

    def scale(self) -> Scale:
        # Below float32's resolution a feature is constant: its deviation is only rounding.
        std, size = np.sqrt(self.variance), np.abs(self.mean)
        std = np.where(std > 1e-7 * size + 1e-30, std, np.maximum(size, 1.0))
        inverse_std = np.maximum(1 / std, 1e-37)
        return Scale(np.asarray(self.mean, np.float32), np.asarray(inverse_std, np.float32))


Normaliser = dict[str, Moments]
Scales = dict[str, Scale]
"""Both have an entry for each box in a space."""


def new_normaliser(codec: Codec) -> Normaliser:
    """Moments for each feature, but one for a whole image, and one set for all entities."""
    normaliser = {}
    for name, leaf in zip(leaf_names(OBSERVATION, codec), codec.leaves):
        if kind_of(leaf) in ("numbers", "image"):
            shape = leaf.shape[leaf.sequence is not None :] if kind_of(leaf) == "numbers" else ()
            normaliser[name] = Moments(np.zeros(()), np.zeros(shape), np.ones(shape))
    return normaliser


def observed(normaliser: Normaliser, codec: Codec, columns: Columns) -> Normaliser:
    """A new normaliser that has also seen these network columns."""
    updated, counts = {}, np.zeros(0)
    for name, leaf, column in zip(leaf_names(OBSERVATION, codec), codec.leaves, columns):
        if kind_of(leaf) == "count":
            counts = column
        elif kind_of(leaf) == "image":
            sample = column[:: max(1, len(column) // _IMAGES_SAMPLED)]
            updated[name] = normaliser[name].merged(sample.reshape(-1))
        elif kind_of(leaf) == "numbers":
            if leaf.sequence is not None:
                column = column[np.arange(leaf.shape[0]) < counts[:, None]]
            updated[name] = normaliser[name].merged(column)
    return updated


def scales_of(normaliser: Normaliser) -> Scales:
    return {name: moments.scale() for name, moments in normaliser.items()}


def adopted(scales: Scales) -> Normaliser:
    """Moments that give these scales, and weigh enough that the first batches barely move them."""
    return {
        name: Moments(
            np.asarray(_ADOPTED_COUNT * (1 if np.ndim(mean) else 1e3)),
            np.asarray(mean, np.float64),
            np.asarray(np.asarray(inverse_std, np.float64) ** -2),
        )
        for name, (mean, inverse_std) in scales.items()
    }
