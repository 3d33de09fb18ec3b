"""A PettingZoo environment of 1,000 agents, each paid for naming the sign of what it sees."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from tasks import EPISODE_STEPS

AGENTS = 1000
OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (4,), np.float32), Discrete(2)


class Crowd(ParallelEnv):
    metadata = {"name": "crowd"}
    render_mode = None
    possible_agents = [f"walker_{index}" for index in range(AGENTS)]

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self.agents, self._steps = list(self.possible_agents), 0
        self._draws = np.random.default_rng(seed)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents, self._steps = self.agents, self._steps + 1
        rewards = {agent: float(actions[agent] == side) for agent, side in zip(agents, self._sides)}
        observations, over = self._observe(), self._steps == EPISODE_STEPS
        if over:
            self.agents = []
        ends = dict.fromkeys(agents, False), dict.fromkeys(agents, over)
        return observations, rewards, *ends, {agent: {} for agent in agents}

    def _observe(self):
        views = self._draws.standard_normal((AGENTS, 4), np.float32)
        self._sides = (views[:, 0] > 0).tolist()
        return dict(zip(self.agents, views))
