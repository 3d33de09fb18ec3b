"""An evaluation's folder: episodes.csv, agents.csv, summary.csv, report.json and media/."""

from __future__ import annotations

import json
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from longrein import files
from longrein.errors import SettingsError
from longrein.reporting.csv_table import write_csv
from longrein.reporting.media import write_medium
from longrein.reporting.sheets import METRIC
from longrein.training.evaluation.report import Report, Row
from longrein.training.evaluation.statistics import plain

FORMAT = 1
_LONGEST_CELL = 32_000  # A spreadsheet holds little more.
_NAMES = ("episodes.csv", "agents.csv", "summary.csv", "report.json", "media")
_SUMMARY = ("case", "statistic", "count", "mean", "std", "min", "max", "ci95_low", "ci95_high")


def require_unused(folder: Path) -> None:
    if taken := [name for name in _NAMES if (folder / name).exists()]:
        raise SettingsError(f"{folder} already holds {taken[0]}, which is never overwritten")
    with files.storing(folder, "make the folder"):
        folder.mkdir(parents=True, exist_ok=True)


def new_folder(base: Path) -> Path:
    """`base`, or else the first of base-2, base-3 and so on that does not exist."""
    with files.storing(base, "make the folder"):
        base.parent.mkdir(parents=True, exist_ok=True)
        for copy in count(1):
            folder = base if copy == 1 else base.with_name(f"{base.name}-{copy}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    return folder


def write_report(report: Report, about: dict[str, Any], multi_agent: bool) -> None:
    folder, rows = report.dir, list(enumerate(report.rows))
    write_csv(folder / "episodes.csv", [_episode(number, row) for number, row in rows])
    if multi_agent:
        lives = [life for number, row in rows for life in _lives(number, row)]
        write_csv(folder / "agents.csv", lives, ["episode", "case", "agent"])
    summary = [
        {"case": case, "statistic": name, **figures}
        for case, statistics in [(None, report.overall), *report.by_case.items()]
        for name, figures in statistics.items()
    ]
    write_csv(folder / "summary.csv", summary, _SUMMARY)
    for number, row in rows:
        for medium in row.media:
            write_medium(folder / "media" / str(number), medium)
    whole = {"format": FORMAT, **about, "episodes": [_whole(row) for row in report.rows]}
    with files.replacing(folder / "report.json") as file:
        file.write(msgspec.json.encode(whole) + b"\n")


def _episode(number: int, row: Row) -> dict[str, Any]:
    episode = row.episode
    cells = {name: _cell(value) for name, value in row.cells.items()}
    start = {"episode": number, "case": _case(row), "seed": episode.seed, "status": episode.status}
    return {**start, "length": episode.length, "reward": episode.reward, **cells}


def _cell(value: Any) -> Any:
    value = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return "(in report.json)" if isinstance(value, str) and len(value) > _LONGEST_CELL else value


def _case(row: Row) -> Any:
    """A negative number as text would get the apostrophe that guards a formula."""
    return row.episode.case if type(row.episode.case) is float else row.case


def _lives(number: int, row: Row) -> list[dict[str, Any]]:
    return [
        {"episode": number, "case": _case(row), "agent": life.agent, "policy": life.policy}
        | {"steps": life.steps, "reward": life.reward}
        | {METRIC + name: value for name, value in life.metrics.items()}
        for life in row.record.lives
    ]


def _whole(row: Row) -> dict[str, Any]:
    fields = vars(row.episode) | {"case": plain(row.episode.case), "stats": row.collected}
    del fields["media"]
    return fields
