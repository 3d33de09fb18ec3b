"""Which policies a run has, what each sees and does, and which agents each one drives."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from longrein.errors import CallRefused, SettingsError
from longrein.spaces import Dict, MaskCodec, Sequence, Space, codec_for

SOLE_AGENT = "agent0"
SOLE_POLICY = "default_policy"
MASK_KEY = "action_mask"
_REMEMBERED_AGENTS = 100_000


class PolicySpaces(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A policy's spaces, and the patterns of the agent ids that it drives."""

    observation: Space
    action: Space
    agents: list[str] = []
    state: Space | None = None
    """What a centralised critic sees, if the simulator sends a global state."""
    state_is_team: bool = False
    """The state is not sent: it lists the observations of the policy's agents in the same call."""


class Layout(msgspec.Struct, forbid_unknown_fields=True):
    """A roster in the form that is sent and stored."""

    multi_agent: bool
    policies: dict[str, PolicySpaces]


class Role:
    """One policy's codecs."""

    def __init__(self, name: str, spaces: PolicySpaces, multi_agent: bool = False) -> None:
        self.name, self.spaces, self.multi_agent = name, spaces, multi_agent
        self.observations = codec_for(without_mask(spaces.observation))
        self.actions = codec_for(spaces.action, bounded=True)
        self.masks = MaskCodec(self.actions)
        self.states = codec_for(spaces.state) if spaces.state else None
        if any(isinstance(leaf.space, Sequence) for leaf in self.actions.leaves):
            raise SettingsError(f"policy {name!r}: a sequence space cannot be an action")


class Roster:
    """Matches agents to policies. With one agent, calls carry bare values instead of dicts."""

    def __init__(self, layout: Layout) -> None:
        if not layout.policies or (len(layout.policies) > 1 and not layout.multi_agent):
            raise SettingsError("a run needs one policy, or several with named agents")
        self.layout = layout
        self.roles = {n: Role(n, own, layout.multi_agent) for n, own in layout.policies.items()}
        self.sole = None if layout.multi_agent else next(iter(self.roles.values()))
        self.centralised = [role for role in self.roles.values() if role.states]
        self._matched: dict[str, Role] = {SOLE_AGENT: self.sole} if self.sole else {}

    def role_of(self, agent: str) -> Role:
        role = self._matched.get(agent)
        if role is None:
            if len(self._matched) > _REMEMBERED_AGENTS:
                self._matched.clear()
            patterns = {name: role.spaces.agents for name, role in self.roles.items()}
            if self.sole:
                raise CallRefused(f"agent {agent!r} is unknown: this run has one unnamed agent")
            role = self._matched[agent] = self.roles[match_policy(agent, patterns)]
        return role


def match_policy(agent: str, patterns: Mapping[str, list[str]]) -> str:
    """The policy that lists the id, or else the first whose pattern fits it.

    A policy that lists no agents drives the agent of its own name, or everyone if it is alone.
    """
    for name, agents in patterns.items():
        if agent in (agents or [name]):
            return name
    for name, agents in patterns.items():
        if any(fnmatchcase(agent, p) for p in agents) or (not agents and len(patterns) == 1):
            return name
    known = "; ".join(f"{name}: {(agents or [name])[:8]}" for name, agents in patterns.items())
    raise CallRefused(f"agent {agent!r} is unknown: it matches no policy's agents ({known})")


def sole_layout(observation: Space, action: Space) -> Layout:
    return Layout(False, {SOLE_POLICY: PolicySpaces(observation, action)})


def without_mask(space: Space) -> Space:
    """An observation may carry its mask, as PettingZoo's do. The network sees the rest."""
    if isinstance(space, Dict) and MASK_KEY in space.spaces and len(space.spaces) > 1:
        rest, _ = split_mask(space.spaces)
        return Dict(rest) if isinstance(rest, dict) else rest
    return space


def split_mask(observation: Mapping[str, Any]) -> tuple[Any, Any]:
    rest = {key: part for key, part in observation.items() if key != MASK_KEY}
    return rest["observation"] if rest.keys() == {"observation"} else rest, observation[MASK_KEY]
