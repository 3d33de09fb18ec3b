"""Find observations outside the bounds of their boxes, which training does not look for."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from longrein.acting.roster import Role
from longrein.spaces import Box, Sequence


def violations(role: Role, rows: list[bytes]) -> Iterator[tuple[str, str]]:
    """For each part of the observation that leaves its bounds: its name, and the first case."""
    codec = role.observations
    counts = {}
    for leaf, column in zip(codec.leaves, codec.columns(rows)):
        if isinstance(leaf.space, Sequence):
            counts[leaf.sequence] = column
        if not isinstance(leaf.space, Box):
            continue
        if leaf.sequence is not None:  # Without the padding.
            column = column[np.arange(leaf.shape[0]) < counts[leaf.sequence][:, None]]
        low, high = leaf.space.bounds()
        outside = (column < low) | (column > high)
        if outside.any():
            row, *rest = (int(i) for i in np.unravel_index(np.argmax(outside), outside.shape))
            at = tuple(rest)
            where = f" at index {rest}" if rest else ""
            yield (
                "observation" + "".join(f"[{key!r}]" for key in leaf.path),
                f"{float(column[row][at]):.7g}{where} is outside its bounds, "
                f"{low[at]:.7g} to {high[at]:.7g}",
            )
