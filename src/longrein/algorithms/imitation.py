"""Learning from a recording: MARWIL (Wang et al. 2018), and behaviour cloning as its plain case.

Both raise the likelihood of the recorded actions. MARWIL weighs each by exp(β × its advantage).
The policy that they hand on is the one that has done best on held-out steps, and it is PPO's
network, so PPO can go on from it.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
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
    Rows,
    evaluate,
    new_networks,
    targets_of,
)
from longrein.algorithms.batches import by_life, floats, shuffled_minibatches
from longrein.algorithms.imitation_settings import BCSettings, MARWILSettings
from longrein.algorithms.interface import Arrays, Progress
from longrein.algorithms.learner import Learner, as_logged
from longrein.algorithms.optimiser import adam_step, all_finite, new_adam, unravelled
from longrein.algorithms.returns import ReturnScale
from longrein.algorithms.schedules import value_at
from longrein.policy.acting import Acting
from longrein.policy.columns import network_columns
from longrein.policy.network import Policy
from longrein.policy.normaliser import Normaliser, Scales, new_normaliser, observed, scales_of
from longrein.policy.settings import ModelSettings

_MOST_LOG_WEIGHT = 3.0
_LEAST_LOG_STD = -2.0
"""The clone of a deterministic controller keeps some noise, or PPO could not explore from it."""
_LEAST_GAIN = 0.005
"""The fall in held-out loss, in nats, that counts as progress."""
_LEAST_PATIENCE = 400
"""In gradient steps."""


class State(NamedTuple):
    networks: Networks
    """Plain cloning leaves the critic as it is."""
    adam: Any
    returns: ReturnScale
    normaliser: Normaliser
    best: Acting
    gradient_steps: Any
    progress_at: Any
    """The gradient steps at the last progress."""
    gain: Any
    """How far the best held-out loss has fallen since then."""
    random: Any
    """The seed of the next update's shuffle."""


class Knobs(NamedTuple):
    lr: Any
    max_grad_norm: Any
    beta: Any
    gae_lambda: Any


class Imitation(Learner[State]):
    def __init__(self, settings: BCSettings, model: ModelSettings, role: Role, seed: int) -> None:
        rng = np.random.default_rng(seed)
        networks, normaliser = (
            new_networks(role, model, None, rng),
            new_normaliser(role.observations),
        )
        self._state = State(
            networks,
            new_adam(networks),
            ReturnScale.new(),
            normaliser,
            Acting(networks.policy, scales_of(normaliser)),
            *np.zeros(3),
            rng.integers(2**63, size=2),  # type: ignore[call-arg]
        )
        self._role, self._settings = role, settings
        self._batches = batches = Batches(
            role, networks, settings.batch_size, settings.minibatch_size
        )
        self._form = Form(batches.width, batches.length, isinstance(settings, MARWILSettings))
        self._held_out: list[Step] = []
        self._held_out_batch: tuple[BCSettings, Batch] | None = None
        self._best_logp: tuple[Acting, Any] | None = None
        self._cut_life: tuple[tuple[int, int], Any] | None = None

    @property
    def has_memory(self) -> bool:
        """If so, each life must come whole and in order. Only a batch's end may cut one."""
        return bool(self._state.networks.policy.encoder.memory_size)

    @property
    def has_levelled_off(self) -> bool:
        """The held-out loss has made no progress over the last third of the training."""
        steps = self._state.gradient_steps
        return bool(steps - self._state.progress_at >= max(_LEAST_PATIENCE, steps / 3))

    def hold_out(self, steps: list[Step]) -> None:
        """The steps to judge by, before the first update: at least one, and at most a batch."""
        self._held_out = steps

    def acting(self) -> Acting:
        return self._state.best

    def adopt(self, weights: Arrays) -> None:
        policy, normaliser = self._adopted(weights)
        self._state = self._state._replace(
            networks=self._state.networks._replace(policy=policy),
            normaliser=normaliser,
            best=Acting(policy, scales_of(normaliser)),
        )

    def warm_up(self) -> None:
        self._learn(self._batch([self._blank()], self._settings), self._knobs(self._settings, 0))

    def update(
        self, steps: list[Step], settings: BCSettings, progress: Progress
    ) -> dict[str, float]:
        progress.on_dispatch()  # Reading a recording leaves the GIL free, so it need not wait.
        knobs = self._knobs(settings, progress.timesteps)
        state, report = self._learn(self._recollected(steps, settings), knobs)
        state, report["held_out_loss"] = self._judge(state, settings, knobs)
        if not all_finite((state, list(report.values()))):
            return {"lr": report["lr"], "discarded": 1.0}
        self._state = state
        return report | {"discarded": 0.0}

    def _learn(self, batch: Batch, knobs: Knobs) -> tuple[State, dict[str, float]]:
        state, form, count = self._state, self._form, int(batch.count)
        seen = [column[:count] for column in batch.rows.obs]
        normaliser = observed(state.normaliser, self._role.observations, seen)
        rng = np.random.default_rng(state.random)
        used = shuffled_minibatches(rng, count, form.width, form.length)
        order = np.resize(used, (self._batches.capacity // form.width, form.width))
        learned = (state.networks, state.adam, state.returns, scales_of(normaliser))
        results = learn(*learned, batch, order, np.int32(len(used)), knobs, form)
        weights, adam, returns, figures = jax.tree.map(np.asarray, results)
        networks = unravelled(weights, state.networks)
        state = state._replace(
            networks=networks._replace(policy=_noisy_enough(networks.policy)),
            adam=adam,
            returns=returns,
            normaliser=normaliser,
            gradient_steps=state.gradient_steps + len(used),
            random=rng.integers(2**63, size=2),
        )
        names = ("lr", "policy_loss", "entropy", "value_loss")
        return state, as_logged(names[: 3 + form.weighted], [knobs.lr, *figures])

    def _judge(self, state: State, settings: BCSettings, knobs: Knobs) -> tuple[State, float]:
        """The held-out loss. As the critic changes it, the best policy's is worked out afresh."""
        if not self._held_out_batch or self._held_out_batch[0] != settings:
            self._held_out_batch = settings, self._batch(self._held_out, settings)
        batch = self._held_out_batch[1]

        def judged(acting: Acting) -> Any:
            networks = state.networks._replace(policy=acting.policy)  # type: ignore[arg-type]
            own, _ = self._with_memories(batch, acting, None)
            results = judge(networks, state.returns, acting.normaliser, own, knobs, self._form)
            return np.asarray(results, np.float64)[:, : len(self._held_out)]

        if not self._best_logp or self._best_logp[0] is not state.best:
            self._best_logp = state.best, judged(state.best)[0]
        latest = Acting(state.networks.policy, scales_of(state.normaliser))
        logp, weight = judged(latest)
        loss, best_loss = (-np.average(x, weights=weight) for x in (logp, self._best_logp[1]))
        if loss < best_loss:
            self._best_logp = latest, logp
            state = state._replace(best=latest, gain=state.gain + best_loss - loss)
        if state.gain >= _LEAST_GAIN:
            state = state._replace(gain=np.zeros(()), progress_at=state.gradient_steps)
        return state, float(loss)

    def _batch(self, steps: list[Step], settings: BCSettings) -> Batch:
        weighing = _weighing(settings)
        batch = self._batches.of(steps, weighing.gamma, weighing.time_unit)
        layout = self._state.networks.policy.layout
        if not layout.numbers:
            return batch
        actions = [step.action for step in by_life(steps)[0]]
        actions += actions[-1:] * (self._batches.capacity - len(steps))
        _, numbers = layout.from_columns(network_columns(self._role.actions, actions))
        return batch._replace(rows=batch.rows._replace(numbers=numbers))

    def _recollected(self, steps: list[Step], settings: BCSettings) -> Batch:
        """A batch with the memories that the policy, as it now is, would have had."""
        first, last, cut = steps[0], steps[-1], self._cut_life
        memory = cut[1] if cut and cut[0] == (first.life, first.index) else None
        acting = Acting(self._state.networks.policy, scales_of(self._state.normaliser))
        batch, memory = self._with_memories(self._batch(steps, settings), acting, memory)
        self._cut_life = (last.life, last.index + 1), memory
        return batch

    def _with_memories(self, batch: Batch, acting: Acting, first: Any) -> tuple[Batch, Any]:
        """Also the memory after the last step."""
        if not self.has_memory:
            return batch, None
        rows = batch.rows
        first = np.zeros_like(rows.memory[0]) if first is None else first
        after = np.asarray(recollect(acting, rows, first, self._form.width))
        before = np.vstack([first, after[:-1] * ~rows.fresh[1:, None]])
        return batch._replace(rows=rows._replace(memory=before)), after[int(batch.count) - 1]

    @staticmethod
    def _knobs(settings: BCSettings, timesteps: int) -> Knobs:
        weighing, lr = _weighing(settings), value_at(settings.lr, timesteps)
        return Knobs(*floats([lr, settings.max_grad_norm, weighing.beta, weighing.gae_lambda]))


class Form(NamedTuple):
    """What an update is compiled for."""

    width: int
    length: int
    weighted: bool


def _weighing(settings: BCSettings) -> MARWILSettings:
    return settings if isinstance(settings, MARWILSettings) else MARWILSettings(beta=0.0)


def _noisy_enough(policy: Policy) -> Policy:
    if policy.log_std is None:
        return policy
    log_std = np.maximum(policy.log_std, np.float32(_LEAST_LOG_STD))
    noisy: Policy = eqx.tree_at(lambda policy: policy.log_std, policy, log_std)
    return noisy


@partial(jax.jit, static_argnames="form")
def learn(
    networks: Networks,
    adam: Any,
    returns: ReturnScale,
    scales: Scales,
    batch: Batch,
    order: Array,
    used: Array,
    knobs: Knobs,
    form: Form,
) -> tuple[Array, Any, ReturnScale, Array]:
    """One pass over a batch. The first `used` rows of `order` list the rows of each minibatch."""
    _, *goals, returns = _weighed(networks, returns, scales, batch, knobs, form)
    start, unravel = ravel_pytree(networks)

    def loss(weights: Array, picked: Array) -> tuple[Array, Array]:
        rows, (weight, target) = jax.tree.map(lambda x: x[picked], (batch.rows, goals))
        logp, entropy, value, _ = evaluate(unravel(weights), (scales, {}), rows, form.length)
        error = jnp.square(value - target) if form.weighted else target
        real = (picked >= 0).astype(jnp.float32)
        means = jnp.stack([-weight * logp, entropy, error]) @ real / real.sum()
        return means[0] + 0.5 * means[2], means

    def descend(index: Array, carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        weights, adam, totals = carry
        gradient, means = jax.grad(loss, has_aux=True)(weights, order[index])
        return *adam_step(weights, gradient, adam, knobs.lr, knobs.max_grad_norm), totals + means

    weights, adam, totals = lax.fori_loop(0, used, descend, (start, adam, jnp.zeros(3)))
    return weights, adam, returns, totals / used


@partial(jax.jit, static_argnames="form")
def judge(
    networks: Networks, returns: ReturnScale, scales: Scales, batch: Batch, knobs: Knobs, form: Form
) -> Array:
    """Each row's log-probability, and each row's weight."""
    return jnp.stack(_weighed(networks, returns, scales, batch, knobs, form)[:2])


def _weighed(
    networks: Networks, returns: ReturnScale, scales: Scales, batch: Batch, knobs: Knobs, form: Form
) -> tuple[Array, Array, Array, ReturnScale]:
    """For each row: the log-probability, a weight that is 1 on average, and the critic's target."""
    targets, fitted, _ = targets_of(
        networks, returns, (scales, {}), batch, knobs.gae_lambda, form.width, form.length
    )
    logp, _, advantage, target = targets.T
    if not form.weighted:
        return logp, jnp.ones(len(logp)), jnp.zeros(len(logp)), returns
    weight = jnp.exp(jnp.minimum(knobs.beta * advantage, _MOST_LOG_WEIGHT))
    return logp, weight / weight.mean(where=jnp.arange(len(logp)) < batch.count), target, fitted


@partial(jax.jit, static_argnames="width")
def recollect(acting: Acting, rows: Rows, first: Array, width: int) -> Array:
    """The memory after each row. The first row starts from `first`, and other lives from zeros."""

    def advance(memory: Array, part: Rows) -> tuple[Array, Array]:
        stored = part.memory.at[0].set(jnp.where(part.fresh[0], 0.0, memory))
        unroll = acting.policy.encoder.unroll
        _, memories = unroll(acting.normaliser, part.obs, stored, part.fresh, width)
        return memories[-1], memories

    rows = rows._replace(fresh=rows.fresh.at[0].set(False))
    parts = jax.tree.map(lambda x: x.reshape(len(x) // width, width, *x.shape[1:]), rows)
    return lax.scan(advance, first, parts)[1].reshape(-1, len(first))
