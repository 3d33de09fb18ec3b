"""From one observation, and the memory of the earlier ones, to a vector of features."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from longrein.acting.graph import OBSERVATION, leaf_names, path_name
from longrein.policy.columns import Kind, choice_runs, kind_of
from longrein.policy.convolutions import with_quick_convolutions
from longrein.policy.custom import Custom
from longrein.policy.layers import CNN, GRU, Attention, Rng
from longrein.policy.normaliser import Scales
from longrein.policy.settings import ModelSettings
from longrein.spaces import Codec, Leaf, Sequence

Extras = dict[str, Array]


class Part(NamedTuple):
    """A leaf of the observation space, in a form that JAX can compare."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    """Of one entity, inside a sequence. For a sequence's count, its greatest length."""
    runs: tuple[tuple[int, int], ...]
    sequence: str | None
    """Inside a sequence, the name of its attention weights."""

    @staticmethod
    def of(name: str, leaf: Leaf) -> Part:
        kind, inside = kind_of(leaf), leaf.sequence is not None
        shape = (
            (leaf.space.max_length,) if isinstance(leaf.space, Sequence) else leaf.shape[inside:]
        )
        sequence = None if leaf.sequence is None else path_name("attention", leaf.sequence)
        return Part(name, kind, shape, choice_runs(leaf) if kind == "choices" else (), sequence)

    @property
    def size(self) -> int:
        return sum(count * size for count, size in self.runs) or math.prod(self.shape)

    def prepared(self, scales: Scales, x: Array) -> Array:
        """Boxes normalised, choices one-hot, and a count as which entities are present."""
        if self.kind == "count":
            return jnp.arange(self.shape[0]) < x
        if self.kind == "flags":
            return x.astype(jnp.float32)
        if self.kind != "choices":
            return scales[self.name](x)
        entities = x.shape[: self.sequence is not None]
        runs = lax.split(x.reshape(*entities, -1), [count for count, _ in self.runs], len(entities))
        hot = [run[..., None] == jnp.arange(size) for run, (_, size) in zip(runs, self.runs)]
        return joined([run.reshape(*entities, -1).astype(jnp.float32) for run in hot])

    def picture(self, scales: Scales, x: Array) -> Array:
        """An image, normalised, as [height, width, channels]."""
        x = x.transpose(1, 2, 0) if _channels_come_first(x.shape) else x
        return scales[self.name](x.reshape(_channels_last_shape(self.shape)))


class Encoder(eqx.Module):
    """It has no weights unless it has an image, a sequence, a memory or the user's module."""

    images: dict[str, CNN]
    sequences: dict[str, Attention]
    custom: Custom | None
    gru: GRU | None
    parts: tuple[Part, ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)
    """How many features it gives."""
    memory_size: int = eqx.field(static=True)
    """0 without a memory."""

    def __init__(self, codec: Codec, model: ModelSettings, rng: Rng) -> None:
        self.parts = parts = tuple(map(Part.of, leaf_names(OBSERVATION, codec), codec.leaves))
        self.images, self.sequences, self.custom = {}, {}, None
        if model.module:
            self.custom = Custom(
                model.module, codec, [_prepared_shape(p, parts) for p in parts], rng
            )
            size = self.custom.size
        else:
            size = 0
            for part in parts:
                if part.kind == "image":
                    self.images[part.name] = cnn = CNN(_channels_last_shape(part.shape), rng)
                    size += len(cnn.dense.bias)
                elif part.kind == "count":
                    size += 1
                elif part.sequence is None:
                    size += part.size
            for name in dict.fromkeys(part.sequence for part in parts if part.sequence):
                entity = sum(p.size for p in parts if p.sequence == name and p.kind != "count")
                self.sequences[name] = Attention(entity, size, rng)
            size += Attention.WIDTH * len(self.sequences)
        self.memory_size = model.memory_size if model.memory == "gru" else 0
        self.gru = GRU(size, self.memory_size, rng) if self.memory_size else None
        self.size = size + self.memory_size

    def __call__(
        self, scales: Scales, observation: list[Array], memory: Any
    ) -> tuple[Array, Any, Extras]:
        """The features, the next memory (None without one) and the named extras."""
        percept, extras = self.perceive(scales, observation)
        return *self.recall(percept, memory), extras

    def perceive(self, scales: Scales, observation: list[Array]) -> tuple[Array, Extras]:
        """The part of the work that needs no memory."""
        if self.custom:
            return self.custom([p.prepared(scales, x) for p, x in zip(self.parts, observation)])
        seen = [
            self.images[part.name](part.picture(scales, x)) if part.name in self.images else x
            for part, x in zip(self.parts, observation)
        ]
        return self._combine(scales, seen)

    def perceive_all(self, scales: Scales, observations: list[Array]) -> Array:
        """The same for a batch. With convolutions it is far quicker to train than a `vmap`."""
        if self.custom:

            def percepts(encoder: Encoder, scales: Scales, observations: list[Array]) -> Array:
                return jax.vmap(encoder.perceive, (None, 0))(scales, observations)[0]

            slow = self.custom.convolves and jax.default_backend() == "cpu"
            run = with_quick_convolutions(percepts) if slow else percepts
            return run(self, scales, observations)
        seen = [
            self.images[part.name].on_all(x, partial(part.picture, scales))
            if part.name in self.images
            else x
            for part, x in zip(self.parts, observations)
        ]
        return jax.vmap(self._combine, (None, 0))(scales, seen)[0]

    def _combine(self, scales: Scales, seen: list[Array]) -> tuple[Array, Extras]:
        """`seen` is the observation, with each image's features in its place."""
        features, present = [], {}
        entities: dict[str, list[Array]] = {name: [] for name in sorted(self.sequences)}
        for part, x in zip(self.parts, seen):
            x = x if part.kind == "image" else part.prepared(scales, x)
            if part.sequence is None:
                features.append(x.reshape(-1))
            elif part.kind == "count":
                present[part.sequence] = x
                features.append(jnp.log1p(x.sum(keepdims=True).astype(jnp.float32)) - 1)
            else:
                entities[part.sequence].append(x.reshape(len(x), -1))
        context, extras = joined(features), {}
        features = [context]
        for name, columns in entities.items():
            summary, extras[name] = self.sequences[name](joined(columns), present[name], context)
            features.append(summary)
        return joined(features), extras

    def recall(self, percept: Array, memory: Any) -> tuple[Array, Any]:
        if self.gru is None:
            return percept, None
        memory = self.gru(percept, memory)
        return jnp.concatenate([percept, memory]), memory

    def unroll(
        self, scales: Scales, observations: list[Array], memories: Any, fresh: Any, length: int
    ) -> tuple[Array, Any]:
        """Features and next memories for rows that form sequences of `length`, end to end.

        A sequence's first row, and any `fresh` one, starts from its stored memory. The others
        start from the row before, so that gradients flow back in time.
        """
        percepts = self.perceive_all(scales, observations)
        if self.gru is None:
            return percepts, None

        def advance(memory: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Any]:
            percept, stored, restart = row
            memory = jnp.where(restart[:, None], stored, memory)
            features, memory = jax.vmap(self.recall)(percept, memory)
            return memory, (features, memory)

        def by_time(x: Array) -> Array:
            return x.reshape(-1, length, *x.shape[1:]).swapaxes(0, 1)

        rows = (by_time(percepts), by_time(memories), by_time(fresh))
        _, results = lax.scan(advance, rows[1][0], rows)
        features, memories = (x.swapaxes(0, 1).reshape(len(percepts), -1) for x in results)
        return features, memories


def joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else jnp.concatenate(arrays, -1)


def _prepared_shape(part: Part, parts: tuple[Part, ...]) -> tuple[int, ...]:
    if part.kind == "count":
        return part.shape
    entities = [p.shape[0] for p in parts if p.kind == "count" and p.sequence == part.sequence]
    return (*entities, *((part.size,) if part.runs else part.shape))


def _channels_last_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[1:], shape[0]) if _channels_come_first(shape) else (*shape, 1)[:3]


def _channels_come_first(shape: tuple[int, ...]) -> bool:
    """A square picture shows where its channels are. Otherwise they are the shorter end."""
    if len(shape) != 3 or shape[0] == shape[1]:
        return False
    return shape[1] == shape[2] or shape[0] < shape[2]
