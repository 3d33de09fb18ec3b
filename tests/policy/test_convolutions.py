"""The quick ways to train convolutions give the gradients of the plain way."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longrein.policy.encoder import Encoder
from longrein.policy.normaliser import new_normaliser, scales_of
from longrein.policy.settings import ModelSettings
from longrein.spaces import Box, codec_for


class Own(eqx.Module):
    layers: list

    def __init__(self, observation, key):
        rng = np.random.default_rng(0)
        layers = [(2, 4, (3, 2), 2, 1), (4, 4, 2, 1, 0, 2, 2)]
        shapes = eqx.filter_eval_shape(lambda: [eqx.nn.Conv2d(*x, key=key) for x in layers])
        self.layers = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f4"), shapes)

    def __call__(self, observation):
        return self.layers[1](jnp.tanh(self.layers[0](observation)))


@pytest.mark.parametrize(
    ("shape", "rows", "module"), [((4, 86, 85), 17, None), ((17, 21), 3, None), ((2, 9, 8), 3, Own)]
)
def test_a_batch_trains_as_its_examples_do(shape, rows, module):
    rng, codec = np.random.default_rng(0), codec_for(Box(shape, 0, 1))
    encoder = Encoder(codec, ModelSettings(module=module), rng)
    scales, images = scales_of(new_normaliser(codec)), [rng.random((rows, *shape), "f4")]

    def plain(encoder, images):
        return jax.vmap(encoder.perceive, (None, 0))(scales, images)[0]

    def gradient(perceive):
        loss = jax.value_and_grad(lambda e, x: jnp.square(perceive(e, x)).mean())
        return jax.tree.leaves(jax.jit(loss)(encoder, images))

    for got, expected in zip(gradient(lambda e, x: e.perceive_all(scales, x)), gradient(plain)):
        np.testing.assert_allclose(got, expected, atol=2e-3 * np.abs(expected).max())
