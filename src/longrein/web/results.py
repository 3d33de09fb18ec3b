"""Everything that the page shows from a run's folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from longrein.reporting.tables import read_json_lines, trial_folders
from longrein.training.run_folder import RunSummary, TrialSummary, read_summary
from longrein.web.curves import trial_curves
from longrein.web.evaluation import latest_evaluation
from longrein.web.inspector import latest_episodes

_POINTS = 200_000
"""For all of a run's curves together, which keeps the page light however many there are."""
_PICTURE_BYTES = 2**23


def results(run: Path, listed_episodes: int) -> dict[str, Any]:
    summary = read_summary(run) if (run / "run.json").exists() else RunSummary()
    folders, trials = trial_folders(run), []
    for index, folder in folders.items():
        own = summary.trials[index] if index < len(summary.trials) else TrialSummary()
        trials.append(
            {
                "index": index,
                "state": own.state,
                "score": own.score,
                "values": own.values,
                **trial_curves(folder, _POINTS // len(folders)),
                "recorded": latest_episodes(folder, max(2, listed_episodes // len(folders))),
                "evaluation": latest_evaluation(folder, _PICTURE_BYTES // len(folders)),
            }
        )
    return {
        "name": run.resolve().name,
        "best": summary.best_trial,
        "trials": trials,
        "lineage": read_json_lines(run / "lineage.jsonl"),
    }
