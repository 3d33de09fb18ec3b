"""A run's results as tables."""

from __future__ import annotations

from pathlib import Path


def trial_folders(run: Path) -> dict[int, Path]:
    """A run's trials by index, in order."""
    numbered = ((path.name.removeprefix("trial_"), path) for path in run.glob("trial_*"))
    return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))
