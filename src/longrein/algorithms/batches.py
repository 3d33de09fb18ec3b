"""Steps as arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.acting.step import Step


def floats(values: Iterable[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32)


def masks_of(rows: list[bytes | None], size: int) -> NDArray[np.bool_] | None:
    """None where the action space has nothing to mask."""
    return _table(rows, b"\1" * size, np.bool_)


def vectors_of(rows: list[bytes | None], size: int) -> NDArray[np.float32] | None:
    """Memories or draws, with zeros for a missing one. None if they have no size."""
    return _table(rows, bytes(4 * size), np.float32)


def discounts_of(steps: list[Step], gamma: float, time_unit: float) -> NDArray[np.float32]:
    """What each step's successor is worth: gamma ** (elapsed / time_unit), or 0 if terminated."""
    units = np.array([1.0 if s.elapsed is None else s.elapsed / time_unit for s in steps])
    return floats(np.where([step.terminated for step in steps], 0.0, gamma**units))


def by_life(steps: list[Step]) -> tuple[list[Step], NDArray[np.bool_]]:
    """The steps with each life's together and in order, and whether each follows the one before."""
    lives, indices = np.array([s.life for s in steps]), np.array([s.index for s in steps])
    order = np.lexsort((indices, lives))
    follows = np.zeros(len(steps), bool)
    follows[1:] = (np.diff(lives[order]) == 0) & (np.diff(indices[order]) == 1)
    return [steps[at] for at in order.tolist()], follows


def shuffled_minibatches(
    rng: np.random.Generator, rows: int, width: int, length: int, passes: int = 1
) -> NDArray[np.int32]:
    """Passes over `rows` rows, end to end, as [minibatches, width], with −1 for padding.

    Rows stay together in sequences of `length`, which are dealt out evenly.
    """
    sequences, places = -(-rows // length), width // length
    minibatches = -(-sequences // places)
    dealt = np.tile(np.arange(minibatches * places), (passes, 1))
    rng.permuted(dealt[:, :sequences], axis=1, out=dealt[:, :sequences])
    starts = dealt.reshape(passes, places, minibatches, 1).swapaxes(1, 2) * length
    order = starts + np.arange(length)
    return np.where(order < rows, order, -1).reshape(-1, width).astype(np.int32)


def _table(rows: list[bytes | None], default: bytes, dtype: Any) -> NDArray[Any] | None:
    if not default:
        return None
    return np.frombuffer(b"".join([row or default for row in rows]), dtype).reshape(len(rows), -1)
