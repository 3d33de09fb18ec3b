"""Soft actor-critic (Haarnoja et al. 2018), with a learned temperature and n-step targets.

The actor and both critics read one encoder, which only the critics train (Yarats et al. 2021).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.batches import vectors_of
from longrein.algorithms.interface import Arrays
from longrein.algorithms.off_policy import Knobs, NormedMLP, OffPolicy, dense_layers, value_network
from longrein.algorithms.replay_buffer import Sample
from longrein.algorithms.replay_settings import SACSettings
from longrein.errors import SettingsError
from longrein.policy.acting import Acting
from longrein.policy.actions import ActionLayout, limits
from longrein.policy.columns import network_columns
from longrein.policy.encoder import Encoder
from longrein.policy.layers import MLP
from longrein.policy.network import Decision
from longrein.policy.normaliser import Scales, scales_of
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box

_FIRST_TEMPERATURE = 0.1
_LOG_STD_LIMITS = (-8.0, 2.0)
_LOG_DENSITY_AT_ZERO = -0.5 * math.log(2 * math.pi)


class SquashedPolicy(eqx.Module):
    """A Gaussian, bent by tanh into the bounds."""

    encoder: Encoder
    squashed: MLP
    """Each number's mean, and then each one's spread."""
    layout: ActionLayout = eqx.field(static=True)

    def noise_sizes(self) -> dict[str, int]:
        return {"normal": self.layout.numbers}

    def decide(self, features: Array, mask: Any, noise: dict[str, Array]) -> Decision:
        mean, spread = jnp.split(self.squashed(features), 2)
        least, most = _LOG_STD_LIMITS
        # A smooth clamp, so that the spread can come back from a limit. 0 gives 0.
        log_std = least + (most - least) * jax.nn.sigmoid(spread + math.log(-least / most))
        normal = noise["normal"]
        drawn = mean + jnp.exp(log_std) * normal
        size = jnp.abs(drawn)
        log_slope = 2 * (math.log(2) - size - jnp.log(1 + jnp.exp(-2 * size)))  # log(1 − tanh²)
        logp = _LOG_DENSITY_AT_ZERO - 0.5 * normal * normal - log_std - log_slope
        return Decision(None, jnp.tanh(drawn), logp.sum(keepdims=True))


class Networks(NamedTuple):
    policy: SquashedPolicy
    critics: list[MLP | NormedMLP]
    log_temperature: Any


def soft_loss(
    networks: Networks, slow: Networks, scales: Scales, sample: Sample, noise: Array, knobs: Knobs
) -> tuple[Array, Array]:
    """The sum of three losses, each of which reaches only its own weights.

    critics      (Qᵢ(sₜ, aₜ) − rₜ₊₁…ₜ₊ₙ − γⁿ (minⱼ Q_slow,ⱼ(sₜ₊ₙ, a) − α log π(a | sₜ₊ₙ)))²
    actor        α log π(a | sₜ) − minⱼ Qⱼ(sₜ, a)
    temperature  log α (entropy − target entropy)
    """
    policy, temperature = networks.policy, lax.stop_gradient(jnp.exp(networks.log_temperature))

    def values(critics: list[Any], features: Array, action: Array) -> list[Array]:
        return [critic(jnp.concatenate([features, action], 1))[:, 0] for critic in critics]

    def soft_value(critics: list[Any], features: Array, normal: Array) -> tuple[Array, Array]:
        _, action, logp = jax.vmap(policy.decide)(features, None, {"normal": normal})
        return jnp.minimum(*values(critics, features, action)) - temperature * logp[:, 0], logp

    now, later = jnp.split(noise, 2, 1)
    next_features = slow.policy.encoder.perceive_all(scales, sample.next_obs)
    next_value, _ = soft_value(slow.critics, next_features, later)
    target = lax.stop_gradient(sample.reward + sample.discount * next_value)
    features = policy.encoder.perceive_all(scales, sample.obs)
    first, second = values(networks.critics, features, sample.action)
    q_loss = (jnp.square(first - target) + jnp.square(second - target)).mean() / 2

    value, logp = soft_value(*lax.stop_gradient((networks.critics, features)), now)
    policy_loss, entropy = -value.mean(), lax.stop_gradient(-logp.mean())
    surplus = entropy / policy.layout.numbers - knobs["target_entropy"]
    figures = jnp.stack([q_loss, first.mean(), policy_loss, entropy, temperature])
    return q_loss + policy_loss + networks.log_temperature * surplus, figures


class SAC(OffPolicy[SACSettings]):
    loss = staticmethod(soft_loss)
    figures = ("q_loss", "q_mean", "policy_loss", "entropy", "temperature")

    def __init__(self, settings: SACSettings, model: ModelSettings, role: Role, seed: int) -> None:
        self._layout = layout = _bounded_layout(role)
        self.noise_size = 2 * layout.numbers
        rng = np.random.default_rng(seed)
        encoder = Encoder(role.observations, model, rng)
        hidden, activation = dense_layers(model)
        mlp = MLP([encoder.size, *hidden, 2 * layout.numbers], activation, rng, output_gain=0.01)
        inputs = encoder.size + layout.numbers
        networks = Networks(
            SquashedPolicy(encoder, mlp, layout),
            [value_network(inputs, 1, settings, model, rng) for _ in range(2)],
            np.array(math.log(_FIRST_TEMPERATURE), np.float32),
        )
        super().__init__(networks, settings, role, rng)

    def acting(self) -> Acting:
        return Acting(self._state.slow.policy, scales_of(self._state.normaliser))

    def adopt(self, weights: Arrays) -> None:
        policy, normaliser = self._adopted(weights)
        self._start_from(self._state.slow._replace(policy=policy), normaliser)

    def actions_of(self, steps: list[Step]) -> NDArray[Any]:
        """The policy's own draw where there is one, since a box of integers rounds it."""
        columns = network_columns(self._role.actions, [step.action for step in steps])
        draws = vectors_of([step.draw for step in steps], self._layout.numbers)
        drawn = np.array([[step.draw is not None] for step in steps])
        assert draws is not None
        return np.where(drawn, draws, self._layout.from_columns(columns)[1])

    def own_knobs(self, settings: SACSettings, timesteps: int) -> dict[str, float]:
        return {"target_entropy": settings.target_entropy}


def _bounded_layout(role: Role) -> ActionLayout:
    layout = ActionLayout.of(role.actions)
    for leaf, slot in zip(role.actions.leaves, layout.slots):
        if not isinstance(leaf.space, Box):
            raise SettingsError(
                f"policy {role.name!r}: sac needs continuous actions, but the action space has "
                "discrete choices; use dqn or ppo"
            )
        low, high = limits(leaf.space)
        if (np.ravel(high / 2 - low / 2) > slot.radius).any():
            raise SettingsError(
                f"policy {role.name!r}: sac keeps actions within their bounds, but the action "
                "space lacks some; give its low and high, or use ppo"
            )
    return layout
