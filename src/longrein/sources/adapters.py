"""Gymnasium and PettingZoo environments, each turned into the same stream of turns."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
import numpy as np

from longrein.acting.roster import MASK_KEY, SOLE_AGENT
from longrein.acting.step import Step
from longrein.errors import SimulatorError
from longrein.ledger.episode import OpenEpisode
from longrein.spaces.codec import shown


class Turn(msgspec.Struct, gc=False):
    """What an environment did since it was last given actions; by agent, where they are named."""

    observation: Any
    mask: Any = None
    reward: Any = None
    info: Any = None
    over: bool = False
    truncated: bool = False
    endings: list[tuple[str, Any, bool]] | None = None
    """Each agent that ended, with its last observation and whether it was truncated."""
    state: Any = None
    time: Any = None


def play(episode: OpenEpisode, turn: Turn) -> list[Step] | None:
    """Tell the ledger of a turn. Returns the steps that need actions, or None once it is over."""
    if turn.reward is not None:
        if episode.cast.ended and turn.observation:  # Those who are back are paid in a new life.
            episode.cast.ended -= turn.observation.keys()
        episode.log_returns(turn.reward, turn.info)
    if turn.endings and turn.over and all(truncated for _, _, truncated in turn.endings):
        # In one call, so that a critic which sees teammates bootstraps from the whole team.
        seen = {agent: last for agent, last, _ in turn.endings if last is not None}
        episode.end(seen, True, None, turn.time, turn.state)
        return None
    if turn.endings:
        _end_agents(episode, turn)
    if turn.over:
        episode.end(turn.observation, turn.truncated, turn.mask, turn.time)
        return None
    return episode.cast.steps(turn.observation, turn.mask, turn.time, turn.state)


def _end_agents(episode: OpenEpisode, turn: Turn) -> None:
    for agent, observation, truncated in turn.endings or ():
        if agent in episode.cast.living:
            episode.end_agent(agent, observation, truncated, None, turn.time, turn.state)


class Adapter(Protocol):
    env: Any
    multi_agent: bool
    keep_info: bool
    keep_state: bool
    time_key: str | None

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        """Each known agent's observation and action space."""

    def reset(self, seed: int | None, options: Any = None) -> Turn: ...

    def begin(self, reset_result: Any) -> Turn:
        """The first turn, from what the environment's reset returned."""

    def step(self, action: Any) -> Turn: ...


class _Base:
    keep_info = True
    """Whether anything reads infos. Copying them is most of the cost of a light environment."""
    keep_state = False
    time_key: str | None = None

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: Any = None) -> Turn:
        arguments = {} if options is None else {"options": options}
        return self.begin(self.env.reset(seed=seed, **arguments))

    def begin(self, reset_result: Any) -> Turn:
        raise NotImplementedError

    def _time(self, *infos: Any) -> Any:
        for info in infos:
            if self.time_key in (info or ()):
                return info[self.time_key]
        raise SimulatorError(f"env.time_key: an info from reset or step has no {self.time_key!r}")


class GymnasiumAdapter(_Base):
    multi_agent = False

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        return {SOLE_AGENT: (self.env.observation_space, self.env.action_space)}

    def begin(self, reset_result: Any) -> Turn:
        if not isinstance(reset_result, tuple | list) or len(reset_result) != 2:
            raise SimulatorError(f"reset: expected (observation, info), got {shown(reset_result)}")
        observation, info = reset_result
        time = self.time_key and self._time(info)
        return Turn(observation, info.get(MASK_KEY) if info else None, time=time)

    def step(self, action: Any) -> Turn:
        result = self.env.step(action)
        if result is None or len(result) != 5 or result[1] is None:
            expected = "(observation, reward, terminated, truncated, info)"
            raise SimulatorError(f"step: expected {expected}, got {shown(result)}")
        observation, reward, terminated, truncated, info = result
        return Turn(
            observation,
            info.get(MASK_KEY) if info else None,
            float(reward) if isinstance(reward, float | int) else reward,
            info if self.keep_info else None,
            terminated or truncated,
            not terminated,
            None,
            None,
            self.time_key and self._time(info),
        )


class _PettingZoo(_Base):
    multi_agent = True

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        env = self.env
        agents = getattr(env, "possible_agents", None)
        if not agents:
            env.reset(seed=0)
            agents = env.agents
        return {str(a): (env.observation_space(a), env.action_space(a)) for a in agents}

    def _complete(self, turn: Turn, over: bool) -> Turn:
        masks = {
            agent: info[MASK_KEY]
            for agent, info in turn.info.items()
            if agent in turn.observation and isinstance(info, Mapping) and MASK_KEY in info
        }
        turn.mask = masks or None
        turn.time = self.time_key and self._time(*turn.info.values())
        turn.info = turn.info if self.keep_info else None
        if over:
            turn.over, turn.observation = True, None
        return turn


class ParallelAdapter(_PettingZoo):
    _playing: dict[str, Any]  # By name, since the environment's own ids need not be text.

    def begin(self, reset_result: Any) -> Turn:
        observations, infos = reset_result
        self._playing = {}
        turn = self._turn(observations, {}, {}, {}, infos or {})
        turn.reward = None
        return turn

    def step(self, action: Any) -> Turn:
        return self._turn(*self.env.step({self._playing[name]: action[name] for name in action}))

    def _turn(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> Turn:
        before = self._playing
        self._playing = playing = {
            str(agent): agent
            for agent in self.env.agents
            if not (terminated.get(agent) or truncated.get(agent))
        }
        turn = Turn(
            {name: observations[a] for name, a in playing.items() if a in observations},
            reward={str(agent): reward for agent, reward in rewards.items()},
            info={name: infos[a] for name, a in (before | playing).items() if a in infos},
            endings=[
                (name, observations.get(a), bool(truncated.get(a)) and not terminated.get(a))
                for name, a in before.items()
                if name not in playing
            ],
            state=self.env.state() if self.keep_state else None,
        )
        turn = self._complete(turn, over=not playing)
        return _without_idle_agents(turn) if playing else turn


def _without_idle_agents(turn: Turn) -> Turn:
    """In a parallel game that is played in turns, those who must wait have no legal action."""
    masks = turn.mask or {}
    carried = {name: x.get(MASK_KEY) for name, x in turn.observation.items() if type(x) is dict}
    idle = [name for name, mask in (carried | masks).items() if _allows_nothing(mask)]
    if len(idle) < len(turn.observation):
        for name in idle:
            del turn.observation[name]
            masks.pop(name, None)
    return turn


def _allows_nothing(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) and not mask.any()


class AecAdapter(_PettingZoo):
    def begin(self, reset_result: Any) -> Turn:
        return self._next_live_agent()

    def step(self, action: Any) -> Turn:
        (chosen,) = action.values()
        self.env.step(chosen)
        return self._next_live_agent()

    def _next_live_agent(self) -> Turn:
        env, endings = self.env, list[tuple[str, Any, bool]]()
        turn = Turn({}, reward={}, info={}, endings=endings)
        turn.state = env.state() if self.keep_state else None
        while env.agents:
            name = str(env.agent_selection)
            observation, reward, terminated, truncated, turn.info[name] = env.last()
            turn.reward[name] = turn.reward.get(name, 0) + reward
            if not (terminated or truncated):
                turn.observation[name] = observation
                break
            # Copied, since the next agent's observation may reuse the array.
            endings.append((name, copy.deepcopy(observation), not terminated))
            env.step(None)
        return self._complete(turn, over=not env.agents)
