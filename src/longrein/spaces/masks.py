"""Action masks: one byte for each discrete choice of an action space, 1 where it is legal."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from longrein.errors import CallRefused
from longrein.spaces.codec import Codec, as_numbers, refusal, shown
from longrein.spaces.describe import Dict, Discrete, MultiDiscrete, Space, Tuple


class MaskCodec:
    """Checks masks for the actions that `actions` packs.

    The flat layout follows the leaves: n bytes for a Discrete, then n for each element of a
    MultiDiscrete. Boxes and multi-binary parts take none.
    """

    def __init__(self, actions: Codec) -> None:
        self._actions = actions
        sizes = _choice_counts(actions.space)
        self.size = sum(sizes)
        self._spans = [(end - size, end) for size, end in zip(sizes, accumulate(sizes))]

    def pack(self, mask: Any, name: str, final: bool = False) -> bytes | None:
        """A flat mask, or one nested like the action space with None for an unmasked part.

        A `final` mask, from an ending, may leave no action legal, and then counts as no mask.
        """
        if not self.size:
            raise CallRefused(f"{name}: this action space has no discrete choices to mask")
        row = mask if type(mask) is bytes else _flatten(self._actions.space, mask, name)
        if len(row) != self.size or row.strip(b"\0\1"):
            raise refusal(name, f"{self.size} values of 0 or 1", shown(list(row[:9])))
        for start, end in self._spans:
            if row.find(1, start, end) < 0:
                if final:
                    return None
                raise refusal(
                    name, "at least one legal action", f"only 0s from {start} to {end - 1}"
                )
        return row

    def allows(self, mask: bytes, action: bytes) -> bool:
        chosen: list[int] = []
        for leaf, column in zip(self._actions.leaves, self._actions.columns([action])):
            if isinstance(leaf.space, Discrete | MultiDiscrete):
                chosen += np.ravel(column[0] - np.asarray(leaf.space.start)).tolist()
        return all(mask[start + index] for (start, _), index in zip(self._spans, chosen))


def _choice_counts(space: Space) -> list[int]:
    if isinstance(space, Discrete):
        return [space.n]
    if isinstance(space, MultiDiscrete):
        return [int(size) for size in np.ravel(space.nvec)]
    if isinstance(space, Dict | Tuple):
        parts = space.spaces.values() if isinstance(space, Dict) else space.spaces
        return [size for part in parts for size in _choice_counts(part)]
    return []


def _flatten(space: Space, mask: Any, name: str) -> bytes:
    size = sum(_choice_counts(space))
    if mask is None:
        return b"\1" * size
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        if not mask.keys() <= space.spaces.keys():
            raise refusal(name, f"keys among {list(space.spaces)}", shown(list(mask)))
        parts = [(key, part, mask.get(key)) for key, part in space.spaces.items()]
        return b"".join(_flatten(part, given, f"{name}[{key!r}]") for key, part, given in parts)
    if isinstance(space, Tuple | MultiDiscrete) and _is_nested(mask):
        spaces = space.spaces if isinstance(space, Tuple) else _elements(space)
        if len(mask) != len(spaces):
            raise refusal(name, f"a mask for each of {len(spaces)} parts", str(len(mask)))
        return b"".join(_flatten(part, mask[i], f"{name}[{i}]") for i, part in enumerate(spaces))
    array = as_numbers(mask, name, f"{size} values of 0 or 1")
    if array.shape != (size,):
        raise refusal(name, f"shape ({size},)", f"shape {array.shape}")
    legal = array == 1
    if not (legal == array).all():
        raise refusal(name, "only 0 (illegal) and 1 (legal)", str(array[legal != array][0]))
    return bytes(legal.tobytes())


def _elements(space: MultiDiscrete) -> list[Space]:
    return [Discrete(size) if isinstance(size, int) else MultiDiscrete(size) for size in space.nvec]


def _is_nested(mask: Any) -> bool:
    if isinstance(mask, np.ndarray):
        return mask.ndim > 1
    return isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])
