"""A stochastic policy: categorical over choices, and Gaussian over numbers."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from longrein.acting.roster import Role
from longrein.policy.actions import ILLEGAL, ActionLayout, best, cut
from longrein.policy.encoder import Encoder
from longrein.policy.layers import MLP, Rng
from longrein.policy.operators import last_axis_log_softmax, last_axis_pick
from longrein.policy.settings import Activation, ModelSettings

_LOG_STD_LIMITS = (-7.0, 3.0)
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Decision(NamedTuple):
    """One action, in the terms of `ActionLayout`. What the space lacks is None."""

    choices: Any
    numbers: Any
    logp: Array
    """Of shape (1,). The actor takes one that is not finite to mean a broken network."""


class Network(Protocol):
    """What an acting graph is generated from: an Equinox module with these members."""

    @property
    def encoder(self) -> Encoder: ...

    @property
    def layout(self) -> ActionLayout: ...

    def noise_sizes(self) -> dict[str, int]:
        """How many "gumbel" and "normal" numbers one decision takes."""

    def decide(self, features: Array, mask: Any, noise: dict[str, Array]) -> Decision:
        """Noise of zeros must give the greedy action. Without choices the mask is None."""


class Distribution(NamedTuple):
    layout: ActionLayout
    log_probs: list[Array]
    """By run."""
    mean: Any
    log_std: Any

    def log_prob(self, choices: Any, numbers: Any) -> Array:
        """Of shape (1,)."""
        indices = cut(choices, [run.elements for run in self.layout.runs])
        terms = [
            last_axis_pick(table, index.reshape(*table.shape[:-1], 1)).reshape(-1)
            for table, index in zip(self.log_probs, indices)
        ]
        if self.mean is not None:
            z = (numbers - self.mean) * jnp.exp(-self.log_std)
            terms.append(-0.5 * z * z - (self.log_std + _LOG_ROOT_TWO_PI))
        total: Array = reduce(jnp.add, [x if len(x) == 1 else x.sum(keepdims=True) for x in terms])
        return total

    def entropy(self) -> Array:
        numbers = 0.0 if self.mean is None else (self.log_std + _LOG_ROOT_TWO_PI + 0.5).sum()
        return self.choice_entropy() + numbers

    def choice_entropy(self) -> Array:
        return sum((-(jnp.exp(table) * table).sum() for table in self.log_probs), jnp.zeros(()))

    def greatest_choice_entropy(self) -> Array:
        """That of choosing evenly among the legal choices."""
        legal = [(table > ILLEGAL / 2).astype(jnp.float32).sum(-1) for table in self.log_probs]
        return sum((jnp.log(count).sum() for count in legal), jnp.zeros(()))

    def sample(self, noise: dict[str, Array]) -> Decision:
        choices = numbers = None
        if self.log_probs:
            gumbel = self.layout.by_run(noise["gumbel"])
            choices = best([table + push for table, push in zip(self.log_probs, gumbel)])
        if self.mean is not None:
            numbers = self.mean + jnp.exp(self.log_std) * noise["normal"]
        return Decision(choices, numbers, self.log_prob(choices, numbers))


class Policy(eqx.Module):
    encoder: Encoder
    mlp: MLP
    log_std: Any
    layout: ActionLayout = eqx.field(static=True)

    def __init__(self, role: Role, model: ModelSettings, rng: Rng) -> None:
        self.layout = layout = ActionLayout.of(role.actions)
        self.encoder = Encoder(role.observations, model, rng)
        hidden, activation = dense_layers(model)
        sizes = [self.encoder.size, *hidden, layout.logits + layout.numbers]
        self.mlp = MLP(sizes, activation, rng, output_gain=0.01)
        self.log_std = np.full(layout.numbers, -0.5, np.float32) if layout.numbers else None

    def distribution(self, features: Array, mask: Any) -> Distribution:
        layout, mean, log_std = self.layout, None, None
        outputs = cut(self.mlp(features), [n for n in (layout.logits, layout.numbers) if n])
        if layout.numbers:
            least, most = _LOG_STD_LIMITS
            mean, log_std = outputs[-1], lax.clamp(least, self.log_std, most)
        log_probs = [last_axis_log_softmax(table) for table in layout.by_run(outputs[0], mask)]
        return Distribution(layout, log_probs, mean, log_std)

    def noise_sizes(self) -> dict[str, int]:
        return {"gumbel": self.layout.logits, "normal": self.layout.numbers}

    def decide(self, features: Array, mask: Any, noise: dict[str, Array]) -> Decision:
        return self.distribution(features, mask).sample(noise)


def dense_layers(model: ModelSettings) -> tuple[list[int], Activation]:
    """The hidden widths and the activation of a `Policy`, and of a critic beside it."""
    return [64, 64] if model.hidden is None else model.hidden, model.activation or "tanh"
