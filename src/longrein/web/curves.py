"""A trial's curves, thinned to what a chart can show."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longrein.reporting.columns import as_numpy, validity
from longrein.reporting.log import RECENT_EPISODES
from longrein.reporting.sheets import METRIC
from longrein.reporting.tables import read_csv

MAX_POINTS = 400
_LEAST_POINTS = 20
_STEPS = "timesteps_total"


def trial_curves(folder: Path, budget: int) -> dict[str, Any]:
    """The latest figures, and curves by iteration and by episode of about `budget` points each."""
    results = _numeric(read_csv(folder / "progress.csv"))
    wanted = ("status", "reward", "length", _STEPS)
    table = read_csv(folder / "episodes.csv", lambda key: key in wanted or key.startswith(METRIC))
    episodes = _numeric(table)
    reached = [columns[_STEPS] for columns in (results, episodes) if _STEPS in columns]
    if table.num_rows:
        statuses = table["status"].combine_chunks().dictionary_encode()
        completed = np.array(statuses.dictionary.to_pylist()) == "completed"
        chosen = completed[as_numpy(statuses.indices)]
        episodes = {key: values[chosen] for key, values in episodes.items()}
    rewards = episodes.get("reward", np.zeros(0))
    return {
        "iteration": len(results.get("training_iteration", ())),
        "steps": max((np.nan_to_num(values).max() for values in reached), default=0.0),
        "episodes": len(rewards),
        "reward": rewards[-RECENT_EPISODES:].mean() if len(rewards) else None,
        "by_iteration": _thinned(results, budget),
        "by_episode": _thinned(episodes, budget),
    }


def _numeric(table: Any) -> dict[str, NDArray[np.float64]]:
    columns = {}
    for name, chunks in zip(table.column_names, table.columns):
        if chunks.type in (pa.int64(), pa.float64()) and len(chunks):
            parts = [np.where(validity(part), as_numpy(part), np.nan) for part in chunks.chunks]
            columns[name] = np.concatenate(parts)
    return columns


def _thinned(columns: dict[str, NDArray[np.float64]], budget: int) -> dict[str, Any]:
    """Each point is the mean of some rows in a row, at the step count of the last of them."""
    steps = np.maximum.accumulate(np.nan_to_num(columns.get(_STEPS, np.zeros(0))))
    if not len(steps):
        return {"x": [], "y": {}, "rows_a_point": 1}
    points = min(MAX_POINTS, max(_LEAST_POINTS, budget // len(columns)))
    size = -(-len(steps) // points)
    # A chart takes one point for each x, so rows at the same step count stay together.
    x = np.unique(np.append(steps[size - 1 :: size], steps[-1]))
    starts = np.append(0, np.searchsorted(steps, x[:-1], "right"))
    y = {}
    for key, values in columns.items():
        known = np.isfinite(values)
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(np.where(known, values, 0), starts)
            y[key] = (sums / np.add.reduceat(known, starts, dtype=int)).tolist()
    return {"x": x.tolist(), "y": y, "rows_a_point": size}
