"""Deep Q-learning (Mnih et al. 2015), with double, dueling and n-step targets.

An action of several choices is worth the state's value plus an advantage for each choice (after
Tavakoli et al. 2018), so the best one is found choice by choice.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.interface import Arrays
from longrein.algorithms.off_policy import Knobs, NormedMLP, OffPolicy, value_network
from longrein.algorithms.replay_buffer import Sample
from longrein.algorithms.replay_settings import DQNSettings
from longrein.algorithms.schedules import value_at
from longrein.errors import SettingsError
from longrein.policy.acting import Acting
from longrein.policy.actions import ILLEGAL, ActionLayout, best, cut
from longrein.policy.columns import network_columns
from longrein.policy.encoder import Encoder
from longrein.policy.layers import MLP
from longrein.policy.network import Decision, Distribution
from longrein.policy.normaliser import Scales, scales_of
from longrein.policy.operators import last_axis_pick
from longrein.policy.settings import ModelSettings

_MOST_EPSILON = 0.9999
"""The best action stays the likeliest, so that acting without noise is greedy."""


class QNetwork(eqx.Module):
    encoder: Encoder
    mlp: MLP | NormedMLP
    """An output for each choice, and then the state's value if it is dueling."""
    layout: ActionLayout = eqx.field(static=True)
    dueling: bool = eqx.field(static=True)
    double: bool = eqx.field(static=True)

    def outputs(self, scales: Scales, observations: list[Array]) -> Array:
        """For a minibatch. The other methods take one row of this."""
        return self.mlp(self.encoder.perceive_all(scales, observations))

    def tables(self, outputs: Array, mask: Any) -> list[Array]:
        return self.layout.by_run(outputs[: self.layout.logits], mask)

    def value(self, outputs: Array, choices: Array) -> Array:
        """Q(s, a) = V(s) + Σᵢ (A(s, aᵢ) − mean A(s, ·)), or without dueling Σᵢ A(s, aᵢ)."""
        total = outputs[-1] if self.dueling else jnp.zeros(())
        indices = cut(choices, [run.elements for run in self.layout.runs])
        for table, index in zip(self.tables(outputs, None), indices):
            table -= table.mean(-1, keepdims=True) if self.dueling else 0
            total += last_axis_pick(table, index.reshape(*table.shape[:-1], 1)).sum()
        return total


class EpsilonGreedy(NamedTuple):
    """Each choice is the best legal one or, with a chance of epsilon, any legal one."""

    q: QNetwork
    epsilon: Any

    @property
    def encoder(self) -> Encoder:
        return self.q.encoder

    @property
    def layout(self) -> ActionLayout:
        return self.q.layout

    def noise_sizes(self) -> dict[str, int]:
        return {"gumbel": self.layout.logits}

    def decide(self, features: Array, mask: Any, noise: dict[str, Array]) -> Decision:
        outputs, log_probs = self.q.mlp(features), []
        for table in self.q.tables(outputs, mask):
            legal, top = table > ILLEGAL, table >= table.max(-1, keepdims=True)
            chance = self.epsilon * _shares(legal) + (1 - self.epsilon) * _shares(top)
            log_probs.append(jnp.log(chance))
        return Distribution(self.layout, log_probs, None, None).sample(noise)


def _shares(among: Array) -> Array:
    ones = among.astype(jnp.float32)
    return ones / ones.sum(-1, keepdims=True)


def td_loss(
    q: QNetwork, slow: QNetwork, scales: Scales, sample: Sample, noise: Array, knobs: Knobs
) -> tuple[Array, Array]:
    """(Q(sₜ, aₜ) − rₜ₊₁…ₜ₊ₙ − γⁿ Q_slow(sₜ₊ₙ, a))², where a is the best legal action under Q.

    Squared and not Huber's, which would learn something nearer the median return than the mean.
    """
    later = slow.outputs(scales, sample.next_obs)
    picker = q.outputs(scales, sample.next_obs) if q.double else later
    choices = jax.vmap(lambda outputs, mask: best(q.tables(outputs, mask)))(
        picker, sample.next_mask
    )
    target = sample.reward + sample.discount * jax.vmap(slow.value)(later, choices)
    value = jax.vmap(q.value)(q.outputs(scales, sample.obs), sample.action)
    loss = jnp.square(value - lax.stop_gradient(target)).mean()
    return loss, jnp.stack([loss, value.mean()])


class DQN(OffPolicy[DQNSettings]):
    loss = staticmethod(td_loss)
    figures = ("q_loss", "q_mean")

    def __init__(self, settings: DQNSettings, model: ModelSettings, role: Role, seed: int) -> None:
        self._layout = layout = ActionLayout.of(role.actions)
        if layout.numbers:
            raise SettingsError(
                f"policy {role.name!r}: dqn picks among discrete choices, but the action space "
                "has a box; use sac or ppo"
            )
        rng = np.random.default_rng(seed)
        encoder = Encoder(role.observations, model, rng)
        mlp = value_network(encoder.size, layout.logits + settings.dueling, settings, model, rng)
        q = QNetwork(encoder, mlp, layout, settings.dueling, settings.double)
        super().__init__(q, settings, role, rng)

    def acting(self) -> Acting:
        state = self._state
        epsilon = np.minimum(state.knobs["epsilon"], np.float32([_MOST_EPSILON]))  # type: ignore[arg-type]
        return Acting(EpsilonGreedy(state.slow, epsilon), scales_of(state.normaliser))

    def adopt(self, weights: Arrays) -> None:
        policy, normaliser = self._adopted(weights)
        self._start_from(policy.q, normaliser)

    def actions_of(self, steps: list[Step]) -> NDArray[Any]:
        columns = network_columns(self._role.actions, [step.action for step in steps])
        return self._layout.from_columns(columns)[0]

    def own_knobs(self, settings: DQNSettings, timesteps: int) -> dict[str, float]:
        return {"epsilon": value_at(settings.epsilon, timesteps)}
