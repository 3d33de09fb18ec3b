"""Environments for the sizes that Gymnasium's classic tasks lack. Each costs almost nothing."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

EPISODE_STEPS = 100
METRICS = ["position", "velocity", "angle", "spin", "push"]


class Signs(gymnasium.Env):
    """Pays for naming the side that the observation points to. Subclasses say how it points."""

    action_space = Discrete(2)

    def __init__(self):
        draws = np.random.default_rng(0)
        self._views = [self.view(index % 2, draws) for index in range(64)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._ahead = self.np_random.integers(64, size=EPISODE_STEPS + 1).tolist()
        return self._views[self._ahead[-1]], {}

    def step(self, action):
        reward = float(action == self._ahead.pop() % 2)
        return self._views[self._ahead[-1]], reward, False, len(self._ahead) == 1, {}


class Wide(Signs):
    observation_space = Box(-np.inf, np.inf, (1000,), np.float32)

    def view(self, side, draws):
        return draws.normal(side - 0.5, 1, 1000).astype(np.float32)


class Nested(Signs):
    observation_space = Dict(
        lidar=Box(-np.inf, np.inf, (32,), np.float32),
        pose=Box(-np.inf, np.inf, (6,), np.float32),
        gear=Discrete(5),
    )

    def view(self, side, draws):
        lidar, pose = np.split(draws.normal(side - 0.5, 1, 38).astype(np.float32), [32])
        return {"gear": int(draws.integers(5)), "lidar": lidar, "pose": pose}


class Image(Signs):
    observation_space = Box(0, 255, (84, 84, 3), np.uint8)

    def view(self, side, draws):
        image = draws.integers(32, size=(84, 84, 3), dtype=np.uint8)
        row, column = draws.integers(72), 42 * side + draws.integers(30)
        image[row : row + 12, column : column + 12] = 255
        return image


class Heavy(gymnasium.Wrapper):
    """CartPole with about a millisecond of Python in each step, cut at 50 steps."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=50))

    def step(self, action):
        sum(index * index for index in range(25_000))
        return self.env.step(action)


class Measured(gymnasium.Wrapper):
    """CartPole with five numbers in each step's info."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        info = dict(zip(METRICS, [*observation.tolist(), float(action)]))
        return observation, reward, terminated, truncated, info


def make(task):
    """A class of this file, or a Gymnasium id."""
    return (
        globals()[task]() if task in globals() else gymnasium.make(task, disable_env_checker=True)
    )
