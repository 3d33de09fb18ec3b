"""What goes in episodes.csv, agents.csv, progress.csv, result.json and running.csv."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from longrein.files import append, replacing, storing
from longrein.ledger.records import EpisodeRecord
from longrein.reporting.csv_table import CsvTable, cell, write_csv
from longrein.reporting.journal import as_builtin

METRIC = "custom_metrics/"
_EPISODES = "episode_id iteration status length reward training timesteps_total serial"
_AGENTS = "episode_id agent policy steps reward iteration status serial life"


class Sheets:
    """Starts each file afresh, and holds rows until they are flushed."""

    def __init__(self, directory: Path) -> None:
        self._episodes = CsvTable(directory / "episodes.csv", _EPISODES.split())
        self._agents = CsvTable(directory / "agents.csv", _AGENTS.split())
        self._progress = CsvTable(directory / "progress.csv", ["training_iteration"])
        self._tables = self._episodes, self._agents, self._progress
        self._results = directory / "result.json"
        self._lines: list[bytes] = []
        with replacing(self._results):
            pass

    def episode(self, record: EpisodeRecord, iteration: int) -> None:
        name, status, serial = cell(record.id), record.status, record.serial
        self._episodes.add(
            f"{name},{iteration},{status},{record.length},{record.reward},"
            f"{record.training},{record.timesteps},{serial}",
            record.metrics,
            METRIC,
        )
        for life in record.lives:
            self._agents.add(
                f"{name},{cell(life.agent)},{cell(life.policy)},{life.steps},{life.reward},"
                f"{iteration},{status},{serial},{life.life}",
                life.metrics,
                METRIC,
            )

    def result(self, result: dict[str, Any]) -> None:
        row = {key: value for key, value in result.items() if not isinstance(value, list)}
        self._progress.add(cell(row.pop("training_iteration")), row)
        self._lines.append(msgspec.json.encode(result, enc_hook=as_builtin) + b"\n")

    def flush(self, at_any_cost: bool) -> None:
        for table in self._tables:
            table.flush(at_any_cost)
        if self._lines:
            append(self._results, b"".join(self._lines))
            self._lines.clear()

    def move(self, directory: Path) -> None:
        """Put the files in place of those in `directory`, and go on there."""
        with storing(directory):
            for table in self._tables:
                table.path = table.path.replace(directory / table.path.name)
            self._results = self._results.replace(directory / self._results.name)


def write_running(directory: Path, records: list[EpisodeRecord]) -> None:
    """A row for each open episode, and for each of its agents that has a name or metrics."""
    path = directory / "running.csv"
    rows = []
    for record in records:
        rows.append(_running_row(record.id, None, record.length, record.reward, record.metrics))
        rows += [
            _running_row(record.id, life.agent, life.steps, life.reward, life.metrics)
            for life in record.lives
            if len(record.lives) > 1 or life.metrics
        ]
    if rows:
        write_csv(path, rows)
    else:
        with storing(path):
            path.unlink(missing_ok=True)


def _running_row(
    episode: str, agent: str | None, length: int, reward: float, metrics: dict[str, float]
) -> dict[str, Any]:
    row = {"episode_id": episode, "agent": agent, "length": length, "reward": reward}
    return row | {METRIC + name: value for name, value in metrics.items()}
