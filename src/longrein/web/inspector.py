"""Recorded episodes, in the form that the page's inspector shows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from longrein.ledger.records import EpisodeRecord, Roster, Step
from longrein.reporting.blocks import RecordingFile
from longrein.reporting.reading import block_steps
from longrein.reporting.recorder import PARTS
from longrein.spaces import Codec

MAX_STEPS = 1000
"""How many of an episode's rows are shown at once."""
_MAX_BYTES = 2**23
_MAX_ACTION_CURVES = 8
_MAX_NUMBERS = 8
_MAX_TEXT = 200


def latest_episodes(trial: Path, count: int) -> list[dict[str, Any]]:
    """The newest first."""

    def newest_first() -> Iterator[EpisodeRecord]:
        for file in _files(trial):
            yield from (record for record, _ in reversed(list(file.index(last=count))))

    return [_heading(record) for record in islice(newest_first(), count)]


def inspect(trial: Path, serial: int, start: int = 0) -> dict[str, Any] | None:
    """An episode's rows from `start` on, by agent. None if it is not in the recording."""
    for file in _files(trial):
        if found := file.find(serial):
            return _details(file, *found, start)
    return None


def _files(trial: Path) -> Iterator[RecordingFile]:
    return map(RecordingFile, sorted((trial / "recording").glob(PARTS), reverse=True))


def _heading(record: EpisodeRecord) -> dict[str, Any]:
    return {name: getattr(record, name) for name in ("serial", "id", "status", "length", "reward")}


def _details(
    file: RecordingFile, record: EpisodeRecord, first: int, rows: int, start: int
) -> dict[str, Any]:
    roles = Roster(file.layout).roles
    largest = max(role.observations.dtype.itemsize for role in roles.values())
    page, start = max(1, min(MAX_STEPS, _MAX_BYTES // largest)), min(start, rows)
    count = min(page, rows - start)
    block = file.rows(first + start, count) if count else None
    steps: dict[str, list[tuple[Step, str | None]]] = {}
    for step, info in zip(block_steps(block, infos=False), block.values("info")) if block else ():
        steps.setdefault(step.agent, []).append((step, info))
    agents: dict[str, dict[str, Any]] = {}
    for life in record.lives:
        agent = agents.setdefault(life.agent, {"policy": life.policy, "steps": 0, "reward": 0.0})
        agent["steps"] += life.steps
        agent["reward"] += life.reward
    for name, agent in agents.items():
        role, own = roles[agent["policy"]], steps.get(name, [])
        agent["name"] = name
        agent["rows"] = [
            {
                "t": step.t,
                "action": _brief(role.actions.unpack(step.action))[:_MAX_TEXT],
                "reward": step.reward,
                "end": "terminated" if step.terminated else "truncated" if step.truncated else "",
                "obs": _brief(role.observations.unpack(step.obs))[:_MAX_TEXT],
                "info": (info or "")[:_MAX_TEXT],
            }
            for step, info in own
        ]
        curves = _action_curves(role.actions, [step.action for step, _ in own])
        agent["actions"] = list(islice(curves, _MAX_ACTION_CURVES))
    window = {"start": start, "page": page, "rows": rows}
    return _heading(record) | window | {"agents": list(agents.values())}


def _action_curves(codec: Codec, actions: list[bytes]) -> Iterator[tuple[str, list[float]]]:
    for leaf, column in zip(codec.leaves, codec.columns(actions)):
        for index in np.ndindex(leaf.shape):
            label = ".".join(("action", *leaf.path)) + (str(list(index)) if index else "")
            yield label, column[(slice(None), *index)].astype(float).tolist()


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_brief(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple):
        parts = [_brief(part) for part in value[:_MAX_NUMBERS]]
        return "(" + ", ".join(parts + ["…"] * (len(value) > _MAX_NUMBERS)) + ")"
    if isinstance(value, np.ndarray):
        first = value.flat[:_MAX_NUMBERS].tolist()
        text = ", ".join(f"{x:z.3g}" if isinstance(x, float) else str(x) for x in first)
        return f"[{text}]" if value.size <= _MAX_NUMBERS else f"[{text}, … shape {value.shape}]"
    return str(value)
