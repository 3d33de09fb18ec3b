"""The layers that networks are made of. Each takes one example.

Weights start as NumPy arrays, because drawing them in JAX would compile for longer than a short
run takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import relu

from longrein.policy.convolutions import as_products
from longrein.policy.settings import Activation

Rng = np.random.Generator
_KEEP_VARIANCE = math.sqrt(2)
_CACHED_PIXELS = 2**19


def orthogonal(rng: Rng, rows: int, columns: int, gain: float) -> Any:
    """Orthogonal, or for a large matrix the normal draw that is nearly so."""
    tall = rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32)
    if tall.size > 2**16:
        tall /= math.sqrt(len(tall))
    else:
        tall, triangle = np.linalg.qr(tall)
        tall *= np.sign(np.diag(triangle))
    return np.ascontiguousarray(gain * (tall if rows >= columns else tall.T), np.float32)


class Dense(eqx.Module):
    weight: Any
    """[inputs, outputs], or the reverse if that is wider: a narrow gradient is far slower."""
    bias: Any

    def __init__(self, inputs: int, outputs: int, rng: Rng, gain: float = _KEEP_VARIANCE) -> None:
        self.weight = orthogonal(rng, min(inputs, outputs), max(inputs, outputs), gain)
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x: Array) -> Array:
        inputs = int(self.weight.shape[1] != len(self.bias))
        y: Array = lax.dot_general(x, self.weight, (([x.ndim - 1], [inputs]), ([], []))) + self.bias
        return y


class MLP(eqx.Module):
    hidden: dict[str, list[Dense]]
    """Under the activation's name, so that weights never load into a network with another."""
    output: Dense

    def __init__(
        self, sizes: Sequence[int], activation: Activation, rng: Rng, output_gain: float = 1.0
    ) -> None:
        """`sizes` runs from the inputs to the outputs."""
        self.hidden = {activation: [Dense(a, b, rng) for a, b in zip(sizes, sizes[1:-1])]}
        self.output = Dense(sizes[-2], sizes[-1], rng, output_gain)

    def __call__(self, x: Array, norm: Callable[[Array], Array] = lambda x: x) -> Array:
        ((activation, layers),) = self.hidden.items()
        for layer in layers:
            x = (jnp.tanh if activation == "tanh" else relu)(norm(layer(x)))
        return self.output(x)


class Conv(eqx.Module):
    """A square convolution without padding, on [height, width, channels]."""

    weight: Any
    bias: Any
    stride: int = eqx.field(static=True)

    def __init__(self, inputs: int, outputs: int, side: int, stride: int, rng: Rng) -> None:
        weight = orthogonal(rng, side * side * inputs, outputs, _KEEP_VARIANCE)
        self.weight = weight.reshape(side, side, inputs, outputs)
        self.bias, self.stride = np.zeros(outputs, np.float32), stride

    def __call__(self, x: Array) -> Array:
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x[None], self.weight, strides, "VALID", None, None, layout)
        biased: Array = y[0] + self.bias
        return biased


class CNN(eqx.Module):
    """The network of Mnih et al. (2015), or a lighter one for an image too small for it."""

    convolutions: list[Conv]
    dense: Dense

    def __init__(self, shape: Sequence[int], rng: Rng) -> None:
        height, width, channels = shape
        if min(height, width) >= 36:
            plan, features = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
        elif min(height, width) >= 16:
            plan, features = [(16, 4, 2), (32, 3, 1)], 128
        else:
            plan, features = [(16, 3, 1), (32, 3, 1)], 128
        self.convolutions = []
        while plan or (height * width > 400 and min(height, width) >= 4):
            outputs, side, stride = plan.pop(0) if plan else (64, 4, 2)
            self.convolutions.append(Conv(channels, outputs, side, stride, rng))
            height, width = (height - side) // stride + 1, (width - side) // stride + 1
            channels = outputs
        self.dense = Dense(height * width * channels, features, rng)

    def __call__(self, x: Array) -> Array:
        for convolution in self.convolutions:
            x = relu(convolution(x))
        return relu(self.dense(x.reshape(-1)))

    def on_all(self, images: Array, prepare: Callable[[Array], Array]) -> Array:
        """The same for a batch of raw images, on a CPU a few at a time, to stay in its cache."""
        if jax.default_backend() != "cpu":
            return jax.vmap(lambda image: self(prepare(image)))(images)

        def convolve(group: Array) -> Array:
            x = jax.vmap(prepare, out_axes=-1)(group).transpose(2, 0, 1, 3)
            for layer in self.convolutions:
                x = relu(
                    as_products(x, layer.weight, layer.stride) + layer.bias[:, None, None, None]
                )
            return x.transpose(3, 1, 2, 0).reshape(len(group), -1)

        count = len(images)
        size = min(count, 16 * max(1, _CACHED_PIXELS // (16 * math.prod(images.shape[1:]))))
        images = jnp.pad(images, [(0, -count % size)] + [(0, 0)] * (images.ndim - 1))
        features = lax.map(convolve, images.reshape(-1, size, *images.shape[1:]))
        return relu(self.dense(features.reshape(len(images), -1)[:count]))


class Attention(eqx.Module):
    """Sums up a list of entities, whatever its order. Each head weighs them in its own way."""

    entity: Dense
    context: Dense
    mix: Dense
    score: Dense

    HEADS = 4
    WIDTH = 64

    def __init__(self, entity_size: int, context_size: int, rng: Rng) -> None:
        self.entity = Dense(entity_size, self.WIDTH, rng)
        self.context = Dense(context_size, self.WIDTH, rng, 1.0)
        self.mix = Dense(self.WIDTH, self.WIDTH, rng)
        self.score = Dense(self.WIDTH, self.HEADS, rng, 0.1)

    def __call__(self, entities: Array, present: Array, context: Array) -> tuple[Array, Array]:
        """The summary, and the weights as [heads, entities]. Absent entities weigh 0."""
        seen = relu(self.mix(relu(self.entity(entities) + self.context(context))))
        weights = jax.nn.softmax(jnp.where(present, self.score(seen).T, -1e30)) * present
        shares = seen.reshape(len(seen), self.HEADS, -1)
        return jnp.einsum("he,ehw->hw", weights, shares).reshape(-1), weights


class GRU(eqx.Module):
    """A gated recurrent unit (Cho et al. 2014)."""

    from_input: Dense
    from_memory: Dense

    def __init__(self, inputs: int, size: int, rng: Rng) -> None:
        self.from_input = Dense(inputs, 3 * size, rng)
        self.from_memory = Dense(size, 3 * size, rng)
        # Units start out keeping their value for 2 to 20 steps (Tallec and Ollivier 2018).
        self.from_input.bias[:size] = np.log(np.linspace(1, 19, size))

    def __call__(self, x: Array, memory: Array) -> Array:
        x_keep, x_reset, x_new = jnp.split(self.from_input(x), 3)
        m_keep, m_reset, m_new = jnp.split(self.from_memory(memory), 3)
        new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + m_reset) * m_new)
        return new + jax.nn.sigmoid(x_keep + m_keep) * (memory - new)
