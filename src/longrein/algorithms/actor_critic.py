"""A stochastic policy beside a critic: their batches, and the advantages of their steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.batches import (
    by_life,
    discounts_of,
    floats,
    masks_of,
    vectors_of,
)
from longrein.algorithms.returns import ReturnScale, advantages, mean_and_std
from longrein.policy.columns import network_columns
from longrein.policy.encoder import Encoder
from longrein.policy.layers import MLP, Rng
from longrein.policy.network import Distribution, Policy, dense_layers
from longrein.policy.normaliser import (
    Scales,
)
from longrein.policy.settings import ModelSettings
from longrein.spaces import Codec

SEQUENCE_LENGTH = 32
"""How many steps back a memory's gradients reach."""
_MOST_IMPORTANCE = 2.0


class Networks(NamedTuple):
    policy: Policy
    critic: MLP
    """It reads the policy's features, and the global state's if there is one."""
    state_encoder: Encoder | None


def new_networks(role: Role, model: ModelSettings, states: Codec | None, rng: Rng) -> Networks:
    policy = Policy(role, model, rng)
    state_encoder = Encoder(states, ModelSettings(), rng) if states else None
    hidden, activation = dense_layers(model)
    inputs = policy.encoder.size + (state_encoder.size if state_encoder else 0)
    return Networks(policy, MLP([inputs, *hidden, 1], activation, rng, 0.0), state_encoder)


class Rows(NamedTuple):
    """What the networks read. What a policy lacks is None."""

    obs: Any
    state: Any
    mask: Any
    memory: Any
    fresh: Any
    """Whether the row before is not this life's previous step."""
    choices: Any
    numbers: Any


class Batch(NamedTuple):
    rows: Rows
    next_obs: Any
    next_state: Any
    logp: Any
    reward: Any
    discount: Any
    count: Any
    """How many rows are real. The others repeat the last, and weigh nothing."""


class Batches:
    """Pads steps to `capacity` rows: whole minibatches of `width`, in sequences of `length`."""

    def __init__(self, role: Role, networks: Networks, size: int, minibatch_size: int) -> None:
        self._role, self._policy = role, networks.policy
        self._states = role.states if networks.state_encoder else None
        minibatches = -(-size // minibatch_size)
        width = -(-size // minibatches)
        self.length = min(SEQUENCE_LENGTH, width) if self._policy.encoder.memory_size else 1
        self.width = -(-width // self.length) * self.length
        self.capacity = minibatches * self.width

    def of(self, steps: list[Step], gamma: float, time_unit: float) -> Batch:
        role, policy = self._role, self._policy
        count = len(steps)
        steps, follows = by_life(steps)
        padding = self.capacity - count
        steps += steps[-1:] * padding
        state = next_state = None
        if self._states:
            blank = bytes(self._states.dtype.itemsize)
            state = network_columns(self._states, [s.state or blank for s in steps])
            following = [s.next_state or s.state or blank for s in steps]
            next_state = network_columns(self._states, following)
        actions = network_columns(role.actions, [step.action for step in steps])
        rows = Rows(
            network_columns(role.observations, [step.obs for step in steps]),
            state,
            masks_of([step.mask for step in steps], role.masks.size),
            vectors_of([step.memory for step in steps], policy.encoder.memory_size),
            np.concatenate([~follows, np.ones(padding, bool)]),
            policy.layout.from_columns(actions)[0],
            vectors_of([step.draw for step in steps], policy.layout.numbers),
        )
        return Batch(
            rows,
            network_columns(role.observations, [step.next_obs or step.obs for step in steps]),
            next_state,
            floats([step.logp for step in steps]),
            floats([step.reward for step in steps]),
            discounts_of(steps, gamma, time_unit),
            np.float32(count),
        )


def targets_of(
    networks: Networks,
    returns: ReturnScale,
    scales: tuple[Scales, Scales],
    batch: Batch,
    gae_lambda: Array,
    width: int,
    length: int,
) -> tuple[Array, ReturnScale, Array]:
    """For each row: the log-probability now, importance, advantage and scaled value target."""

    def look(part: tuple[Rows, Any, Any]) -> Array:
        rows, next_obs, next_state = part
        logp, _, value, memory = evaluate(networks, scales, rows, length)
        encoder = networks.policy.encoder
        features, _ = jax.vmap(encoder.recall)(encoder.perceive_all(scales[0], next_obs), memory)
        return jnp.stack([logp, value, _value(networks, scales[1], features, next_state)], 1)

    # A minibatch at a time, as a whole batch of images would take gigabytes.
    seen = (batch.rows, batch.next_obs, batch.next_state)
    parts = jax.tree.map(lambda x: x.reshape(len(x) // width, width, *x.shape[1:]), seen)
    logp, output, next_output = lax.map(look, parts).reshape(-1, 3).T
    value, next_value = returns.raw(output), returns.raw(next_output)

    trace = gae_lambda * jnp.append(~batch.rows.fresh[1:], False)
    advantage = advantages(batch.reward, batch.discount, trace, value, next_value)
    target = value + advantage
    weight = (jnp.arange(len(target)) < batch.count) / batch.count
    mean, std = mean_and_std(jnp.stack([advantage, target, output]), weight)
    returns = returns.fitted(mean[1], std[1], batch.count, mean[2])
    explained = 1 - jnp.minimum(jnp.square(std[0] / (std[1] + 1e-4 * returns.unit)), 2)
    importance = jnp.minimum(jnp.exp(logp - batch.logp), _MOST_IMPORTANCE)
    # The floor keeps a solved task's leftover noise from being blown up into a signal.
    advantage = (advantage - mean[0]) / jnp.maximum(std[0], 0.1 * returns.unit)
    return jnp.stack([logp, importance, advantage, returns.scaled(target)], 1), returns, explained


def evaluate(
    networks: Networks,
    scales: tuple[Scales, Scales],
    rows: Rows,
    length: int,
    measure: Callable[[Distribution], Any] = Distribution.entropy,
) -> tuple[Array, Any, Array, Any]:
    """Each row's log-probability, `measure` of its distribution, scaled value and next memory."""
    policy = networks.policy
    features, memory = policy.encoder.unroll(scales[0], rows.obs, rows.memory, rows.fresh, length)

    def judge(features: Array, mask: Any, choices: Any, numbers: Any) -> tuple[Array, Array]:
        distribution = policy.distribution(features, mask)
        return distribution.log_prob(choices, numbers)[0], measure(distribution)

    logp, measured = jax.vmap(judge)(features, rows.mask, rows.choices, rows.numbers)
    return logp, measured, _value(networks, scales[1], features, rows.state), memory


def _value(networks: Networks, scales: Scales, features: Array, state: Any) -> Array:
    if networks.state_encoder:
        shared = networks.state_encoder.perceive_all(scales, state)
        features = jnp.concatenate([features, shared], 1)
    return networks.critic(features)[:, 0]
