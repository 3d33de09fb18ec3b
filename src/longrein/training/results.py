"""Put together an iteration's row from its episodes, its updates and the books."""

from __future__ import annotations

import numbers
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from longrein.errors import CallRefused
from longrein.ledger.ledger import Ledger
from longrein.reporting.log import TrialLog
from longrein.spaces.codec import shown
from longrein.training.batching import Cut
from longrein.training.checkpoints import Checkpoint

Result = dict[str, Any]
_BOOKS = ("steps_accepted", "steps_trained", "steps_waiting", "steps_untrained", "steps_dropped")


class Rows:
    def __init__(self, log: TrialLog, ledger: Ledger, saved: Checkpoint | None) -> None:
        self._log = log
        self._began = time.monotonic() - max(log.seconds, saved.seconds if saved else 0)
        self._updates: defaultdict[str, list[float]] = defaultdict(list)
        self._earlier = self._carry_books_over(ledger, saved)

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def add_update(self, figures: Mapping[str, Mapping[str, float]]) -> None:
        for policy, named in figures.items():
            for name, value in named.items():
                self._updates[f"learner/{policy}/{name}"].append(value)

    def take(self, cut: Cut, trial: int, values: Mapping[str, Any]) -> Result | None:
        """The row for a cut that ended an iteration. Several updates in one are averaged."""
        assert cut.episodes and cut.books
        episodes = cut.episodes.result()
        if not episodes:
            return None
        updates, self._updates = self._updates, defaultdict(list)
        return {
            "training_iteration": episodes["training_iteration"],
            "timesteps_total": cut.progress.timesteps,
            "time_total_s": self.seconds(),
            **episodes,
            **{key: count + self._earlier[key] for key, count in cut.books.items()},
            **{key: _average(each) for key, each in updates.items()},
            "trial_index": trial,
            **{f"hyperparameters/{key}": _cell(value) for key, value in values.items()},
        }

    def write(self, row: Result) -> None:
        """A key that cannot be logged raises, but only after the rest of the row is written."""
        flat, refused = flatten(row)
        row.clear()
        row.update(flat)
        self._log.write_result(row)
        if refused:
            raise refused[0]

    def _carry_books_over(self, ledger: Ledger, saved: Checkpoint | None) -> dict[str, int]:
        """Steps that were waiting at a clean stop wait on. Those that a kill took are dropped."""
        last = self._log.last_result or {}
        earlier = {key: int(last.get(key) or 0) for key in _BOOKS}
        kept = 0
        if saved and saved.iteration == self._log.iteration:
            for name, policy in saved.policies.items():
                for step in policy.waiting:
                    ledger.batch_due |= ledger.books[name].add(step)
                kept += len(policy.waiting)
        earlier["steps_dropped"] += earlier["steps_waiting"] - kept
        return earlier | {"steps_waiting": 0}


def flatten(row: Mapping[Any, Any], prefix: str = "") -> tuple[Result, list[CallRefused]]:
    """Plain values under flat keys, and an error for each value that cannot be logged."""
    flat: Result = {}
    refused: list[CallRefused] = []
    for name, value in row.items():
        key = f"{prefix}{name}"
        if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__array__"):
            value = np.asarray(value).tolist()
        if value is None or isinstance(value, float | int | str):
            flat[key] = value
        elif isinstance(value, Mapping):
            inner, errors = flatten(value, f"{key}/")
            flat |= inner
            refused += errors
        elif isinstance(value, list | tuple) and all(isinstance(v, _NUMBERS) for v in value):
            flat[key] = np.asarray(value).tolist()
        else:
            expected = "a number, text, a list of numbers or a dict of those"
            refused.append(CallRefused(f"result {key!r}: expected {expected}, got {shown(value)}"))
    return flat, refused


_NUMBERS = (float, int, numbers.Real)


def _average(values: list[float]) -> float:
    """Exact where all are equal, as a learning rate often is."""
    return values[0] if min(values) == max(values) else sum(values) / len(values)


def _cell(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else str(value)
