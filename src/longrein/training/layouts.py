"""Settle a run's policies and spaces from its settings, its environment or its first client."""

from __future__ import annotations

import glob
import re
from typing import Any

import msgspec

from longrein.acting.roster import (
    SOLE_POLICY,
    Layout,
    PolicySpaces,
    Role,
    match_policy,
    without_mask,
)
from longrein.errors import CallRefused, SettingsError
from longrein.protocol.messages import Hello
from longrein.spaces import Box, Sequence, Space, as_space
from longrein.training.config import Config
from longrein.training.config_reading import algorithm_for

_DEFAULT_TEAM_SIZE = 16


def from_settings(config: Config) -> Layout | None:
    """None if the spaces must come from somewhere else."""
    if spaces := config.spaces:
        sole = PolicySpaces(spaces.observation, spaces.action, state=spaces.state)
        return _complete(config, False, {SOLE_POLICY: sole})
    policies = {
        name: PolicySpaces(policy.observation, policy.action)
        for name, policy in config.policies.items()
        if policy.observation and policy.action
    }
    whole = policies and len(policies) == len(config.policies)
    return _complete(config, True, policies) if whole else None


def from_env(
    config: Config, multi_agent: bool, agents: dict[str, tuple[Space, Space]], state: Any
) -> Layout:
    if config.spaces or (config.policies and not multi_agent):
        table = "[spaces]" if config.spaces else "[policies]"
        raise SettingsError(f"{table} does not go with this [env], which gives its own spaces")
    teams = _teams_by_pattern(config, agents) if config.policies else _teams_by_space(agents)
    policies = {}
    for name, team in teams.items():
        given = config.policy(name)
        spaces = agents[team[0]] if team else (given.observation, given.action)
        if spaces[0] is None or spaces[1] is None:
            known = list(agents)[:8]
            raise SettingsError(f"policies.{name} matches none of the environment's agents {known}")
        if odd := [agent for agent in team if agents[agent] != spaces]:
            raise SettingsError(f"policies.{name}: {team[0]} and {odd[0]} have different spaces")
        policies[name] = PolicySpaces(spaces[0], spaces[1], _patterns(team, agents))
        if state is not None and _is_centralised(config, name):
            policies[name].state = as_space(state, "the environment's state_space")
    sizes = {name: len(team) for name, team in teams.items()}
    return _complete(config, multi_agent, policies, sizes)


def from_hello(config: Config, hello: Hello) -> Layout:
    declared = _declared(hello)
    if declared is None:
        raise SettingsError(
            "the spaces are not known yet: pass observation_space and action_space (or policies) "
            "to the client, or put [spaces] or [policies] in the settings"
        )
    if not config.policies:
        return _complete(config, declared.multi_agent, declared.policies)
    policies = {}
    for name, given in config.policies.items():
        told = declared.policies.get(name if declared.multi_agent else SOLE_POLICY)
        if given.observation and given.action:
            told = PolicySpaces(given.observation, given.action)
        if told is None:
            raise SettingsError(f"policies.{name} has no spaces, and the client declared none")
        policies[name] = msgspec.structs.replace(told)
    layout = _complete(config, True, policies)
    require_agreement(layout, hello)
    return layout


def require_agreement(layout: Layout, hello: Hello) -> None:
    """Refuse a client that declares other spaces than the run has."""
    declared = _declared(hello)
    if declared is None:
        return
    if declared.multi_agent and not layout.multi_agent:
        raise SettingsError("the client declares policies, but this run has one unnamed agent")
    told = declared.policies
    for name in told if declared.multi_agent else layout.policies:
        if name not in layout.policies:
            raise SettingsError(f"policy {name!r} is not among this run's {list(layout.policies)}")
        require_same_spaces(layout.policies[name], told.get(name) or told[SOLE_POLICY], "client")


def require_same_spaces(ours: PolicySpaces, theirs: PolicySpaces, whose: str) -> None:
    """An observation box's bounds and dtype may differ, since they don't change what it means."""

    def outline(spaces: PolicySpaces) -> list[Any]:
        leaves = Role("", spaces).observations.leaves
        return [
            (leaf.path, leaf.shape, isinstance(leaf.space, Box) or leaf.space) for leaf in leaves
        ]

    for field, same in (
        ("observation", outline(ours) == outline(theirs)),
        ("action", ours.action == theirs.action),
    ):
        if not same:
            here, there = (str(getattr(spaces, field))[:300] for spaces in (ours, theirs))
            raise SettingsError(f"this run's {field} space is {here}, but the {whose}'s is {there}")


def _declared(hello: Hello) -> Layout | None:
    state = None if hello.state_space is None else as_space(hello.state_space, "state_space")
    if hello.policies:
        try:
            named = {name: _with_text_ids(given) for name, given in hello.policies.items()}
            policies = msgspec.convert(named, dict[str, PolicySpaces])
        except (msgspec.ValidationError, RecursionError) as error:
            raise SettingsError(f"policies: {error}") from None
        for policy in policies.values():
            policy.state = policy.state or state
        return Layout(True, policies)
    if hello.observation_space is None and hello.action_space is None:
        return None
    observation = as_space(hello.observation_space, "observation_space")
    action = as_space(hello.action_space, "action_space")
    return Layout(False, {SOLE_POLICY: PolicySpaces(observation, action, state=state)})


def _with_text_ids(policy: Any) -> Any:
    if isinstance(policy, dict) and isinstance(policy.get("agents"), list):
        return policy | {"agents": [str(agent) for agent in policy["agents"]]}
    return policy


def _complete(
    config: Config,
    multi_agent: bool,
    policies: dict[str, PolicySpaces],
    team_sizes: dict[str, int] | None = None,
) -> Layout:
    """Add what the settings say of each policy's agents and critic."""
    for name, spaces in policies.items():
        given = config.policy(name)
        if given.agents or (team_sizes and config.policies):
            spaces.agents = [str(agent) for agent in given.agents]
        spaces.state, spaces.state_is_team = given.state or spaces.state, False
        if spaces.state is None and _is_centralised(config, name):
            if not multi_agent:
                raise SettingsError("a centralised critic for one agent needs a state space")
            size = given.team_size or (team_sizes or {}).get(name) or _listed_team_size(spaces)
            spaces.state = Sequence(without_mask(spaces.observation), size)
            spaces.state_is_team = True
    sent = {str(p.state) for p in policies.values() if p.state and not p.state_is_team}
    if len(sent) > 1:
        raise SettingsError("there is one global state, so all policies need the same state space")
    return Layout(multi_agent, policies)


def _is_centralised(config: Config, policy: str) -> bool:
    return getattr(algorithm_for(config, policy), "critic", None) == "central"


def _listed_team_size(spaces: PolicySpaces) -> int:
    listed = spaces.agents and not any(glob.has_magic(agent) for agent in spaces.agents)
    return len(spaces.agents) if listed else _DEFAULT_TEAM_SIZE


def _teams_by_pattern(config: Config, agents: dict[str, Any]) -> dict[str, list[str]]:
    patterns = {name: [str(a) for a in policy.agents] for name, policy in config.policies.items()}
    teams: dict[str, list[str]] = {name: [] for name in patterns}
    for agent in agents:
        try:
            teams[match_policy(agent, patterns)].append(agent)
        except CallRefused as error:
            raise SettingsError(f"the environment's {error}") from None
    return teams


def _teams_by_space(agents: dict[str, Any]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for agent, spaces in agents.items():
        groups.setdefault(str(spaces), []).append(agent)
    if len(groups) == 1:
        return {SOLE_POLICY: list(agents)}
    teams = list(groups.values())
    stems = [_stem(team[0]) for team in teams]
    return {stem if stems.count(stem) == 1 else team[0]: team for stem, team in zip(stems, teams)}


def _patterns(team: list[str], agents: dict[str, Any]) -> list[str]:
    """The team's ids, and patterns for agents of the same kind that only appear later."""
    if len(team) == len(agents):
        return []
    others = [agent for agent in agents if agent not in set(team)]
    stems = sorted({_stem(agent) for agent in team})
    own = [stem for stem in stems if not any(other.startswith(stem) for other in others)]
    return [*team, *(f"{glob.escape(stem)}*" for stem in own)]


def _stem(agent: str) -> str:
    return re.sub(r"[_\- ]?\d+$", "", agent) or agent
