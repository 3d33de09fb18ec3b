"""A policy that takes random legal actions, and needs no network."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.interface import Arrays
from longrein.errors import CallRefused
from longrein.spaces import Box, Discrete, MultiDiscrete


class RandomActor:
    """Stands where an Actor would."""

    graph, version, keep_outputs = b"", 0, False

    def __init__(self, role: Role, rng: np.random.Generator) -> None:
        self.role, self._rng = role, rng
        self.weights: Arrays = {}

    def choose(self, steps: list[Step], greedy: bool = False, rngs: Any = None) -> None:
        actions, count = self.role.actions, len(steps)
        everything = b"\1" * self.role.masks.size
        masks = np.frombuffer(b"".join([step.mask or everything for step in steps]), np.uint8)
        # The legal choice with the highest draw wins.
        draws = (self._rng.random(masks.size) + masks).reshape(count, -1 if masks.size else 0)
        table = np.zeros(count, actions.dtype)
        for leaf, column in zip(actions.leaves, actions.split(table)):
            space = leaf.space
            if isinstance(space, Discrete | MultiDiscrete):
                sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
                *parts, draws = np.split(draws, np.cumsum(sizes), axis=1)
                chosen = np.stack([part.argmax(1) for part in parts], 1)
                column[...] = chosen.reshape(column.shape) + np.asarray(space.start)
            elif isinstance(space, Box):
                column[...] = self._within(space, column.shape)
            else:
                column[...] = self._rng.integers(2, size=column.shape)
        for index, step in enumerate(steps):
            step.action = table[index : index + 1].tobytes()

    def remember(self, steps: list[Step]) -> None:
        """There is no memory to advance."""

    def check(self, step: Step) -> None:
        raise CallRefused("a check chooses the actions itself, so no client can run its policy")

    def _within(self, space: Box, shape: tuple[int, ...]) -> NDArray[Any]:
        """Evenly between narrow bounds. Otherwise near 0, where a new policy would act."""
        low, high = space.bounds()
        dtype = np.dtype(space.dtype)
        if dtype.kind != "f":
            least, most = (
                (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind != "b" else (0, 1)
            )
            low, high = np.maximum(np.ceil(low), least), np.minimum(np.floor(high), most)
        wide = high / 2 - low / 2 > 1e9
        centre = np.clip(0, low, high)
        low = np.where(wide, np.maximum(low, centre - 1), low)
        high = np.where(wide, np.minimum(high, centre + 1), high)
        if dtype.kind == "f":
            return self._rng.uniform(low, high, shape)
        return np.minimum(np.floor(self._rng.uniform(low, high + 1, shape)), high)
