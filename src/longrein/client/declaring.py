"""The spaces that a client declares, in the form of a hello."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from longrein.errors import SettingsError
from longrein.protocol.messages import VERSION, Hello
from longrein.spaces import as_space

_SPACES = ("observation", "action", "state")


def hello_for(name: str | None, observation: Any, action: Any, state: Any, policies: Any) -> Hello:
    hello = Hello(VERSION, name=name, packed=True)
    if policies is not None:
        if observation is not None or action is not None:
            raise SettingsError("give either policies or observation_space and action_space")
        if not isinstance(policies, Mapping):
            raise SettingsError("policies: expected a dict of each policy's name to its spaces")
        hello.policies = {str(key): _policy(str(key), policies[key]) for key in policies}
    elif (observation is None) != (action is None):
        raise SettingsError("give both observation_space and action_space, or neither")
    elif observation is not None:
        hello.observation_space = as_space(observation, "observation_space")
        hello.action_space = as_space(action, "action_space")
    if state is not None:
        hello.state_space = as_space(state, "state_space")
    return hello


def _policy(name: str, given: Any) -> dict[str, Any]:
    if isinstance(given, tuple | list) and len(given) == 2:
        given = dict(zip(_SPACES, given))
    if not isinstance(given, Mapping):
        expected = 'a dict with "observation", "action" and "agents"'
        raise SettingsError(f"policies[{name!r}]: expected {expected}")
    policy = dict(given)
    for key in _SPACES:
        if key in policy:
            policy[key] = as_space(policy[key], f"policies[{name!r}][{key!r}]")
    if isinstance(policy.get("agents"), list | tuple | range):
        policy["agents"] = list(policy["agents"])
    return policy
