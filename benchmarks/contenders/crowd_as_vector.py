"""Stable-Baselines3 trains one shared policy by seeing each agent as an environment."""

import numpy as np
from crowd import ACTIONS, AGENTS, OBSERVATIONS, Crowd
from stable_baselines3.common.vec_env import VecEnv


class CrowdAsVector(VecEnv):
    def __init__(self):
        self._crowd = Crowd()
        super().__init__(AGENTS, OBSERVATIONS, ACTIONS)

    def reset(self):
        return np.array(list(self._crowd.reset()[0].values()))

    def step_async(self, actions):
        self._actions = dict(zip(self._crowd.agents, actions.tolist()))

    def step_wait(self):
        observations, rewards, _, _, infos = self._crowd.step(self._actions)
        seen, over = np.array(list(observations.values())), not self._crowd.agents
        if over:
            for info, last in zip(infos.values(), seen):
                info.update({"terminal_observation": last, "TimeLimit.truncated": True})
            seen = self.reset()
        return seen, np.array(list(rewards.values())), np.full(AGENTS, over), list(infos.values())

    def get_attr(self, name, indices=None):
        return [getattr(self._crowd, name)] * AGENTS

    def env_is_wrapped(self, wrapper, indices=None):
        return [False] * AGENTS

    close = set_attr = env_method = None
