"""Turn RLlib's JSON step logs into a recording.

The logs are read twice. The first pass checks every line, and learns the spaces and the line on
which each episode is last seen. The second writes, holding only the episodes that are still open.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from longrein.acting.limits import Limits
from longrein.acting.roster import SOLE_AGENT, SOLE_POLICY, PolicySpaces
from longrein.acting.values import as_info, as_name
from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, Layout, LifeRecord, Roster, Status, Step
from longrein.reporting.recorder import Recorder
from longrein.rllib.inferring import Extent
from longrein.rllib.step_logs import Column, Line, Table, blaming, log_files, read_lines

_LIMITS = Limits()
_LATEST_T = 2**40


@dataclass
class _Episode:
    id: str
    last_line: int = 0
    latest: dict[tuple[str, int], int] = field(default_factory=dict)
    """Each agent's latest `t`."""
    lives: dict[str, list[Step]] = field(default_factory=dict)


class _Sorter:
    """Says which episode each row belongs to, in the same way on both passes."""

    def __init__(self) -> None:
        self.episodes: list[_Episode] = []
        self._serials: dict[Any, int] = {}

    def places(self, table: Table) -> Iterator[tuple[int, int]]:
        """Each row's episode, by number, and its `t`."""
        for row, (given, agent, t) in enumerate(zip(table.episodes, table.agents, table.t)):
            key, who = given if given is not None else (table.policy, agent), (table.policy, agent)
            serial = self._serials.get(key)
            latest = None if serial is None else self.episodes[serial].latest.get(who)
            # Runs with the same seed use the same ids, so time going back starts a new episode.
            if serial is None or (t is not None and latest is not None and t <= latest):
                serial, latest = len(self.episodes), None
                self._serials[key] = serial
                name = as_name(str(serial if given is None else given), "eps_id", _LIMITS)
                self.episodes.append(_Episode(name))
            if t is None:
                t = 0 if latest is None else latest + 1
            elif abs(t) > _LATEST_T:
                raise ValueError(f"t: expected a step's number, got {t}")
            self.episodes[serial].latest[who] = t
            if given is None and (table.terminated[row] or table.truncated[row]):
                del self._serials[key]
            yield serial, t


@dataclass
class _Policy:
    observations: Extent = field(default_factory=Extent)
    actions: Extent = field(default_factory=Extent)
    logits: int = 0
    agents: set[int] = field(default_factory=set)

    def spaces(self, name: str, multi_agent: bool) -> PolicySpaces:
        agents = [_agent(name, index) for index in sorted(self.agents)] if multi_agent else []
        return PolicySpaces(self.observations.box(), self.actions.choices(self.logits), agents)


def import_rllib(path: str | os.PathLike[str], out: str | os.PathLike[str]) -> tuple[int, int]:
    """Import a log, or a folder of them, into `out`. Returns how many episodes and steps."""
    files = log_files(Path(path))
    layout, surveyed = _survey(files, str(path))
    closing: dict[int, list[int]] = {}
    for serial, episode in enumerate(surveyed):
        closing.setdefault(episode.last_line, []).append(serial)
    roster, sorter, timesteps, next_life, total = Roster(layout), _Sorter(), 0, 0, 0
    with Recorder(Path(out), layout) as recorder:
        for number, line in enumerate(read_lines(files)):
            with blaming(line.place):
                _add_steps(line, sorter, roster)
            for serial in closing.pop(number, []):
                record, steps = _finished(sorter.episodes[serial], serial, next_life, roster)
                record.timesteps = timesteps = timesteps + record.length
                next_life, total = next_life + len(record.lives), total + len(steps)
                recorder.add(record, steps)
    return len(surveyed), total


def _survey(files: list[Path], name: str) -> tuple[Layout, list[_Episode]]:
    sorter, policies = _Sorter(), dict[str, _Policy]()
    for number, line in enumerate(read_lines(files)):
        with blaming(line.place):
            for table in line.tables:
                policy = policies.setdefault(as_name(table.policy, "policy", _LIMITS), _Policy())
                policy.observations.add(table.obs, "obs")
                policy.observations.add(table.next_obs, "new_obs")
                policy.actions.add(table.actions, "actions")
                policy.logits = max(policy.logits, table.logits)
                policy.agents.update(table.agents)
                for serial, _ in sorter.places(table):
                    sorter.episodes[serial].last_line = number
    if not policies:
        raise StorageError(f"{name} holds no steps")
    multi_agent = policies.keys() != {SOLE_POLICY} or policies[SOLE_POLICY].agents != {0}
    with blaming(name):
        spaces = {key: policy.spaces(key, multi_agent) for key, policy in policies.items()}
    return Layout(multi_agent, spaces), sorter.episodes


def _add_steps(line: Line, sorter: _Sorter, roster: Roster) -> None:
    for table in line.tables:
        role = roster.roles[table.policy]
        for row, (serial, t) in enumerate(sorter.places(table)):
            agent = SOLE_AGENT if roster.sole else _agent(table.policy, table.agents[row])
            step = Step(agent, table.policy, role.observations.pack(_row(table.obs, row), "obs"))
            step.next_obs = role.observations.pack(_row(table.next_obs, row), "new_obs")
            step.action = role.actions.pack(_row(table.actions, row), "actions")
            step.t, step.reward, step.logp = t, table.rewards[row], table.logp[row]
            step.terminated, step.truncated = table.terminated[row], table.truncated[row]
            life = sorter.episodes[serial].lives.setdefault(agent, [])
            life.append(step)
            info, owner = table.infos[row], -2 if table.infos_lag else -1
            if isinstance(info, dict) and info and len(life) >= -owner:
                life[owner].info = as_info(info, _LIMITS)


def _finished(
    episode: _Episode, serial: int, first_life: int, roster: Roster
) -> tuple[EpisodeRecord, list[Step]]:
    lives, steps, whole = list[LifeRecord](), list[Step](), True
    for agent, played in episode.lives.items():
        if not (played[-1].terminated or played[-1].truncated):
            played[-1].truncated, whole = True, False
        ended = True
        for step in played:
            if ended:
                lives.append(LifeRecord(agent, step.policy, first_life + len(lives), 0, 0.0))
            life, ended = lives[-1], step.terminated or step.truncated
            step.life, step.index = life.life, life.steps
            life.steps, life.reward = life.steps + 1, life.reward + step.reward
        steps += played
    episode.lives = {}
    steps.sort(key=lambda step: step.t)
    if (first := steps[0].t) < 0:
        for step in steps:
            step.t -= first
    length, reward = steps[-1].t + 1, sum(life.reward for life in lives)
    if roster.sole and length != len(steps):  # Its beginning is in a file that was not given.
        length, whole = len(steps), False
    status: Status = "completed" if whole else "interrupted"
    return EpisodeRecord(episode.id, serial, status, length, reward, lives), steps


def _agent(policy: str, index: int) -> str:
    """The logs hold no agent ids, only each agent's order of appearance in its episode."""
    return f"{policy}_{index}"


def _row(column: Column, row: int) -> Any:
    if isinstance(column, np.ndarray):
        return column[row]
    if isinstance(column, dict):
        return {key: _row(part, row) for key, part in column.items()}
    return tuple(_row(part, row) for part in column)
