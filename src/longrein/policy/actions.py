"""Any action space as a network sees it: some choices, and some numbers.

Choices are indices from 0, one for each discrete element and each binary flag. Numbers are the
elements of boxes, in units where the bounds are −1 and 1.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from longrein.policy.columns import Columns, choice_runs, kind_of
from longrein.policy.encoder import joined
from longrein.spaces import Box, Codec

ILLEGAL = -1e30
"""The logit of a masked choice."""
_NO_BOUND = 1e9


class Run(NamedTuple):
    """Neighbouring elements with equally many choices."""

    elements: int
    choices: int
    mask_start: int | None
    """None for flags, which cannot be masked."""


class Slot(NamedTuple):
    """A leaf of the action space. A box has a centre and a radius for each element."""

    shape: tuple[int, ...]
    centre: tuple[float, ...] = ()
    radius: tuple[float, ...] = ()


class ActionLayout(NamedTuple):
    runs: tuple[Run, ...]
    slots: tuple[Slot, ...]

    @staticmethod
    def of(codec: Codec) -> ActionLayout:
        runs, slots, mask_start = [], [], 0
        for leaf in codec.leaves:
            slots.append(_box_slot(leaf.space) if isinstance(leaf.space, Box) else Slot(leaf.shape))
            if kind_of(leaf) == "flags":
                runs.append(Run(math.prod(leaf.shape), 2, None))
            elif kind_of(leaf) == "choices":
                for elements, choices in choice_runs(leaf):
                    runs.append(Run(elements, choices, mask_start))
                    mask_start += elements * choices
        return ActionLayout(tuple(runs), tuple(slots))

    @property
    def logits(self) -> int:
        return sum(run.elements * run.choices for run in self.runs)

    @property
    def numbers(self) -> int:
        return sum(len(slot.centre) for slot in self.slots)

    def by_run(self, logits: Array, mask: Any = None) -> list[Array]:
        """Flat logits as [elements, choices] for each run (or [choices], for one element)."""
        tables = []
        for run, table in zip(self.runs, cut(logits, [r.elements * r.choices for r in self.runs])):
            if mask is not None and run.mask_start is not None:
                legal = mask[run.mask_start : run.mask_start + len(table)]
                table = jnp.where(legal, table, ILLEGAL)
            tables.append(table.reshape(run.elements, -1) if run.elements > 1 else table)
        return tables

    def leaves(self, choices: Any, numbers: Any) -> list[Array]:
        """One array for each leaf. Boxes are in their own units, but not yet clipped or rounded."""
        boxes = iter(cut(numbers, [len(slot.centre) for slot in self.slots if slot.centre]))
        others = iter(cut(choices, [math.prod(s.shape) for s in self.slots if not s.centre]))
        return [
            (
                next(boxes) * np.float32(slot.radius) + np.float32(slot.centre)  # type: ignore[arg-type]
                if slot.centre
                else next(others)
            ).reshape(slot.shape)
            for slot in self.slots
        ]

    def from_columns(self, columns: Columns) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The choices and numbers of actions, given as network columns."""
        rows = len(columns[0])
        choices, numbers = [np.zeros((rows, 0))], [np.zeros((rows, 0))]
        for slot, column in zip(self.slots, columns):
            flat = column.reshape(rows, -1)
            if slot.centre:
                numbers.append((flat - np.array(slot.centre)) / slot.radius)
            else:
                choices.append(flat)
        return np.hstack(choices).astype(np.int32), np.hstack(numbers).astype(np.float32)


def cut(x: Any, sizes: list[int]) -> list[Array]:
    return list(lax.split(x, sizes)) if len(sizes) > 1 else [x] * len(sizes)


def best(tables: list[Array]) -> Array:
    """The choices with the highest scores, given by run."""
    return joined([table.argmax(-1).reshape(-1) for table in tables])


def limits(box: Box) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The least and greatest values that both the bounds and the box's type allow."""
    low, high = box.bounds()
    if box.dtype.startswith("float"):
        most = float(np.finfo(box.dtype).max)
        return np.maximum(low, -most), np.minimum(high, most)
    info = np.iinfo(box.dtype) if box.dtype != "bool" else None
    least, most = (info.min, min(info.max, 2**63 - 1024)) if info else (0, 1)
    return np.ceil(np.maximum(low, least)), np.floor(np.minimum(high, most))


def _box_slot(box: Box) -> Slot:
    """An element without two real bounds keeps its units, and starts inside any bound it has."""
    low, high = (np.ravel(limit) for limit in limits(box))
    margin = 0.0 if box.dtype.startswith("float") else 0.5
    given_low, given_high = (np.ravel(bound) for bound in box.bounds())
    bounded = (np.abs(given_low) < _NO_BOUND) & (np.abs(given_high) < _NO_BOUND)
    bounded |= (box.dtype == "bool") | (high / 2 - low / 2 < 1)
    centre = np.where(bounded, low / 2 + high / 2, np.clip(0, low + 1, high - 1))
    radius = np.where(bounded, high / 2 - low / 2 + margin, 1.0)
    radius = np.where(radius > 0, radius, 1.0)
    return Slot(box.shape or (), tuple(centre.tolist()), tuple(radius.tolist()))
