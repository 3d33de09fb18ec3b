"""Environments and simulators whose right results are known."""

import os
import random
import sys
import time

import gymnasium
import numpy as np

import longrein


class Echo(gymnasium.Env):
    """Pays back its action, so any rounding in the network shows in the return."""

    observation_space = gymnasium.spaces.Box(-9, 9, (5,))
    action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def __init__(self, bonus=0.0, global_random=False):
        self.bonus, self.global_random = bonus, global_random
        self.stats, self.case, self.fault = {}, None, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = (options or {}).get("length") or int(self.np_random.integers(1, 12))
        self.fault = (options or {}).get("fault")
        self.stats.clear()
        self.stats.update(case=self.case, moves={"count": 0, "left": []})
        return self._observation(), {}

    def step(self, action):
        if self.fault == "raise":
            raise KeyError("no such shelf")
        if self.fault == "die":
            os._exit(7)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "spin":
            sum(range(10**12))  # No signal handler gets a turn inside this call.
        self.left -= self.fault != "endless"
        self.stats["moves"]["count"] += 1
        self.stats["moves"]["left"].append(self.left)
        reward = float("nan") if self.fault == "nan" else float(action.sum()) + self.bonus
        return self._observation(), reward, not self.left, False, {"left": self.left}

    def _observation(self):
        if self.global_random:
            return (np.random.normal(size=5) + random.random()).astype(np.float32)
        return self.np_random.normal(size=5).astype(np.float32)


class Crowded(Echo):
    observation_space = {
        "type": "sequence",
        "space": {"type": "box", "shape": [2]},
        "max_length": 4,
    }

    def _observation(self):
        return list(self.np_random.normal(size=(self.np_random.integers(1, 5), 2)))


def first_free(observation, action_mask):
    return action_mask.index(1)


def play_one(client, crash_on=-1):
    """Its length is its case, or 3. It pays 1 a step, and logs what it was told and did."""
    episode = client.start_episode()
    told, total = client.assignment(episode), 0.0
    rng = np.random.default_rng(told.seed)
    for _ in range(told.case or 3):
        total += float(client.get_action(episode, rng.normal(size=5))[0])
        if told.evaluation and told.case == crash_on:
            os._exit(3)
        client.log_returns(episode, 1.0)
    client.log_metric(episode, "seed", told.seed % 1000)
    client.log_metric(episode, "actions", total)
    client.log_metric(episode, "trial", told.trial)
    if told.evaluation:
        client.log_media(episode, "floor", np.full((4, 4, 3), (told.case or 0) % 256, np.uint8))
    client.end_episode(episode)
    return told


class OwnLoop(longrein.ExternalEnv):
    observation_space, action_space = Echo.observation_space, Echo.action_space

    def run(self):
        while True:
            play_one(self)


if __name__ == "__main__":
    with longrein.PolicyClient() as own:
        try:
            while True:
                play_one(own, crash_on=int(sys.argv[1]))
        except longrein.TrainingFinished:
            pass
