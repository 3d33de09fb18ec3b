"""RLlib's ExternalEnv classes: an environment whose own `run` loop asks for actions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from longrein.acting.roster import SOLE_POLICY
from longrein.client.policy_client import EpisodeId, PolicyClient
from longrein.errors import SimulatorError, TrainingFinished
from longrein.spaces import as_space

if TYPE_CHECKING:
    from longrein.training.config import Config


def _forwarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def forward(self: ExternalEnv, *arguments: Any, **keywords: Any) -> Any:
        if self._policy_client is None:
            raise SimulatorError(
                f"{type(self).__name__} is not connected: name it as env.id, "
                f"and call {method.__name__} from run()"
            )
        return method(self._policy_client, *arguments, **keywords)

    return forward


class ExternalEnv:
    """Subclass it, write `run`, and name it as `env.id`. The other methods are PolicyClient's."""

    action_space: Any = None
    observation_space: Any = None
    _policy_client: PolicyClient | None = None

    def __init__(
        self, action_space: Any = None, observation_space: Any = None, max_concurrent: Any = None
    ) -> None:
        """Without spaces, the settings must give them. As in RLlib, `max_concurrent` is unused."""
        if action_space is not None or observation_space is not None:
            self.action_space, self.observation_space = action_space, observation_space

    def run(self) -> None:
        """Play episodes. When the run stops, a call raises TrainingFinished: let it pass."""
        raise SimulatorError(f"{type(self).__name__} needs a run() method that plays episodes")

    start_episode = _forwarded(PolicyClient.start_episode)
    get_action = _forwarded(PolicyClient.get_action)
    log_action = _forwarded(PolicyClient.log_action)
    log_returns = _forwarded(PolicyClient.log_returns)
    log_metric = _forwarded(PolicyClient.log_metric)
    log_media = _forwarded(PolicyClient.log_media)
    end_agent = _forwarded(PolicyClient.end_agent)
    end_episode = _forwarded(PolicyClient.end_episode)
    assignment = _forwarded(PolicyClient.assignment)

    def _declared_spaces(self, config: Config) -> dict[str, Any]:
        return {"observation_space": self.observation_space, "action_space": self.action_space}


class ExternalMultiAgentEnv(ExternalEnv):
    """Its calls carry dicts keyed by agent. Each space is one for all, or such a dict."""

    def get_action(
        self, episode_id: EpisodeId, observation_dict: Any, *more: Any, **options: Any
    ) -> Any:
        return super().get_action(episode_id, observation_dict, *more, **options)

    def log_action(
        self,
        episode_id: EpisodeId,
        observation_dict: Any,
        action_dict: Any,
        *more: Any,
        **options: Any,
    ) -> None:
        super().log_action(episode_id, observation_dict, action_dict, *more, **options)

    def log_returns(
        self,
        episode_id: EpisodeId,
        reward_dict: Any,
        info_dict: Any = None,
        multiagent_done_dict: Any = None,
    ) -> None:
        super().log_returns(episode_id, reward_dict, info_dict, multiagent_done_dict)

    def end_episode(
        self, episode_id: EpisodeId, observation_dict: Any = None, *more: Any, **options: Any
    ) -> None:
        super().end_episode(episode_id, observation_dict, *more, **options)

    def _declared_spaces(self, config: Config) -> dict[str, Any]:
        from longrein.training.layouts import from_env

        spaces = {"observation": self.observation_space, "action": self.action_space}
        keyed = {name: space for name, space in spaces.items() if _is_keyed_by_agent(space)}
        if not keyed:
            names = config.policies or [SOLE_POLICY]
            lacking = [name for name in names if config.policy(name).observation is None]
            known = self.observation_space is not None and lacking
            return {"policies": dict.fromkeys(lacking, spaces) if known else None}
        ids = [list(space) for space in keyed.values()]
        if set(ids[0]) != set(ids[-1]):
            raise SimulatorError(f"observation_space has agents {ids[0]}, action_space {ids[-1]}")

        def own(name: str, agent: Any) -> Any:
            given = keyed[name][agent] if name in keyed else spaces[name]
            return as_space(given, f"the {name} space of agent {agent!r}")

        agents = {str(agent): (own("observation", agent), own("action", agent)) for agent in ids[0]}
        policies = {
            name: {"observation": p.observation, "action": p.action, "agents": p.agents}
            for name, p in from_env(config, True, agents, None).policies.items()
        }
        return {"policies": policies}


def run_external(env: ExternalEnv, address: str, token: str | None, config: Config) -> None:
    """Connect `env` to a server, and let it run until it returns or training has finished."""
    with (
        contextlib.suppress(TrainingFinished),
        PolicyClient(
            address, token=token, name=type(env).__name__, **env._declared_spaces(config)
        ) as client,
    ):
        env._policy_client = client
        env.run()


def _is_keyed_by_agent(space: Any) -> bool:
    """Gymnasium's Dict is no dict, and a space in plain form names its type."""
    return isinstance(space, dict) and not isinstance(space.get("type"), str)
