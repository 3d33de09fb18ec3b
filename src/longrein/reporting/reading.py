"""Stream a recording's episodes, as arrays for analysis or as steps for learning."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.errors import LongreinError, StorageError
from longrein.ledger.records import EpisodeRecord, Layout, LifeRecord, Step
from longrein.reporting.blocks import Block, RecordingFile, recording_files
from longrein.reporting.infos import decode_info
from longrein.reporting.row_groups import NESTED
from longrein.spaces import Dict, Sequence, Space, Tuple

_FLAT = (
    "agent", "policy", "life", "index", "t", "version",
    "reward", "logp", "time", "elapsed", "terminated", "truncated",
)  # fmt: skip


class _Arrays:
    """One agent's steps in an episode, over all its lives, along each array's first axis.

    Dict and tuple spaces give dicts and tuples of arrays. A sequence gives
    {"count": ..., "items": ...}, padded with zeros.
    """

    _block: Block
    _own: slice | NDArray[Any] | None
    """The agent's rows in the block. None where there is no one agent."""
    lives: list[LifeRecord]
    total_reward: float
    """With what came before the first action."""

    @property
    def policy(self) -> str:
        return self.lives[0].policy if self.lives else next(iter(self._block.file.layout.policies))

    @property
    def early_reward(self) -> float:
        """What came before the first action of a life, and so belongs to no step."""
        rewards = self.rewards.tolist()
        early = self.total_reward - math.fsum(rewards)
        rounding = np.finfo(float).eps * (len(rewards) + 8) * sum(map(abs, rewards))
        return early if abs(early) > rounding else 0.0

    @property
    def obs(self) -> Any:
        return self._nested("obs")

    @property
    def actions(self) -> Any:
        return self._nested("action")

    @property
    def rewards(self) -> NDArray[np.float64]:
        return self._plain("reward")

    @property
    def next_obs(self) -> Any:
        """Zeros where `has_next_obs` is false."""
        return self._nested("next_obs")

    @property
    def has_next_obs(self) -> NDArray[np.bool_]:
        """False for the last step of a life that ended without an observation."""
        return self._block.present("next_obs")[self._rows]

    @property
    def terminated(self) -> NDArray[np.bool_]:
        return self._plain("terminated")

    @property
    def truncated(self) -> NDArray[np.bool_]:
        return self._plain("truncated")

    @property
    def infos(self) -> list[dict[str, Any]]:
        texts, rows = self._block.values("info"), self._rows
        own = texts[rows] if isinstance(rows, slice) else [texts[row] for row in rows.tolist()]
        return [decode_info(text) if text else {} for text in own]

    @property
    def logp(self) -> NDArray[np.float64]:
        """NaN where someone else chose the action."""
        return self._plain("logp")

    @property
    def action_masks(self) -> NDArray[np.bool_] | None:
        """True where a choice was legal. None if the action space has no discrete choices."""
        masks = self._nested("action_mask")
        unmasked = ~self._block.present("action_mask")[self._rows]
        return None if masks is None else masks | unmasked[:, None]

    @property
    def states(self) -> Any:
        """What a centralised critic saw. None if the policy has no such space."""
        return self._nested("state")

    @property
    def t(self) -> NDArray[np.int64]:
        """Which of the episode's requests for actions each step answered."""
        return self._plain("t")

    @property
    def time(self) -> NDArray[np.float64]:
        """The simulator's clock, or NaN."""
        return self._plain("time")

    @property
    def life(self) -> NDArray[np.int64]:
        return self._plain("life")

    @property
    def _rows(self) -> slice | NDArray[Any]:
        if self._own is None:
            raise LongreinError("this episode has no single agent: use episode.agents[id]")
        return self._own

    def _plain(self, column: str) -> NDArray[Any]:
        return self._block.plain(column)[self._rows]

    def _nested(self, column: str) -> Any:
        block, policy, rows = self._block, self.policy, self._rows
        codec, ranks = block.file.schema.codecs.get(column, {}).get(policy), block.ranks
        if codec is None:
            return None
        table = block.packed(column, policy)[rows if ranks is None else ranks[rows]]
        return _tree(codec.space, table) if table.dtype.names else table


class AgentSteps(_Arrays):
    def __init__(self, block: Block, rows: slice | NDArray[Any], lives: list[LifeRecord]) -> None:
        self._block, self._own, self.lives = block, rows, lives
        self.total_reward = sum(life.reward for life in lives)

    def __len__(self) -> int:
        return len(self.rewards)


class Episode(_Arrays):
    """A recorded episode. With one agent, that agent's arrays are also the episode's own."""

    def __init__(self, record: EpisodeRecord, block: Block, start: int, stop: int) -> None:
        self.id, self.serial, self.status = record.id, record.serial, record.status
        self.length, self.total_reward = record.length, record.reward
        self.training, self.metrics = record.training, record.metrics
        self.trial = block.file.trial
        self._block, self._span, self.lives = block, slice(start, stop), record.lives
        several = block.file.layout.multi_agent and len({life.agent for life in self.lives}) != 1
        self._own = None if several else self._span

    def __repr__(self) -> str:
        facts = f"status={self.status!r}, length={self.length}, total_reward={self.total_reward}"
        return f"Episode(id={self.id!r}, {facts})"

    @cached_property
    def agents(self) -> dict[str, AgentSteps]:
        if self._own is not None and self.lives:
            return {self.lives[0].agent: AgentSteps(self._block, self._own, self.lives)}
        lives: dict[str, list[LifeRecord]] = {}
        for life in self.lives:
            lives.setdefault(life.agent, []).append(life)
        rows: dict[str, list[int]] = {agent: [] for agent in lives}
        for row, agent in enumerate(self._block.values("agent")[self._span], self._span.start):
            rows[agent].append(row)
        return {a: AgentSteps(self._block, np.array(rows[a], int), lives[a]) for a in lives}


def read_episodes(path: str | os.PathLike[str]) -> Iterator[Episode]:
    """Each episode of a run, a trial, a recording folder or one file, in the order they ended."""
    files = recording_files(Path(path))
    return (Episode(*found) for file in files for found in RecordingFile(file).episodes())


def read_steps(
    path: str | os.PathLike[str], *, infos: bool = True
) -> tuple[Layout, Iterator[list[Step]]]:
    """The recording's layout, and the steps of each episode that has any."""
    files = recording_files(Path(path))
    layout = RecordingFile(files[0]).layout
    return layout, (steps for file in files for steps in _steps_in(file, layout, infos))


def _steps_in(path: Path, layout: Layout, infos: bool) -> Iterator[list[Step]]:
    file = RecordingFile(path)
    if file.layout != layout:
        raise StorageError(f"{path} has other spaces or policies than the recording's first file")
    converted: Block | None = None
    steps: list[Step] = []
    for _, block, start, stop in file.episodes():
        if start < stop:
            if block is not converted:
                converted, steps = block, block_steps(block, infos)
            yield steps[start:stop]


def block_steps(block: Block, infos: bool) -> list[Step]:
    columns: dict[str, list[Any]]
    columns = {field: _packed_rows(block, column) for column, field in NESTED.items()}
    columns |= {name: block.values(name) for name in _FLAT}
    if infos:
        columns["info"] = [text and decode_info(text) for text in block.values("info")]
    absent = [None] * block.size
    return list(map(Step, *(columns.get(name, absent) for name in Step.__struct_fields__)))


def _packed_rows(block: Block, column: str) -> list[bytes | None]:
    rows, present = np.full(block.size, None, object), block.present(column)
    for policy, codec in block.file.schema.codecs.get(column, {}).items():
        own = block.owned(policy)
        if present[own].any():
            table = block.packed(column, policy).reshape(-1)
            rows[own] = table.view(np.uint8).view(f"V{codec.dtype.itemsize}").astype(object)
    rows[~present] = None
    packed: list[bytes | None] = rows.tolist()
    return packed


def _tree(space: Space, table: NDArray[Any]) -> Any:
    fields = table.dtype.names or ()
    if isinstance(space, Dict):
        return {key: _tree(space.spaces[key], table[f]) for key, f in zip(space.spaces, fields)}
    if isinstance(space, Tuple):
        return tuple(_tree(part, table[field]) for part, field in zip(space.spaces, fields))
    if isinstance(space, Sequence):
        return {"count": table["count"], "items": _tree(space.space, table["items"])}
    return table
