"""What an evaluation found: its episodes, and their statistics overall and by case."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from longrein.acting.roster import SOLE_AGENT
from longrein.ledger.records import EpisodeRecord, Medium
from longrein.reporting.reducing import Figures, Keys, summarise
from longrein.training.evaluation.plan import Outcome, Ticket
from longrein.training.evaluation.statistics import columns, describe, plain

MAX_CASE_KEYS = 100
"""How many cases get result keys of their own. The files have them all."""


@dataclass
class EvaluatedEpisode:
    case: Any
    seed: int
    reward: float
    length: int
    stats: Any
    """What `collect` returned; without one, the episode's metrics."""
    status: str
    """Either "completed", or "empty" if it had no action, which leaves it out of the statistics."""
    agent_rewards: dict[str, float]
    metrics: dict[str, float]
    agent_metrics: dict[str, dict[str, float]]
    histograms: dict[str, list[float]]
    media: dict[str, Any] = field(compare=False, repr=False)
    """The last array under each name; for media by agent, a dict of them. The files have all."""


@dataclass
class Row:
    """An episode as it is tabulated."""

    case: str | None
    episode: EvaluatedEpisode
    record: EpisodeRecord
    media: list[Medium]
    collected: Any
    cells: dict[str, Any]


class Report:
    """`episodes` are in the order of the cases. `dir` holds the files."""

    def __init__(
        self, cases: int, tickets: list[Ticket], outcomes: list[Outcome], folder: Path
    ) -> None:
        self.dir = folder
        keys, labels = Keys(), _labels([ticket.case for ticket in tickets[:cases]])
        self.rows = [
            _row(labels[outcome.place % cases], tickets[outcome.place], outcome, keys)
            for outcome in sorted(outcomes, key=lambda o: (o.place % cases, o.place))
        ]
        self.episodes = [row.episode for row in self.rows]

    def __repr__(self) -> str:
        return f"<Report of {len(self.episodes)} episodes, in {self.dir}>"

    def summary(self) -> dict[str, Any]:
        """Result keys, as training has, with the collected statistics and the means by case."""
        result = summarise(row.record for row in self.rows)
        for name, figures in self.overall.items():
            if name == "episode_reward":
                result |= {f"{name}_{k}": figures[k] for k in ("std", "ci95_low", "ci95_high")}
            elif name.partition("/")[0] == "stats":
                result |= {f"{name}_{k}": figures[k] for k in ("mean", "min", "max")}
        for case, statistics in islice(self.by_case.items(), MAX_CASE_KEYS):
            for name, figures in statistics.items():
                family, _, agent = name.partition("/")
                key = f"{family}_mean/{agent}" if family == "agent_reward" else f"{name}_mean"
                result[f"case/{case}/{key}"] = figures["mean"]
        return result

    @cached_property
    def overall(self) -> dict[str, dict[str, Any]]:
        """Each statistic's count, mean, std, min, max, ci95_low and ci95_high."""
        return _described(self.rows)

    @cached_property
    def by_case(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The same for each case, under its text. Empty if there are no cases."""
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            if row.case is not None:
                groups[row.case].append(row)
        return {case: _described(rows) for case, rows in groups.items()}


def _row(label: str | None, ticket: Ticket, outcome: Outcome, keys: Keys) -> Row:
    record, collected = outcome.record, plain(outcome.stats)
    rewards: dict[str, float] = {}
    logged: dict[str, dict[str, list[float]]] = {}
    for life in record.lives:
        rewards[life.agent] = rewards.get(life.agent, 0.0) + life.reward
        for name, value in life.metrics.items():
            logged.setdefault(life.agent, {}).setdefault(name, []).append(value)
    media: dict[str, Any] = {}
    for medium in outcome.media:
        if medium.agent is None:
            media[medium.name] = medium.array
        elif isinstance(by_agent := media.setdefault(medium.name, {}), dict):
            by_agent[medium.agent] = medium.array
    episode = EvaluatedEpisode(
        ticket.case,
        ticket.seed,
        record.reward,
        record.length,
        dict(record.metrics) if outcome.stats is None else outcome.stats,
        record.status,
        rewards,
        record.metrics,
        {agent: {name: fmean(own[name]) for name in own} for agent, own in logged.items()},
        record.histograms,
        media,
    )
    figures = Figures(record, keys)
    cells = columns(collected, "stats", {}) | figures.metrics
    cells |= {key: fmean(values) for key, values in figures.agent_metrics.items()}
    if figures.agent_rewards.keys() != {SOLE_AGENT}:
        cells |= {f"agent_reward/{agent}": value for agent, value in figures.agent_rewards.items()}
    return Row(label, episode, record, outcome.media, collected, cells)


def _described(rows: list[Row]) -> dict[str, dict[str, Any]]:
    samples: defaultdict[str, list[float]] = defaultdict(list)
    for row in rows:
        if row.record.status == "completed":
            samples["episode_reward"].append(row.record.reward)
            samples["episode_len"].append(row.record.length)
            for name, value in row.cells.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    samples[name].append(float(value))
    return {name: describe(values) for name, values in samples.items()}


def _labels(cases: list[Any]) -> list[str | None]:
    """Cases that differ but read alike, as 1 and "1" do, are kept apart."""
    if len(cases) == 1 and cases[0] is None:
        return [None]
    alike: defaultdict[str, list[str]] = defaultdict(list)
    labels: list[str | None] = []
    for case in cases:
        shown = plain(case)
        if isinstance(shown, dict) and shown:
            text = ",".join(f"{key}={value}" for key, value in shown.items())
        else:
            text = str(shown) or '""'
        if repr(shown) not in alike[text]:
            alike[text].append(repr(shown))
        copy = alike[text].index(repr(shown))
        labels.append(f"{text} #{copy + 1}" if copy else text)
    return labels
