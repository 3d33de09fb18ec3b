"""The environment: each guard hears a few alarms, and is paid for turning to the loudest."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from longrein.spaces import Box, Sequence

MOST_ALARMS = 8
SHIFT_STEPS = 20


class Guards(ParallelEnv):
    metadata = {"name": "guards"}
    possible_agents = ["north", "east", "south"]

    def observation_space(self, agent):
        return Sequence(Box((2,)), MOST_ALARMS)  # Each alarm's loudness, and its side: 0 or 1.

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self._ring(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {agent: float(actions[agent] == max(self.alarms[agent])[1]) for agent in actions}
        self.steps += 1
        over = self.steps == SHIFT_STEPS
        alarms, ended = self._ring(), dict.fromkeys(actions, over)
        self.agents = [] if over else self.agents
        return alarms, rewards, dict.fromkeys(actions, False), ended, {a: {} for a in actions}

    def _ring(self):
        counts = {agent: self.rng.integers(1, MOST_ALARMS + 1) for agent in self.agents}
        self.alarms = {
            agent: [(self.rng.random(), self.rng.integers(2)) for _ in range(count)]
            for agent, count in counts.items()
        }
        return self.alarms
