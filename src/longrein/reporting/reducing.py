"""Reduce episodes to result keys. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from longrein.ledger.records import EpisodeRecord, LifeRecord

MAX_AGENT_KEYS = 100
"""How many agent ids get result keys of their own. agents.csv has them all."""


class Keys:
    """Gives each statistic a key of its own, the same in every iteration.

    The metric "a/b" and agent b's metric "a" are spelled alike, so the later one gets " #2".
    """

    def __init__(self) -> None:
        self._agents: set[str] = set()
        self._given: dict[tuple[str, str, str | None], str] = {}
        self._taken = {"hist_stats/episode_reward", "hist_stats/episode_lengths"}

    def admits(self, agent: str) -> bool:
        if len(self._agents) < MAX_AGENT_KEYS:
            self._agents.add(agent)
        return agent in self._agents

    def of(self, family: str, name: str, agent: str | None = None) -> str:
        key = self._given.get((family, name, agent))
        if key is None:
            key = plain = f"{family}/{name}" if agent is None else f"{family}/{name}/{agent}"
            copy = 1
            while key in self._taken:
                copy += 1
                key = f"{plain} #{copy}"
            self._taken.add(key)
            self._given[family, name, agent] = key
        return key


class Figures:
    """One episode's numbers, under their keys.

    An agent with several lives has the sum of their rewards and the mean of their metrics.
    """

    __slots__ = ("agent_metrics", "agent_rewards", "histograms", "metrics", "record")

    def __init__(self, record: EpisodeRecord, keys: Keys) -> None:
        self.record = record
        self.metrics: dict[str, float] = {}
        self.histograms: dict[str, list[float]] = {}
        self.agent_rewards: dict[str, float] = {}
        self.agent_metrics: dict[str, list[float]] = {}
        for name, value in record.metrics.items():
            self.metrics[keys.of("custom_metrics", name)] = value
        for name, values in record.histograms.items():
            self.histograms[keys.of("hist_stats", name)] = values
        for life in record.lives:
            if keys.admits(life.agent):
                self._add_life(life, keys)

    def _add_life(self, life: LifeRecord, keys: Keys) -> None:
        agent = life.agent
        self.agent_rewards[agent] = self.agent_rewards.get(agent, 0.0) + life.reward
        for name, value in life.metrics.items():
            self.agent_metrics.setdefault(keys.of("custom_metrics", name, agent), []).append(value)
        for name, values in life.histograms.items():
            self.histograms.setdefault(keys.of("hist_stats", name, agent), []).extend(values)


class Tally:
    """Gathers completed episodes, each weighing the same, until their statistics are taken."""

    def __init__(self) -> None:
        self._rewards: list[float] = []
        self._lengths: list[int] = []
        self._policies: defaultdict[str, list[float]] = defaultdict(list)
        self._agents: defaultdict[str, list[float]] = defaultdict(list)
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._agent_metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._histograms: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, figures: Figures) -> None:
        record = figures.record
        self._rewards.append(record.reward)
        self._lengths.append(record.length)
        for life in record.lives:
            self._policies[life.policy].append(life.reward)
        for agent, reward in figures.agent_rewards.items():
            self._agents[agent].append(reward)
        for key, value in figures.metrics.items():
            self._metrics[key].append(value)
        for key, values in figures.agent_metrics.items():
            self._agent_metrics[key].append(sum(values) / len(values))
        for key, values in figures.histograms.items():
            self._histograms[key] += values

    def take(self) -> dict[str, Any]:
        """The statistics since the last call. A key that has no episode this time is None."""
        result: dict[str, Any] = {"episodes_this_iter": len(self._rewards)}
        result |= {f"episode_reward_{k}": v for k, v in _spread(self._rewards)}
        result["episode_len_mean"] = mean(self._lengths)
        for policy, values in self._policies.items():
            result |= {f"policy_reward_{k}/{policy}": v for k, v in _spread(values)}
        for agent, values in self._agents.items():
            result[f"agent_reward_mean/{agent}"] = mean(values)
        for key, values in self._metrics.items():
            result |= {f"{key}_{k}": v for k, v in _spread(values)}
        for key, values in self._agent_metrics.items():
            result[f"{key}_mean"] = mean(values)
        result["hist_stats/episode_reward"], self._rewards = self._rewards, []
        result["hist_stats/episode_lengths"], self._lengths = self._lengths, []
        result |= {key: list(values) for key, values in self._histograms.items()}
        groups = self._policies, self._agents, self._metrics, self._agent_metrics, self._histograms
        for group in groups:
            for values in group.values():
                values.clear()
        return result


def summarise(records: Iterable[EpisodeRecord]) -> dict[str, Any]:
    """The result keys of the completed episodes among `records`."""
    keys, tally = Keys(), Tally()
    for record in records:
        if record.status == "completed":
            tally.add(Figures(record, keys))
    return tally.take()


def mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _spread(values: list[float]) -> list[tuple[str, float | None]]:
    least, most = min(values, default=None), max(values, default=None)
    return [("mean", mean(values)), ("min", least), ("max", most)]
