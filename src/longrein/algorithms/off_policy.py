"""What DQN and SAC share: keep new steps, replay old ones, and descend a loss.

A slow copy follows the networks. It values the next observations, and it is also what acts, as an
average over many gradient steps is a steadier policy than any one of them.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray

from longrein.acting.roster import Role
from longrein.acting.step import Step
from longrein.algorithms.batches import floats
from longrein.algorithms.interface import Progress
from longrein.algorithms.learner import Learner, as_logged
from longrein.algorithms.optimiser import adam_step, all_finite, new_adam, ravelled, unravelled
from longrein.algorithms.replay_buffer import ReplayBuffer, Sample
from longrein.algorithms.replay_settings import ReplaySettings
from longrein.algorithms.schedules import value_at
from longrein.policy.columns import network_columns
from longrein.policy.layers import MLP, Rng
from longrein.policy.normaliser import (
    Moments,
    Normaliser,
    Scales,
    new_normaliser,
    observed,
    scales_of,
)
from longrein.policy.settings import Activation, ModelSettings

Settings = TypeVar("Settings", bound=ReplaySettings)
Knobs = dict[str, Any]
Loss = Callable[[Any, Any, Scales, Sample, Any, Knobs], tuple[Array, Array]]
"""From the networks, their slow copy, a minibatch and its noise, to the loss and its figures."""
_MOST_MINIBATCHES, _MOST_BYTES = 32, 2**24
"""In one compiled call. An update makes as many calls as it needs."""


class State(NamedTuple):
    slow: Any
    weights: Any
    """Of the networks that learn, as one vector."""
    adam: Any
    normaliser: Normaliser
    rewards: Moments
    owed: Any
    """The fraction of a gradient step that earlier steps have paid for."""
    knobs: Knobs
    """The settings that the last update used."""
    random: Any
    """The seed of the next update's samples."""


class NormedMLP(eqx.Module):
    """Layer normalisation keeps values in bounds where there is no data (Ball et al. 2023)."""

    normed: MLP

    def __init__(self, mlp: MLP, rng: Rng) -> None:
        self.normed = mlp
        (layers,) = mlp.hidden.values()
        for layer in layers[:1]:  # With no bias to compare them with, inputs would lose their size.
            layer.bias[:] = rng.normal(0, 2 * layer.weight.std(), len(layer.bias))

    def __call__(self, x: Array) -> Array:
        return self.normed(x, _layer_norm)


def _layer_norm(x: Array) -> Array:
    x -= x.mean(-1, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)


def dense_layers(model: ModelSettings) -> tuple[list[int], Activation]:
    return [128, 128] if model.hidden is None else model.hidden, model.activation or "relu"


def value_network(
    inputs: int, outputs: int, settings: ReplaySettings, model: ModelSettings, rng: Rng
) -> MLP | NormedMLP:
    hidden, activation = dense_layers(model)
    mlp = MLP([inputs, *hidden, outputs], activation, rng, output_gain=0.01)
    return NormedMLP(mlp, rng) if settings.layer_norm else mlp


class OffPolicy(Learner[State], Generic[Settings]):
    loss: Loss
    figures: tuple[str, ...]
    """The names of the loss's figures. One called "q_mean" is reported in the rewards' units."""
    noise_size = 0
    """How many normal numbers the loss takes for each replayed step."""

    def __init__(self, networks: Any, settings: Settings, role: Role, rng: Rng) -> None:
        self._role, self._settings = role, settings
        self._state = State(
            networks,
            ravelled(networks),
            new_adam(networks),
            new_normaliser(role.observations),
            Moments(*np.zeros(3)),
            np.zeros(()),
            self._knobs(settings, 0),
            rng.integers(2**63, size=2),
        )
        self.buffer = self._new_buffer(settings.buffer_size)
        size = 2 * settings.minibatch_size * role.observations.dtype.itemsize
        self._room = max(1, min(_MOST_MINIBATCHES, _MOST_BYTES // size))

    @abstractmethod
    def actions_of(self, steps: list[Step]) -> NDArray[Any]:
        """A row for each step, as the loss takes it."""

    def own_knobs(self, settings: Settings, timesteps: int) -> dict[str, float]:
        """The algorithm's own settings that may change during a run."""
        return {}

    def prefill(self, steps: list[Step]) -> None:
        self._state = self._take_in(steps)

    def warm_up(self) -> None:
        buffer, blank = self._new_buffer(None), [self._blank()]
        buffer.add(blank, self.actions_of(blank))
        self._learn(
            self._state, buffer, self._settings, 1, np.random.default_rng(0), Progress(0, None)
        )

    def update(self, steps: list[Step], settings: Settings, progress: Progress) -> dict[str, float]:
        state, buffer = self._take_in(steps), self.buffer
        ready = len(buffer) >= settings.learning_starts or buffer.full
        owed = state.owed + ready * len(steps) * settings.updates_per_step
        count, rng = int(owed + 1e-9), np.random.default_rng(state.random)
        knobs = self._knobs(settings, progress.timesteps)
        state = state._replace(knobs=knobs)
        state, figures = self._learn(state, buffer, settings, count, rng, progress)
        report = as_logged(knobs, knobs.values()) | {"buffer_steps": float(len(buffer))}
        sound = all_finite((state.weights, state.adam, list(figures.values())))
        kept = state._replace(owed=np.asarray(owed - count)) if sound else self._state
        self._state = kept._replace(random=rng.integers(2**63, size=2))
        if not sound:
            return report | {"discarded": 1.0}
        return report | figures | {"gradient_steps": float(count), "discarded": 0.0}

    def _start_from(self, networks: Any, normaliser: Normaliser) -> None:
        weights = ravelled(networks)
        self._state = self._state._replace(slow=networks, weights=weights, normaliser=normaliser)

    def _take_in(self, steps: list[Step]) -> State:
        state, codec = self._state, self._role.observations
        self.buffer.add(steps, self.actions_of(steps))
        seen = network_columns(codec, [step.obs for step in steps])
        return state._replace(
            normaliser=observed(state.normaliser, codec, seen),
            rewards=state.rewards.merged(np.array([step.reward for step in steps])),
        )

    def _learn(
        self,
        state: State,
        buffer: ReplayBuffer,
        settings: Settings,
        count: int,
        rng: Rng,
        progress: Progress,
    ) -> tuple[State, dict[str, float]]:
        if not count:
            return state, {}
        # Rewards are learned in units of their root mean square, so their size does not matter.
        unit = math.hypot(state.rewards.mean, math.sqrt(state.rewards.variance)) or 1.0
        width, scales = settings.minibatch_size, scales_of(state.normaliser)
        carry = (state.weights, ravelled(state.slow), state.adam, floats([0] * len(self.figures)))
        way = (settings.n_steps, settings.gamma, settings.time_unit)
        for done in range(0, count, self._room):
            used = min(self._room, count - done)
            sample = buffer.sample(rng, used * width, *way, unit)
            noise = rng.standard_normal((used * width, self.noise_size), np.float32)
            rows = jax.tree.map(partial(_stacked, self._room, width), (sample, noise))
            np.asarray(carry[-1])  # Wait for the last call, or samples would pile up behind it.
            carry = learn(carry, state.slow, scales, rows, np.int32(used), state.knobs, self.loss)
            progress.on_dispatch()
        weights, slow, adam, totals = jax.tree.map(np.asarray, carry)
        figures = as_logged(self.figures, totals / count)
        figures["q_mean"] *= unit
        state = state._replace(slow=unravelled(slow, state.slow), weights=weights, adam=adam)
        return state, figures

    def _knobs(self, settings: Settings, timesteps: int) -> Knobs:
        knobs = self.own_knobs(settings, timesteps) | {"lr": value_at(settings.lr, timesteps)}
        knobs |= {"tau": settings.tau, "max_grad_norm": settings.max_grad_norm}
        return {name: floats(value) for name, value in knobs.items()}  # type: ignore[arg-type]

    def _new_buffer(self, capacity: int | None) -> ReplayBuffer:
        return ReplayBuffer(self._role, self.actions_of([self._blank()])[0], capacity)


def _stacked(minibatches: int, width: int, rows: NDArray[Any]) -> NDArray[Any]:
    if len(rows) < minibatches * width:
        rows, given = np.zeros((minibatches * width, *rows.shape[1:]), rows.dtype), rows
        rows[: len(given)] = given
    return rows.reshape(minibatches, width, *rows.shape[1:])


@partial(jax.jit, static_argnames="loss")
def learn(
    carry: Any, like: Any, scales: Scales, rows: Any, used: Array, knobs: Knobs, loss: Loss
) -> Any:
    """A gradient step on each of the first `used` minibatches. `like` gives the weights' form."""
    _, unravel = ravel_pytree(like)

    def descend(index: Array, carry: Any) -> Any:
        weights, slow, adam, totals = carry
        sample, noise = jax.tree.map(lambda x: x[index], rows)
        gradient, figures = jax.grad(loss, has_aux=True)(
            unravel(weights), unravel(slow), scales, sample, noise, knobs
        )
        gradient, _ = ravel_pytree(gradient)
        weights, adam = adam_step(weights, gradient, adam, knobs["lr"], knobs["max_grad_norm"])
        return weights, slow + knobs["tau"] * (weights - slow), adam, totals + figures

    return lax.fori_loop(0, used, descend, carry)
