"""What a run leaves to say at its end: the best trial, its schedule, and how to replay it."""

from __future__ import annotations

import shlex

import msgspec

from longrein.errors import LongreinError
from longrein.training.config import Config
from longrein.training.config_reading import as_stored, with_values
from longrein.training.population.rounds import described
from longrein.training.run_folder import RunFolder, RunSummary, write_file


def conclude(config: Config, summary: RunSummary, folder: RunFolder) -> str:
    """Write a population's replay.toml, and return the closing words."""
    lines = []
    if len(summary.trials) > 1:
        if all(trial.state == "failed" for trial in summary.trials):
            raise LongreinError("learning diverged in every trial; try a lower algorithm.lr")
        best = summary.trials[summary.best_trial]
        first, *changes = best.schedule
        replay = as_stored(with_values(config, first["values"]))
        replay["schedule"] += changes
        del replay["population"]
        write_file(folder.path / "replay.toml", msgspec.toml.encode(replay))
        score = (
            "no score" if best.score is None else f"{config.population.ranked_by} {best.score:.4g}"
        )
        lines.append(f"The best trial is trial_{summary.best_trial}, with {score}.")
        if best.values:
            lines += [
                f"  from step {c['timesteps']:,}{described(c['values'])}" for c in best.schedule
            ]
            lines.append(
                f"Replay its schedule with: longrein replay {shlex.quote(str(folder.path))}"
            )
    lines.append(f"The results are in {folder.path}")
    lines.append(f"See them with: tensorboard --logdir {shlex.quote(str(folder.path))}")
    return "\n".join(lines)
