"""Work out a space from the values seen in it, since RLlib's logs describe none."""

from __future__ import annotations

from typing import Any

import numpy as np

from longrein.spaces import Space, as_space


class Extent:
    """The structure, dtype and range of the columns added so far."""

    def __init__(self) -> None:
        self._form: str | None = None
        self._parts: dict[Any, Extent] = {}
        self._named = False
        self._low: Any = None
        self._high: Any = None

    def add(self, column: Any, name: str) -> None:
        if isinstance(column, np.ndarray):
            self._keep_form(f"shape {column.shape[1:]}", name)
            low, high = column.min(0), column.max(0)
            self._low = low if self._low is None else np.minimum(self._low, low)
            self._high = high if self._high is None else np.maximum(self._high, high)
            return
        self._named = isinstance(column, dict)
        parts = dict(sorted(column.items()) if self._named else enumerate(column))
        self._keep_form(f"parts {list(parts)}", name)
        for key, part in parts.items():
            self._parts.setdefault(key, Extent()).add(part, f"{name}[{key!r}]")

    def box(self) -> Space:
        """For observations: a value never seen may still be possible, so nothing is bounded."""
        return as_space(self._plain(False, 0), "obs")

    def choices(self, logits: int) -> Space:
        """For actions: integers are choices, of which the policy's logits may show more."""
        return as_space(self._plain(True, logits), "actions")

    def _plain(self, choices: bool, logits: int) -> dict[str, Any]:
        if self._parts:
            parts = {key: part._plain(choices, 0) for key, part in self._parts.items()}
            if self._named:
                return {"type": "dict", "spaces": parts}
            return {"type": "tuple", "spaces": list(parts.values())}
        dtype, shape = self._low.dtype, self._low.shape
        if choices and dtype.kind in "iu":
            start = np.minimum(self._low.astype(np.int64), 0)
            sizes = self._high.astype(np.int64) - start + 1
            if shape:
                return {"type": "multi_discrete", "nvec": sizes.tolist(), "start": start.tolist()}
            return {"type": "discrete", "n": max(int(sizes), logits), "start": int(start)}
        bounds = {"low": 0, "high": 255} if dtype == np.uint8 else {}
        return {"type": "box", "shape": shape, "dtype": dtype.name, **bounds}

    def _keep_form(self, form: str, name: str) -> None:
        if self._form not in (None, form):
            raise ValueError(f"{name}: expected {self._form}, as earlier, got {form}")
        self._form = form
