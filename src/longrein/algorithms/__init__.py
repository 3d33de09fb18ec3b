"""One file an algorithm: steps in, weights out."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longrein.acting.roster import Role
    from longrein.algorithms.interface import Algorithm
    from longrein.algorithms.settings import AlgorithmSettings
    from longrein.policy.settings import ModelSettings


def make_algorithm(
    settings: AlgorithmSettings, model: ModelSettings, role: Role, seed: int
) -> Algorithm:
    """A learner with fresh weights. Nothing is compiled until its `warm_up` or first update."""
    from longrein.algorithms.backend import start_jax

    start_jax()
    from longrein.algorithms.ppo import PPO

    return PPO(settings, model, role, seed)
