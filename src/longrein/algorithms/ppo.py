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
from longrein.algorithms.actor_critic import (
    Batch,
    Batches,
    Networks,
    evaluate,
    new_networks,
    targets_of,
)
from longrein.algorithms.batches import (
    floats,
    shuffled_minibatches,
)
from longrein.algorithms.interface import Arrays, Progress
from longrein.algorithms.learner import Learner, as_logged
from longrein.algorithms.optimiser import adam_step, all_finite, new_adam, unravelled
from longrein.algorithms.returns import ReturnScale
from longrein.algorithms.schedules import value_at
from longrein.algorithms.settings import PPOSettings
from longrein.policy.acting import Acting
from longrein.policy.network import Distribution
from longrein.policy.normaliser import (
    Normaliser,
    Scales,
    new_normaliser,
    observed,
    scales_of,
)
from longrein.policy.settings import ModelSettings

_REPORTED = (
    *("policy_loss", "value_loss", "entropy", "kl", "clip_fraction"),
    *("explained_variance", "lr", "entropy_coeff"),
)
_FLOOR_AMONG_OTHERS = 0.35
"""Agents that only meet each other settle into a few lines of play, and learn no others."""
_FLOOR_BONUS = 0.1
"""Strong enough to keep self-play exploring, too weak to hold on to a clearly worse choice."""
_EPOCHS_ROOM = 32
"""The update is compiled for a multiple of this many, so that `epochs` can change."""


class State(NamedTuple):
    networks: Networks
    adam: Any
    returns: ReturnScale
    normaliser: Normaliser
    state_normaliser: Normaliser
    random: Any
    """The seed of the next update's shuffles."""


class Knobs(NamedTuple):
    lr: Any
    gae_lambda: Any
    clip: Any
    max_kl: Any
    entropy_coeff: Any
    entropy_floor: Any
    value_coeff: Any
    max_grad_norm: Any


class PPO(Learner[State]):
    def __init__(self, settings: PPOSettings, model: ModelSettings, role: Role, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._states = states = role.states if settings.critic == "central" else None
        networks = new_networks(role, model, states, rng)
        self._state = State(
            networks,
            new_adam(networks),
            ReturnScale.new(),
            new_normaliser(role.observations),
            new_normaliser(states) if states else {},
            rng.integers(2**63, size=2),
        )
        self._role, self._settings = role, settings
        self._batches = Batches(role, networks, settings.batch_size, settings.minibatch_size)

    def acting(self) -> Acting:
        return Acting(self._state.networks.policy, scales_of(self._state.normaliser))

    def adopt(self, weights: Arrays) -> None:
        policy, normaliser = self._adopted(weights)
        networks = self._state.networks._replace(policy=policy)
        self._state = self._state._replace(networks=networks, normaliser=normaliser)

    def warm_up(self) -> None:
        self._learn([self._blank()], self._settings, Progress(0, None))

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
        role, state, batches, count = self._role, self._state, self._batches, len(steps)
        batch = batches.of(steps, settings.gamma, settings.time_unit)
        seen = [column[:count] for column in batch.rows.obs]
        normaliser = observed(state.normaliser, role.observations, seen)
        state_normaliser = state.state_normaliser
        if self._states:
            seen = [column[:count] for column in batch.rows.state]
            state_normaliser = observed(state_normaliser, self._states, seen)

        rng = np.random.default_rng(state.random)
        passes = shuffled_minibatches(rng, count, batches.width, batches.length, settings.epochs)
        room = -(-settings.epochs // _EPOCHS_ROOM) * _EPOCHS_ROOM
        order = np.zeros((room * batches.capacity // batches.width, batches.width), np.int32)
        used = len(passes)
        order[:used] = passes

        floor = settings.entropy_floor
        knobs = Knobs(
            value_at(settings.lr, progress.timesteps),
            settings.gae_lambda,
            settings.clip,
            settings.max_kl,
            value_at(settings.entropy_coeff, progress.timesteps),
            _FLOOR_AMONG_OTHERS * role.multi_agent if floor is None else floor,
            settings.value_coeff,
            settings.max_grad_norm,
        )
        knobs = Knobs(*floats(knobs))
        scales = (scales_of(normaliser), scales_of(state_normaliser))
        learned = (state.networks, state.adam, state.returns)
        results = learn(
            *learned, scales, batch, order, np.int32(used), knobs, length=batches.length
        )
        progress.on_dispatch()
        weights, adam, returns, figures = jax.tree.map(np.asarray, results)
        networks = unravelled(weights, state.networks)
        random = rng.integers(2**63, size=2)
        state = State(networks, adam, returns, normaliser, state_normaliser, random)
        return state, as_logged(_REPORTED, figures)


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
    targets, returns, explained = targets_of(
        networks, returns, scales, batch, knobs.gae_lambda, order.shape[1], length
    )
    start, unravel = ravel_pytree(networks)

    def entropies(distribution: Distribution) -> tuple[Array, Array]:
        """The whole entropy, and how far that of the choices is under its floor."""
        floor = knobs.entropy_floor * distribution.greatest_choice_entropy()
        return distribution.entropy(), floor - distribution.choice_entropy()

    def loss(weights: Array, picked: Array) -> tuple[Array, Array]:
        rows, goal = jax.tree.map(lambda x: x[jnp.maximum(picked, 0)], (batch.rows, targets))
        networks = unravel(weights)
        logp, (entropy, lack), value, _ = evaluate(networks, scales, rows, length, entropies)
        anchor_logp, importance, advantage, target = goal.T
        log_ratio = logp - anchor_logp
        ratio = jnp.exp(jnp.where(log_ratio < 20, log_ratio, 20.0))
        limit = 1 + jnp.sign(advantage) * knobs.clip
        gain = importance * advantage * jnp.where((ratio - limit) * advantage < 0, ratio, limit)
        clipped = (jnp.abs(ratio - 1) > knobs.clip).astype(jnp.float32)
        error, kl = jnp.square(value - target), ratio - 1 - log_ratio
        weight = (picked >= 0).astype(jnp.float32)
        means = jnp.stack([-gain, error, entropy, kl, clipped, lack]) @ weight / (weight @ weight)
        policy_loss, error, entropy, kl, _, lack = means
        policy_loss += _FLOOR_BONUS * jax.nn.relu(lack) - knobs.entropy_coeff * entropy
        return jnp.where(kl < knobs.max_kl, policy_loss, kl) + knobs.value_coeff * error, means[:5]

    def descend(index: Array, carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        weights, adam, totals = carry
        gradient, means = jax.grad(loss, has_aux=True)(weights, order[index])
        return *adam_step(weights, gradient, adam, knobs.lr, knobs.max_grad_norm), totals + means

    weights, adam, totals = lax.fori_loop(0, used, descend, (start, adam, jnp.zeros(5)))
    figures = jnp.append(totals / used, jnp.stack([explained, knobs.lr, knobs.entropy_coeff]))
    return weights, adam, returns, figures
