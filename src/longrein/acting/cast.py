"""One episode's agents: who is alive, what each remembers, and whether a call about them is sound.

The client and the ledger each keep a cast, so both refuse the same calls. Checking changes
nothing; the `note_` methods apply a call that was accepted.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

from longrein.acting.limits import Limits
from longrein.acting.roster import MASK_KEY, SOLE_AGENT, Role, Roster, split_mask
from longrein.acting.step import Step
from longrein.acting.values import as_flag, as_info, as_name, as_number
from longrein.errors import CallRefused
from longrein.spaces.codec import refusal, shown

EVERYONE = "__all__"
Infos = dict[str, dict[str, Any]]


class Cast:
    __slots__ = ("_media", "_time", "ended", "limits", "living", "roster", "sole")

    def __init__(self, roster: Roster, limits: Limits) -> None:
        self.roster, self.sole, self.limits = roster, roster.sole, limits
        self.living: dict[str, bytes | None] = {}
        """Each living agent's memory."""
        self.ended: set[str] = set()
        self._time: float | None = None
        self._media = 0

    def steps(
        self,
        observation: Any,
        mask: Any = None,
        time: Any = None,
        state: Any = None,
        final: bool = False,
    ) -> list[Step]:
        """A step for each observed agent, waiting for its action. `final` is for an ending."""
        role = self.sole
        if role:
            steps = [self._step(SOLE_AGENT, role, observation, mask, final)]
            if time is None and state is None and role.states is None:
                return steps
        else:
            steps = self._steps_by_agent(observation, mask, final)
        if time is not None:
            time = self.time(time)
            for step in steps:
                step.time = time
        self._add_state(steps, state, final)
        return steps

    def add_actions(self, steps: list[Step], action: Any) -> None:
        """Give the steps the actions that someone else chose."""
        actions = {SOLE_AGENT: action} if self.sole else self.by_agent(action, "action")
        observed = [step.agent for step in steps]
        if actions.keys() != set(observed):
            raise refusal("action", f"the observed agents {observed[:8]}", f"{list(actions)[:8]}")
        for step in steps:
            role, name = self.roster.roles[step.policy], self._label("action", step.agent)
            step.action = role.actions.pack(actions[step.agent], name)
            if step.mask and not role.masks.allows(step.mask, step.action):
                got = shown(role.actions.unpack(step.action))
                raise refusal(name, "an action that action_mask allows", got)

    def rewards(self, reward: Any) -> dict[str, float]:
        """The rewards other than 0."""
        given = {SOLE_AGENT: reward} if self.sole else self.by_agent(reward, "reward")
        rewards = {}
        for agent, value in given.items():
            if amount := as_number(value, "reward" if self.sole else f"reward[{agent!r}]"):
                if agent in self.ended:
                    raise _too_late(agent, f"a reward of {amount:g}")
                rewards[agent] = amount
        return rewards

    def infos(self, info: Any) -> Infos:
        """Copies of the infos that hold anything."""
        given = {SOLE_AGENT: info} if self.sole else self.by_agent(info, "info")
        infos = {}
        for agent, value in given.items():
            if value is not None and (copied := as_info(value, self.limits)):
                if agent in self.ended:
                    raise _too_late(agent, "an info")
                infos[agent] = copied
        return infos

    def done(self, flags: Any, joining: Iterable[str]) -> list[str]:
        """The agents that a `multiagent_done_dict` ends, once its call has brought `joining`."""
        name = "multiagent_done_dict"
        if not isinstance(flags, Mapping):
            raise refusal(name, "a dict keyed by agent", shown(flags))
        present = ChainMap(dict.fromkeys(joining), self.living)  # Not a copy, as there may be many.
        named = self.by_agent({key: flags[key] for key in flags if key != EVERYONE}, name)
        done = [agent for agent, flag in named.items() if as_flag(flag, f"{name}[{agent!r}]")]
        for agent in done:
            if agent not in present:
                self._require_seen(agent)
        if as_flag(flags.get(EVERYONE, False), f"{name}[{EVERYONE!r}]"):
            return list(present)
        return [agent for agent in done if agent in present]

    def ending(
        self, agent: Any, observation: Any, mask: Any, time: Any, state: Any
    ) -> tuple[str, Step | None]:
        """The agent that `end_agent` names, and what it last saw."""
        agent = self.agent(agent)
        self._require_seen(agent)
        if observation is None:
            return agent, None
        if not self.sole:
            observation, mask = {agent: observation}, {agent: mask}
        return agent, self.steps(observation, mask, time, state, final=True)[0]

    def agent(self, agent: Any) -> str:
        """An agent's id as text, if some policy drives it."""
        if type(agent) is str and agent in self.living:
            return agent
        name = as_name(agent, "an agent's id", self.limits)
        if name == EVERYONE:
            raise CallRefused(f"{EVERYONE!r} belongs in multiagent_done_dict; it is not an agent")
        if name == "__common__":
            raise CallRefused(f"{name!r} is not an agent: use an agent's info, or log_metric")
        self.roster.role_of(name)
        self._check_room([name])
        return name

    def time(self, time: Any) -> float:
        now = as_number(time, "time")
        if self._time is not None and now < self._time:
            raise refusal("time", f"{self._time} or later, as time only moves on", str(now))
        return now

    def by_agent(self, given: Any, name: str) -> dict[str, Any]:
        if type(given) is dict and given.keys() <= self.living.keys():
            return given
        if not isinstance(given, Mapping):
            raise refusal(name, "a dict keyed by agent, as this run names its agents", shown(given))
        self.limits.enforce("agents", len(given), f"agents in {name}")
        named = {self.agent(agent): value for agent, value in given.items()}
        if len(named) < len(given):
            raise CallRefused(f"{name}: an agent is named twice, as an integer and as text")
        self._check_room(named)
        return named

    def shaped(self, by_agent: dict[str, Any], absent: Any = None) -> Any:
        """Values as this run's calls carry them: bare for one agent, keyed for many."""
        return by_agent.get(SOLE_AGENT, absent) if self.sole else by_agent

    def actions(self, steps: list[Step]) -> Any:
        """The steps' actions as the simulator takes them."""
        if self.sole:
            return self.sole.actions.unpack(steps[0].action)
        roles = self.roster.roles
        return {step.agent: roles[step.policy].actions.unpack(step.action) for step in steps}

    def count_medium(self) -> None:
        self.limits.enforce("media_per_episode", self._media + 1, "media in this episode")
        self._media += 1

    def note_steps(self, steps: list[Step]) -> None:
        for step in steps:
            self.living[step.agent] = step.next_memory
            if self.ended:
                self.ended.discard(step.agent)
            if step.time is not None:
                self._time = step.time

    def note_mention(self, agent: str) -> None:
        """A reward, info or metric makes a new agent join. Only an observation revives one."""
        if agent not in self.ended:
            self.living.setdefault(agent)

    def note_end(self, agent: str) -> None:
        self.living.pop(agent, None)
        self.ended.add(agent)

    def _step(self, agent: str, role: Role, observation: Any, mask: Any, final: bool) -> Step:
        if isinstance(observation, dict) and MASK_KEY in observation and len(observation) > 1:
            observation, carried = split_mask(observation)
            mask = carried if mask is None else mask
        obs = role.observations.pack(observation, "observation")
        if mask is not None:
            mask = role.masks.pack(mask, MASK_KEY, final)
        return Step(agent, role.name, obs, mask, self.living.get(agent))

    def _steps_by_agent(self, observation: Any, mask: Any, final: bool) -> list[Step]:
        observations = self.by_agent(observation, "observation")
        masks = {} if mask is None else self.by_agent(mask, MASK_KEY)
        if unobserved := masks.keys() - observations.keys():
            raise CallRefused(f"{MASK_KEY}: agent {min(unobserved)!r} has no observation")
        steps, role_of = [], self.roster.role_of
        for agent, value in observations.items():
            try:
                steps.append(self._step(agent, role_of(agent), value, masks.get(agent), final))
            except CallRefused as error:
                raise CallRefused(f"agent {agent!r}: {error}") from None
        return steps

    def _add_state(self, steps: list[Step], state: Any, final: bool) -> None:
        critics = self.roster.centralised
        if state is not None and all(role.spaces.state_is_team for role in critics):
            raise CallRefused("state: no policy of this run has a state space")
        for role in critics:
            team = [step for step in steps if step.policy == role.name]
            given = [step.obs for step in team] if role.spaces.state_is_team else state
            if team and role.states and not (final and given is None):
                row = role.states.pack(given, "state")
                for step in team:
                    step.state = row

    def _check_room(self, agents: Iterable[str]) -> None:
        new = sum(agent not in self.living and agent not in self.ended for agent in agents)
        total = len(self.living) + len(self.ended) + new
        self.limits.enforce("agents", total, "agents in this episode")

    def _require_seen(self, agent: str) -> None:
        if agent not in self.living and agent not in self.ended:
            raise CallRefused(f"agent {agent!r} is unknown: it has not appeared in this episode")

    def _label(self, field: str, agent: str) -> str:
        return field if self.sole else f"{field}[{agent!r}]"


def _too_late(agent: str, what: str) -> CallRefused:
    return CallRefused(
        f"agent {agent!r} has ended, so it cannot take {what}; "
        "end it later, after its last reward has been logged"
    )
