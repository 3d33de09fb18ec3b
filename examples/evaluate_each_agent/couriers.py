"""The environment: a courier on a street walks to one address after another.

Each of the couriers has a stride of its own. The environment keeps statistics on the one in play.
"""

import gymnasium
import numpy as np

STRIDES = [0.05, 0.1, 0.2]
SHIFT_STEPS = 50


class Couriers(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-2, 2, (1,))  # How far ahead the address is.
    action_space = gymnasium.spaces.Discrete(2)  # Back, or ahead.

    def __init__(self):
        self.tested = None
        self.stats = {}

    def test_agent(self, courier):
        """Play this courier from now on, instead of a random one."""
        self.tested = courier

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        courier = self.np_random.integers(len(STRIDES)) if self.tested is None else self.tested
        self.stride, self.steps = STRIDES[courier], 0
        self.position, self.address = self.np_random.random(2)
        self.stats.update(deliveries=0, distance=0.0)
        return self._observation(), {}

    def step(self, action):
        before = abs(self.address - self.position)
        self.position = np.clip(
            self.position + (self.stride if action else -self.stride), -0.5, 1.5
        )
        after = abs(self.address - self.position)
        self.steps += 1
        self.stats["distance"] += self.stride
        if after <= self.stride / 2:
            self.stats["deliveries"] += 1
            self.address = self.np_random.random()
        reward = (before - after) / self.stride
        return self._observation(), reward, False, self.steps == SHIFT_STEPS, {}

    def _observation(self):
        return np.array([self.address - self.position], np.float32)
