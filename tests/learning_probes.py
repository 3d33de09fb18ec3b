"""Drive an algorithm and its actor on tiny tasks, with no ledger in between.

A task is a generator function of a random generator. It yields a `Turn` for each decision, is sent
the action, and returns the last reward.
"""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from longrein.acting.actor import Actor
from longrein.acting.roster import PolicySpaces, Role
from longrein.acting.step import Step
from longrein.algorithms import make_algorithm
from longrein.algorithms.interface import Progress
from longrein.algorithms.settings import PPOSettings
from longrein.policy.arrays import to_arrays
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

ACTION_SPACES = {
    "discrete": Discrete(4, start=-2),
    "bounded": Box((2,), 0, 10),
    "unbounded": Box((2,)),
    "half_bounded": Box(low=[5.0, -np.inf], high=[np.inf, -3.0]),
    "narrow_float64": Box((2,), 0.1, 0.3, "float64"),
    "scalar": Box((), -1, 1, "float16"),
    "integer": Box((3,), -2, 3, "int32"),
    "boolean": Box((2,), 0, 1, "bool"),
    "multi_discrete": MultiDiscrete([[2, 2], [5, 3]], start=[[1, 0], [-4, 0]]),
    "multi_binary": MultiBinary((2, 2)),
    "nested": Dict({"go": Tuple([Discrete(3), Box((1,), -1, 1)]), "lamps": MultiBinary(2)}),
}
OBSERVATION_SPACES = {
    "discrete": Discrete(5, start=3),
    "multi_discrete": MultiDiscrete([2, 2, 4], start=[0, 1, -1]),
    "multi_binary": MultiBinary(3),
    "float64": Box((2, 3), dtype="float64"),
    "image": Box((9, 10, 3), 0, 255, "uint8"),
    "channels_first": Box((2, 16, 16), 0, 1),
    "sequence": Sequence(Dict({"at": Box((2,)), "kind": Discrete(3)}), 4),
    "nested": Dict({"a/b": Tuple([Discrete(2), Box((1,), 0, 9, "int64")]), "c": Box((2,))}),
}


class Turn(NamedTuple):
    obs: Any
    reward: float = 0.0
    """For the previous action."""
    elapsed: float | None = None
    """The time that the coming action takes."""
    mask: Any = None
    state: Any = None


class Learner:
    def __init__(self, observation, action, model=None, state=None, seed=0, **settings):
        self.role = Role("p", PolicySpaces(observation, action, state=state))
        self.settings = PPOSettings(**{"batch_size": 256, "minibatch_size": 64} | settings)
        self.algorithm = make_algorithm(self.settings, model or ModelSettings(), self.role, seed)
        self.actor = Actor(self.role, self.algorithm.graph(), self.algorithm.weights(), seed=seed)
        self.rng, self._lives = np.random.default_rng(seed), itertools.count()

    def step(self, obs, **fields):
        return Step("a", "p", self.role.observations.pack(obs, "observation"), **fields)

    def update(self, steps, settings=None, timesteps=0):
        report = self.algorithm.update(steps, settings or self.settings, Progress(timesteps, None))
        self.actor.load(self.algorithm.weights(), self.actor.version + 1)
        return report

    def play(self, task, episodes, greedy=False):
        """Whole episodes, side by side, so that their steps come interleaved."""
        games = [task(self.rng) for _ in range(episodes)]
        live = [(game, self._turn(next(game), life=next(self._lives))) for game in games]
        ready = []
        while live:
            self.actor.choose([step for _, step in live], greedy)
            ready += [step for _, step in live]
            live = [(game, then) for game, step in live if (then := self._advance(game, step))]
        return ready

    def practise(self, task, updates):
        steps = []
        for _ in range(updates):
            while len(steps) < self.settings.batch_size:
                steps += self.play(task, 16)
            report = self.update(steps[: self.settings.batch_size])
            del steps[: self.settings.batch_size]
        return report

    def score(self, task, episodes=200):
        return sum(step.reward for step in self.play(task, episodes, greedy=True)) / episodes

    def _turn(self, turn, **fields):
        step = self.step(turn.obs, elapsed=turn.elapsed, **fields)
        step.mask = None if turn.mask is None else self.role.masks.pack(turn.mask, "mask")
        step.state = None if turn.state is None else self.role.states.pack(turn.state, "state")
        return step

    def _advance(self, game, step):
        try:
            turn = game.send(self.role.actions.unpack(step.action))
        except StopIteration as end:
            step.reward, step.terminated = float(end.value), True
            return None
        then = self._turn(turn, life=step.life, index=step.index + 1, memory=step.next_memory)
        step.reward, step.next_obs, step.next_state = float(turn.reward), then.obs, then.state
        return then


def sample(space, rng):
    """A random value of a space."""
    if isinstance(space, Dict):
        return {key: sample(part, rng) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(sample(part, rng) for part in space.spaces)
    if isinstance(space, Sequence):
        return [sample(space.space, rng) for _ in range(rng.integers(space.max_length + 1))]
    if isinstance(space, Box):
        low, high = space.bounds()
        return rng.uniform(np.maximum(low, -50), np.minimum(high, 255)).astype(space.dtype)
    if isinstance(space, MultiBinary):
        return rng.integers(2, size=space.n)
    return space.start + rng.integers(space.n if isinstance(space, Discrete) else space.nvec)


def shaken(acting, rng, size=0.3):
    """Weights far from their start, where every action is nearly as likely as any other."""
    policy = jax.tree.map(lambda x: x + rng.normal(0, size, x.shape).astype("f4"), acting.policy)
    return to_arrays(acting._replace(policy=policy))
