"""One file an algorithm: steps in, weights out."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longrein.acting.roster import Role
    from longrein.algorithms.interface import Algorithm
    from longrein.algorithms.settings import AlgorithmSettings
    from longrein.policy.settings import ModelSettings

_CLASSES = {
    "ppo": "ppo.PPO",
    "dqn": "dqn.DQN",
    "sac": "sac.SAC",
    "bc": "imitation.Imitation",
    "marwil": "imitation.Imitation",
}


def make_algorithm(
    settings: AlgorithmSettings, model: ModelSettings, role: Role, seed: int
) -> Algorithm:
    """A learner with fresh weights. Nothing is compiled until its `warm_up` or first update."""
    from longrein.algorithms.backend import start_jax

    start_jax()
    module, name = _CLASSES[str(settings.__struct_config__.tag)].split(".")
    build = getattr(import_module(f"{__name__}.{module}"), name)
    algorithm: Algorithm = build(settings, model, role, seed)
    return algorithm
