"""A run's status as text, the same on a terminal and in a log."""

from __future__ import annotations

import re
from typing import Any

from longrein.reporting.status import RunStatus

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def figure(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def summary(status: RunStatus, rate: float | None) -> str:
    trials = status.trials
    parts = [f"iteration {trials[0].iteration}" if len(trials) == 1 else f"{len(trials)} trials"]
    parts.append(f"steps {status.timesteps:,}" + (f" ({figure(rate)}/s)" if rate else ""))
    parts.append(f"episodes {sum(trial.episodes for trial in trials):,}")
    if len(trials) == 1:
        parts.append(f"reward {figure(trials[0].reward)}")
    elif rewarded := [trial for trial in trials if trial.reward is not None]:
        best = max(rewarded, key=lambda trial: trial.reward or 0.0)
        parts.append(f"highest reward {figure(best.reward)} (trial {best.index})")
    if status.address:
        parts.append(f"simulators {status.simulators}")
    return "  ".join(parts)


def trial_table(status: RunStatus) -> list[list[str]]:
    """A row of headings, then a row for each trial."""
    names = list(dict.fromkeys(name for trial in status.trials for name in trial.hyperparameters))
    scored = any(trial.score is not None for trial in status.trials)
    headings = ["trial", "state", "iteration", "steps", "episodes", "reward"]
    rows: list[list[Any]] = [headings + ["score"] * scored + names]
    for t in status.trials:
        counts = [t.index, t.state, t.iteration, t.timesteps, t.episodes, t.reward]
        rows.append(counts + [t.score] * scored + [t.hyperparameters.get(name) for name in names])
    return [[figure(value) for value in row] for row in rows]
