"""Proximal policy optimisation (Schulman et al. 2017), for batches that are a little stale.

Collecting goes on during an update, so the weights that chose a batch are older than those that
learn from it. The ratio is therefore clipped around the weights at the update's start, and each
step is weighted by how much likelier they make its action (Hilton et al. 2022).
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.batches import (
    by_life,
    discounts_of,
    floats,
    masks_of,
    shuffled_minibatches,
    vectors_of,
)
from longrein.algorithms.interface import Arrays, Progress
from longrein.algorithms.optimiser import adam_step, all_finite, new_adam, unravelled
from longrein.algorithms.returns import ReturnScale, advantages, mean_and_std
from longrein.algorithms.schedules import value_at
from longrein.algorithms.settings import PPOSettings
from longrein.errors import SettingsError, StorageError
from longrein.policy.acting import Acting, acting_graph
from longrein.policy.arrays import from_arrays, to_arrays
from longrein.policy.columns import network_columns
from longrein.policy.encoder import Encoder
from longrein.policy.layers import MLP
from longrein.policy.network import Policy, dense_layers
from longrein.policy.normaliser import (
    Normaliser,
    Scales,
    adopted,
    new_normaliser,
    observed,
    scales_of,
)
from longrein.policy.settings import ModelSettings

SEQUENCE_LENGTH = 32
"""How many steps back a memory's gradients reach."""
_REPORTED = (
    *("policy_loss", "value_loss", "entropy", "kl", "clip_fraction"),
    *("explained_variance", "lr", "entropy_coeff"),
)
_MOST_IMPORTANCE = 2.0
_EPOCHS_ROOM = 32
"""The update is compiled for a multiple of this many, so that `epochs` can change."""


class Networks(NamedTuple):
    policy: Policy
    critic: MLP
    """It reads the policy's features, and the global state's if there is one."""
    state_encoder: Encoder | None


class State(NamedTuple):
    networks: Networks
    adam: Any
    returns: ReturnScale
    normaliser: Normaliser
    state_normaliser: Normaliser
    random: Any
    """The seed of the next update's shuffles."""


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


class Knobs(NamedTuple):
    lr: Any
    gae_lambda: Any
    clip: Any
    max_kl: Any
    entropy_coeff: Any
    value_coeff: Any
    max_grad_norm: Any


class PPO:
    def __init__(self, settings: PPOSettings, model: ModelSettings, role: Role, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._states = states = role.states if settings.critic == "central" else None
        policy = Policy(role, model, rng)
        state_encoder = Encoder(states, ModelSettings(), rng) if states else None
        hidden, activation = dense_layers(model)
        inputs = policy.encoder.size + (state_encoder.size if state_encoder else 0)
        networks = Networks(policy, MLP([inputs, *hidden, 1], activation, rng, 0.0), state_encoder)
        self._state = State(
            networks,
            new_adam(networks),
            ReturnScale.new(),
            new_normaliser(role.observations),
            new_normaliser(states) if states else {},
            rng.integers(2**63, size=2),
        )
        self._role, self._settings = role, settings
        minibatches = -(-settings.batch_size // settings.minibatch_size)
        width = -(-settings.batch_size // minibatches)
        self._length = min(SEQUENCE_LENGTH, width) if policy.encoder.memory_size else 1
        self._width = -(-width // self._length) * self._length
        self._capacity = minibatches * self._width

    def acting(self) -> Acting:
        return Acting(self._state.networks.policy, scales_of(self._state.normaliser))

    def graph(self) -> bytes:
        return acting_graph(self.acting(), self._role)

    def weights(self) -> Arrays:
        return to_arrays(self.acting())

    def state(self) -> Arrays:
        return to_arrays(self._state)

    def restore(self, state: Arrays) -> None:
        self._state = from_arrays(self._state, state, StorageError, "the checkpoint")

    def adopt(self, weights: Arrays) -> None:
        policy, scales = from_arrays(self.acting(), weights, SettingsError, "init_from: that run")
        networks = self._state.networks._replace(policy=policy)  # type: ignore[arg-type]
        self._state = self._state._replace(networks=networks, normaliser=adopted(scales))

    def warm_up(self) -> None:
        role = self._role
        blank = Step("", "", bytes(role.observations.dtype.itemsize), logp=0.0)
        blank.action = bytes(role.actions.dtype.itemsize)
        self._learn([blank], self._settings, Progress(0, None))

    def update(
        self, steps: list[Step], settings: PPOSettings, progress: Progress
    ) -> dict[str, float]:
        state, report = self._learn(steps, settings, progress)
        if not all_finite((state, list(report.values()))):
            return {"lr": report["lr"], "discarded": 1.0}
        self._state = state
        return report | {"discarded": 0.0}

    def _learn(
        self, steps: list[Step], settings: PPOSettings, progress: Progress
    ) -> tuple[State, dict[str, float]]:
        role, state, count = self._role, self._state, len(steps)
        batch = self._batch(steps, settings)
        seen = [column[:count] for column in batch.rows.obs]
        normaliser = observed(state.normaliser, role.observations, seen)
        state_normaliser = state.state_normaliser
        if self._states:
            seen = [column[:count] for column in batch.rows.state]
            state_normaliser = observed(state_normaliser, self._states, seen)

        rng = np.random.default_rng(state.random)
        passes = [
            shuffled_minibatches(rng, count, self._width, self._length)
            for _ in range(settings.epochs)
        ]
        room = -(-settings.epochs // _EPOCHS_ROOM) * _EPOCHS_ROOM
        order = np.zeros((room * self._capacity // self._width, self._width), np.int32)
        used = len(passes) * len(passes[0])
        order[:used] = np.concatenate(passes)

        knobs = Knobs(
            value_at(settings.lr, progress.timesteps),
            settings.gae_lambda,
            settings.clip,
            settings.max_kl,
            value_at(settings.entropy_coeff, progress.timesteps),
            settings.value_coeff,
            settings.max_grad_norm,
        )
        knobs = Knobs(*floats(knobs))
        scales = (scales_of(normaliser), scales_of(state_normaliser))
        learned = (state.networks, state.adam, state.returns)
        results = learn(*learned, scales, batch, order, np.int32(used), knobs, length=self._length)
        weights, adam, returns, figures = jax.tree.map(np.asarray, results)
        networks = unravelled(weights, state.networks)
        random = rng.integers(2**63, size=2)
        state = State(networks, adam, returns, normaliser, state_normaliser, random)
        # Through text, so that the float32 nearest to 0.001 is logged as 0.001.
        return state, {name: float(str(value)) for name, value in zip(_REPORTED, figures)}

    def _batch(self, steps: list[Step], settings: PPOSettings) -> Batch:
        role, policy = self._role, self._state.networks.policy
        count = len(steps)
        steps, follows = by_life(steps)
        padding = self._capacity - count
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
            discounts_of(steps, settings.gamma, settings.time_unit),
            np.float32(count),
        )


@partial(jax.jit, static_argnames="length")
def learn(
    networks: Networks,
    adam: Any,
    returns: ReturnScale,
    scales: tuple[Scales, Scales],
    batch: Batch,
    order: Array,
    used: Array,
    knobs: Knobs,
    length: int,
) -> tuple[Array, Any, ReturnScale, Array]:
    """One whole update. The first `used` rows of `order` list the rows of each minibatch."""
    targets, returns, explained = _targets(
        networks, returns, scales, batch, knobs, order.shape[1], length
    )
    start, unravel = ravel_pytree(networks)

    def loss(weights: Array, picked: Array) -> tuple[Array, Array]:
        rows, goal = jax.tree.map(lambda x: x[jnp.maximum(picked, 0)], (batch.rows, targets))
        logp, entropy, value, _ = _evaluate(unravel(weights), scales, rows, length)
        anchor_logp, importance, advantage, target = goal.T
        log_ratio = logp - anchor_logp
        ratio = jnp.exp(jnp.where(log_ratio < 20, log_ratio, 20.0))
        limit = 1 + jnp.sign(advantage) * knobs.clip
        gain = importance * advantage * jnp.where((ratio - limit) * advantage < 0, ratio, limit)
        clipped = (jnp.abs(ratio - 1) > knobs.clip).astype(jnp.float32)
        terms = [-gain, jnp.square(value - target), entropy, ratio - 1 - log_ratio, clipped]
        weight = (picked >= 0).astype(jnp.float32)
        means = jnp.stack(terms) @ weight / (weight @ weight)
        near = means[3] < knobs.max_kl
        shares = [near, knobs.value_coeff, near * -knobs.entropy_coeff, ~near, 0.0]
        return means @ lax.stop_gradient(jnp.array(shares)), means

    def descend(index: Array, carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        weights, adam, totals = carry
        gradient, means = jax.grad(loss, has_aux=True)(weights, order[index])
        return *adam_step(weights, gradient, adam, knobs.lr, knobs.max_grad_norm), totals + means

    weights, adam, totals = lax.fori_loop(0, used, descend, (start, adam, jnp.zeros(5)))
    figures = jnp.append(totals / used, jnp.stack([explained, knobs.lr, knobs.entropy_coeff]))
    return weights, adam, returns, figures


def _targets(
    networks: Networks,
    returns: ReturnScale,
    scales: tuple[Scales, Scales],
    batch: Batch,
    knobs: Knobs,
    width: int,
    length: int,
) -> tuple[Array, ReturnScale, Array]:
    """For each row: the log-probability now, importance, advantage and scaled value target."""

    def look(part: tuple[Rows, Any, Any]) -> Array:
        rows, next_obs, next_state = part
        logp, _, value, memory = _evaluate(networks, scales, rows, length)
        encode = jax.vmap(networks.policy.encoder, (None, 0, 0))
        features, _, _ = encode(scales[0], next_obs, memory)
        return jnp.stack([logp, value, _value(networks, scales[1], features, next_state)], 1)

    # A minibatch at a time, as a whole batch of images would take gigabytes.
    seen = (batch.rows, batch.next_obs, batch.next_state)
    parts = jax.tree.map(lambda x: x.reshape(len(x) // width, width, *x.shape[1:]), seen)
    logp, output, next_output = lax.map(look, parts).reshape(-1, 3).T
    value, next_value = returns.raw(output), returns.raw(next_output)

    trace = knobs.gae_lambda * jnp.append(~batch.rows.fresh[1:], False)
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


def _evaluate(
    networks: Networks, scales: tuple[Scales, Scales], rows: Rows, length: int
) -> tuple[Array, Array, Array, Any]:
    """Each row's log-probability, entropy, scaled value and next memory."""
    policy = networks.policy
    features, memory = policy.encoder.unroll(scales[0], rows.obs, rows.memory, rows.fresh, length)

    def judge(features: Array, mask: Any, choices: Any, numbers: Any) -> tuple[Array, Array]:
        distribution = policy.distribution(features, mask)
        return distribution.log_prob(choices, numbers)[0], distribution.entropy()

    logp, entropy = jax.vmap(judge)(features, rows.mask, rows.choices, rows.numbers)
    return logp, entropy, _value(networks, scales[1], features, rows.state), memory


def _value(networks: Networks, scales: Scales, features: Array, state: Any) -> Array:
    if networks.state_encoder:
        shared, _ = jax.vmap(networks.state_encoder.perceive, (None, 0))(scales, state)
        features = jnp.concatenate([features, shared], 1)
    return networks.critic(features)[:, 0]
