"""A trial's latest evaluation, by case."""

from __future__ import annotations

import base64
from collections import Counter
from pathlib import Path
from typing import Any

from longrein.files import storing
from longrein.reporting.tables import read_csv

MAX_PICTURES = 24
_MAX_SUMMARY_ROWS = 5000
_TYPES = {".png": "image/png", ".gif": "image/gif"}


def latest_evaluation(trial: Path, picture_bytes: int) -> dict[str, Any] | None:
    """Its summary's rows, and pictures that come to at most `picture_bytes`."""
    with storing(trial / "evaluation", "read"):
        # An evaluation writes report.json last.
        finished = list(trial.glob("evaluation/*/report.json"))
        if not finished:
            return None
        folder = max(finished, key=lambda path: (path.stat().st_mtime_ns, path)).parent
        summary = read_csv(folder / "summary.csv")
        pictures: list[dict[str, Any]] = []
        for case, episode, path in _pictures(folder):
            if len(pictures) < MAX_PICTURES and path.stat().st_size <= picture_bytes:
                data = path.read_bytes()
                picture_bytes -= len(data)
                source = f"data:{_TYPES[path.suffix]};base64,{base64.b64encode(data).decode()}"
                pictures.append(
                    {"case": case, "episode": episode, "name": path.stem, "source": source}
                )
    rows = summary[:_MAX_SUMMARY_ROWS].to_pylist()
    return {"name": folder.name, "summary": rows, "pictures": pictures}


def _pictures(folder: Path) -> list[tuple[str | None, int, Path]]:
    """Every case's first picture comes before any case's second."""
    if not (folder / "media").is_dir():
        return []
    episodes = read_csv(folder / "episodes.csv", lambda key: key in ("episode", "case")).to_pylist()
    seen: Counter[str | None] = Counter()
    ranked = []
    for row in episodes:
        if seen[case := row.get("case")] < MAX_PICTURES:
            for path in sorted(folder.glob(f"media/{row['episode']}/*")):
                if path.suffix in _TYPES and not path.is_symlink():
                    seen[case] += 1
                    ranked.append((seen[case], (case, row["episode"], path)))
    return [picture for _, picture in sorted(ranked, key=lambda pair: pair[0])]
