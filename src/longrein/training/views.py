"""The `episode` and `trial` that callbacks are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longrein.acting.roster import Role
from longrein.acting.values import as_medium, as_name
from longrein.errors import CallRefused
from longrein.ledger.episode import OpenEpisode
from longrein.ledger.meters import Meters
from longrein.ledger.records import EpisodeRecord, Medium, Status, Step

if TYPE_CHECKING:
    from longrein.training.config import Config
    from longrein.training.frozen import Policy


@dataclass
class TrialView:
    index: int
    dir: Path
    config: Config
    """As it now stands, mutations included."""
    snapshot: Callable[[], Mapping[str, Policy]]
    iteration: int = 0
    """The latest iteration to have a result."""

    @property
    def policies(self) -> Mapping[str, Policy]:
        """A copy of each policy as it now acts."""
        return self.snapshot()


class Episode:
    """An episode as of the step being shown, however far its simulator has gone since."""

    def __init__(self, source: OpenEpisode) -> None:
        self.id, self.training_enabled = source.id, source.training
        self.env, self.case = source.env, source.case
        self.evaluation = False
        self.status: Status = "open"
        self.length, self.total_reward = 0, 0.0
        self.agent_rewards: dict[str, float] = {}
        self.agents: list[str] = []
        """Those that acted in the step being shown."""
        self.user_data: dict[Any, Any] = {}
        self.custom_metrics: dict[str, Any] = {}
        """A number by name; or, for a metric by agent, a dict of numbers."""
        self.hist_data: dict[str, Any] = {}
        self.media: dict[str, Any] = {}
        self._ledger = source.ledger
        self._latest: dict[str, Step] = {}
        self._meters: dict[str | None, Meters] = {}
        self._logged_media: list[Medium] = []

    @property
    def episode_id(self) -> str:
        return self.id

    def last_observation_for(self, agent: Any = None) -> Any:
        """What the agent saw after its latest step, or before it if it ended unseen."""
        step = self._step(agent)
        return step and self._role(step).observations.unpack(step.next_obs or step.obs)

    def last_action_for(self, agent: Any = None) -> Any:
        step = self._step(agent)
        return step and self._role(step).actions.unpack(step.action)

    def last_reward_for(self, agent: Any = None) -> float:
        step = self._step(agent)
        return step.reward if step else 0.0

    def last_info_for(self, agent: Any = None) -> dict[str, Any]:
        step = self._step(agent)
        return (step and step.info) or {}

    def last_outputs_for(self, agent: Any = None) -> dict[str, Any]:
        """The model's named extras, such as attention weights."""
        step = self._step(agent)
        return (step and step.outputs) or {}

    def log_metric(self, name: str, value: Any, agent: Any = None, reduce: str = "mean") -> None:
        """As the client's: values logged under one name are reduced over the episode."""
        name, value = self._ledger.metric_names.check(name, value, reduce)
        key = None if agent is None else str(agent)
        self._meters.setdefault(key, Meters()).add([(name, value, reduce)])

    def log_media(self, name: str, array: Any, agent: Any = None) -> None:
        """As the client's. Unlike `media[name] = …`, it keeps every array logged under a name."""
        self._logged_media.append(self._medium(name, array, agent))

    def _step(self, agent: Any) -> Step | None:
        if agent is not None:
            return self._latest.get(str(agent))
        if len(self.agents) > 1:
            raise CallRefused(f"name the agent, since several acted: {self.agents[:8]}")
        return self._latest[self.agents[0]] if self.agents else None

    def _role(self, step: Step) -> Role:
        return self._ledger.roster.roles[step.policy]

    def _medium(self, name: Any, array: Any, agent: Any) -> Medium:
        name = as_name(name, "a medium's name", self._ledger.limits)
        checked = as_medium(name, array, self._ledger.limits)
        return Medium(name, checked, None if agent is None else str(agent), self.length)

    # What follows is for the watcher, which feeds the view and gathers what hooks left on it.

    def _show_step(self, steps: list[Step], early: dict[str, float]) -> None:
        self.length += 1
        self.agents = [step.agent for step in steps]
        for agent, reward in [*early.items(), *((step.agent, step.reward) for step in steps)]:
            self.agent_rewards[agent] = self.agent_rewards.get(agent, 0.0) + reward
            self.total_reward += reward
        self._latest.update(zip(self.agents, steps))

    def _show_end(self, record: EpisodeRecord) -> None:
        self.status, self.length, self.total_reward = record.status, record.length, record.reward
        self.agent_rewards = {}
        for life in record.lives:
            self.agent_rewards[life.agent] = self.agent_rewards.get(life.agent, 0.0) + life.reward
        self.custom_metrics = record.metrics | self.custom_metrics

    def _add_metrics_to(self, record: EpisodeRecord) -> None:
        lives = {life.agent: life for life in record.lives}
        names = self._ledger.metric_names

        def holder(agent: Any, name: str) -> Any:
            if agent is not None and str(agent) not in lives:
                raise CallRefused(f"metric {name!r}: agent {agent!r} is not in this episode")
            return record if agent is None else lives[str(agent)]

        # Until the episode completes, a metric may be a placeholder, or name an agent yet to join.
        checking = nullcontext() if record.status == "completed" else suppress(CallRefused)
        for agent, meters in self._meters.items():
            with checking:
                for name, value in meters.values().items():
                    holder(agent, name).metrics[name] = value
                for name, values in meters.histograms().items():
                    holder(agent, name).histograms.setdefault(name, []).extend(values)
        for name, given in self.custom_metrics.items():
            for agent, value in _by_agent(given):
                with checking:
                    name, value = names.check_reduced(name, value, histogram=False)
                    holder(agent, name).metrics[name] = value
        for name, given in self.hist_data.items():
            for agent, values in _by_agent(given):
                with checking:
                    name, values = names.check_reduced(name, values, histogram=True)
                    holder(agent, name).histograms.setdefault(name, []).extend(values)

    def _all_media(self) -> list[Medium]:
        return self._logged_media + [
            self._medium(name, array, agent)
            for name, given in self.media.items()
            for agent, array in _by_agent(given)
        ]


def _by_agent(given: Any) -> list[tuple[Any, Any]]:
    return list(given.items()) if isinstance(given, Mapping) else [(None, given)]
