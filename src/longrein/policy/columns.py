"""Packed rows as the arrays that networks take, and what each leaf of a space is to a network."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from longrein.spaces import Box, Codec, Discrete, Leaf, MultiBinary, MultiDiscrete

Kind = Literal["numbers", "image", "flags", "choices", "count"]
Columns = list[NDArray[Any]]
FLOAT32_MAX = float(np.finfo(np.float32).max)


def kind_of(leaf: Leaf) -> Kind:
    if isinstance(leaf.space, Box):
        return "image" if leaf.sequence is None and _is_image(leaf.space) else "numbers"
    if isinstance(leaf.space, MultiBinary):
        return "flags"
    return "choices" if isinstance(leaf.space, Discrete | MultiDiscrete) else "count"


def start_of(leaf: Leaf) -> NDArray[np.int64]:
    """What a leaf's first choice is called. Networks number choices from 0."""
    return np.asarray(getattr(leaf.space, "start", 0), np.int64)


def choice_runs(leaf: Leaf) -> tuple[tuple[int, int], ...]:
    """A leaf's elements, as runs of (how many, choices for each). A run is handled as one array."""
    if isinstance(leaf.space, Discrete):
        return ((1, leaf.space.n),)
    assert isinstance(leaf.space, MultiDiscrete)
    sizes = np.ravel(leaf.space.nvec).tolist()
    return tuple((len(list(run)), size) for size, run in groupby(sizes))


def network_columns(codec: Codec, rows: Iterable[bytes]) -> Columns:
    return for_network(codec, codec.columns(rows))


def for_network(codec: Codec, columns: Columns) -> Columns:
    """Raw columns in types that JAX takes, with choices numbered from 0. Bytes stay bytes."""
    converted = []
    for leaf, column in zip(codec.leaves, columns):
        if kind_of(leaf) in ("choices", "count"):
            column = (column - start_of(leaf)).astype(np.int32)
        elif column.dtype == np.float64:
            column = column.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
        elif column.dtype.itemsize > 1:
            column = column.astype(np.float32, copy=False)
        converted.append(column)
    return converted


def _is_image(box: Box) -> bool:
    shape = box.shape or ()
    if len(shape) == 3:
        return min(shape[1], max(shape[0], shape[2])) >= 7
    # Without channels, only the type or the bounds tell a picture from a table.
    pixels = box.dtype in ("uint8", "bool") or (box.low == 0 and box.high in (1, 255))
    return len(shape) == 2 and min(shape) >= 16 and pixels
