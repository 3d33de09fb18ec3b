"""What a check has found, and its report as text."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from longrein.ledger.records import LifeRecord
from longrein.reporting.wording import figure, printable

_MOST_FAULTS = 20
_MOST_AGENTS = 20


@dataclass
class Returns:
    """Over the lives of one agent."""

    lives: int = 0
    steps: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf


@dataclass
class Findings:
    faults: dict[str, str] = field(default_factory=dict)
    """One for each subject. With none, the check has passed."""
    doubts: list[str] = field(default_factory=list)
    """Mistakes that too little was played to confirm or rule out."""
    episodes: int = 0
    steps: int = 0
    seconds: float = 0.0
    rewards: dict[tuple[str, str], Returns] = field(default_factory=dict)
    """By agent and policy, in completed episodes. Past the first few, agents count as "others"."""
    first_updates: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each policy that learns, the agents' steps and the seconds before its first update."""

    def add_fault(self, text: str, subject: str | None = None) -> None:
        if len(self.faults) < _MOST_FAULTS:
            self.faults.setdefault(subject or text, text)

    def add_life(self, life: LifeRecord) -> None:
        key = (life.agent, life.policy)
        if key not in self.rewards and len(self.rewards) >= _MOST_AGENTS:
            key = ("(others)", life.policy)
        returns = self.rewards.setdefault(key, Returns())
        returns.lives += 1
        returns.steps += life.steps
        returns.total += life.reward
        returns.least, returns.most = (
            min(returns.least, life.reward),
            max(returns.most, life.reward),
        )

    def __str__(self) -> str:
        speed = f", at {figure(self.steps / self.seconds)} steps/s" if self.seconds else ""
        lines = [f"Played {self.episodes:,} episodes and {self.steps:,} steps at random{speed}."]
        if self.rewards:
            lines += ["", *self._reward_table(), ""]
        for policy, (steps, seconds) in self.first_updates.items():
            lines.append(
                f"The first update of {policy!r} takes {steps:,} of its agents' steps: "
                f"{_duration(seconds)} at this speed."
            )
        lines += [f"Too little was played to tell whether {doubt}." for doubt in self.doubts]
        lines += [f"Fault: {fault}" for fault in self.faults.values()] or ["No faults found."]
        return printable("\n".join(lines))

    def _reward_table(self) -> list[str]:
        rows = [["agent", "policy", "lives", "mean steps", "mean reward", "least", "most"]]
        for key, r in self.rewards.items():
            numbers = [r.lives, r.steps / r.lives, r.total / r.lives, r.least, r.most]
            rows.append([figure(cell) for cell in (*key, *numbers)])
        widths = [max(map(len, column)) for column in zip(*rows)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds >= 2 * size:
            return f"about {seconds / size:,.0f} {unit}"
    return "about a second" if seconds >= 1 else "under a second"
