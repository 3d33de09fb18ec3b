"""Each translated function gives, for a batch, what JAX gives for each example."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

from longrein.acting.graph import session_for
from longrein.errors import SettingsError
from longrein.policy.onnx_graph import Graph
from longrein.policy.translate import translate

RNG = np.random.default_rng(0)
W = RNG.normal(size=(6, 6)).astype("f4")


def layer(kind, *args, **kwargs):
    """An Equinox layer with random weights, built without running JAX's initialisers."""
    shapes = eqx.filter_eval_shape(kind, *args, **kwargs, key=jax.random.key(0))
    return jax.tree.map(
        lambda x: RNG.normal(0, 0.4, x.shape).astype("f4") if hasattr(x, "shape") else x, shapes
    )


def scanned(cell, x):
    return lax.scan(lambda h, row: (cell(row, h), h), jnp.zeros(3), x, reverse=True)[1]


def image(x):
    return jnp.stack([x, -x, x * x])


LINEAR, GRU = layer(eqx.nn.Linear, 6, 3), layer(eqx.nn.GRUCell, 6, 3)
CONV = layer(eqx.nn.Conv2d, 3, 6, (2, 3), stride=(1, 2), padding=1, groups=3)
CONV1D = layer(eqx.nn.Conv1d, 4, 2, 2, dilation=2)
ATTENTION, MLP = layer(eqx.nn.MultiheadAttention, 2, 6), layer(eqx.nn.MLP, 6, "scalar", 8, 2)

FUNCTIONS = {
    "arithmetic": lambda x: (x - W[0]) / (1 + x**2) * jnp.abs(x) ** 1.5 - x**3 + x % 0.7,
    "curves": lambda x: jnp.sin(x) + jnp.log1p(jnp.exp(x)) + jnp.expm1(x) * lax.rsqrt(x * x + 1),
    "activations": lambda x: jnp.stack(
        [f(x) for f in (jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.softplus, jax.nn.leaky_relu)]
    ),
    "exact_gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "rounding": lambda x: jnp.round(3 * x) + jnp.floor(x) + jnp.clip(x, -1, W[1] ** 2),
    "logic": lambda x: jnp.where((x > 0) & ~(x >= 1) | (x != x[0]), x > 0.5, jnp.isfinite(x)),
    "reductions": lambda x: x.max(0) + x.mean() + x.min(1).prod() + x.std(0) + (x > 1).any(0),
    "arg": lambda x: x.argmax(0) + x.argmin() + jnp.cumsum(x, 1)[1].astype(int),
    "softmax": lambda x: jax.nn.softmax(x, 0) + jax.nn.logsumexp(x) + jax.nn.standardize(x),
    "moves": lambda x: jnp.concatenate([x.T[::-1, 1::2].ravel(), W[0], jnp.tile(x[2], 2)]),
    "stacks": lambda x: jnp.stack(jnp.unstack(x, axis=1)[::2], 1) + jnp.split(x, 2, 1)[1],
    "broadcasts": lambda x: jnp.broadcast_to(x[:, None], (4, 2, 6)).reshape(8, 6) + x[0, 0],
    "pads": lambda x: jnp.pad(x, ((1, 0), (2, 3)), constant_values=7.0),
    "constant": lambda x: jnp.eye(3) + jnp.arange(3),
    "pairs": lambda x: jnp.linalg.norm(x[:, None] - x[None] + 1, axis=-1),
    "row_by_index": lambda x: x[x[:, 0].argmax()] + jnp.asarray(W)[x[0].argmax()],
    "take": lambda x: x[:, jnp.array([5, 0])] + jnp.take(x, x[:2].argmin(1), 1),
    "embedding": lambda x: jnp.asarray(W)[x.argmax(0)],
    "products": lambda x: (x @ W @ x.T + W[:4] @ x.T) @ x[:, 0] + x[0] @ x[1] + x @ W[0],
    "einsum": lambda x: jnp.einsum("abc,acd->dab", x.reshape(4, 2, 3), W[:4].reshape(4, 3, 2)),
    "linear": lambda x: jax.vmap(LINEAR)(x) + MLP(x[0]),
    "layer_norm": lambda x: jax.vmap(eqx.nn.LayerNorm(6))(x),
    "gru": lambda x: scanned(GRU, x),
    "convolutions": lambda x: CONV(image(x)).sum() + CONV1D(x),
    "many_images": lambda x: jax.vmap(CONV)(jnp.stack([image(x), image(2 * x)])),
    "pools": lambda x: eqx.nn.MaxPool2d(2, 2)(image(x)) + eqx.nn.AvgPool2d(2, 2)(image(x)),
    "attention": lambda x: ATTENTION(x, x, x, mask=jnp.tril(jnp.ones((4, 4), bool))),
}


def graph_of(function):
    graph = Graph()
    jaxpr = jax.make_jaxpr(function)(np.zeros((4, 6), "f4"))
    (result,) = translate(graph, jaxpr, [graph.input("x", np.float32, (4, 6))])
    graph.output("y", result)
    return graph.serialised()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_graph_agrees_with_jax(name):
    model, x = graph_of(FUNCTIONS[name]), RNG.normal(size=(5, 4, 6)).astype("f4")
    onnx.checker.check_model(model, full_check=True)
    expected = jax.jit(jax.vmap(FUNCTIONS[name]))(x)
    for rows in (1, 5):
        (got,) = session_for(model).run(None, {"x": x[:rows]})
        np.testing.assert_allclose(got, expected[:rows], rtol=2e-4, atol=2e-4, strict=False)
        assert got.shape == expected[:rows].shape


@pytest.mark.parametrize(
    ("function", "message"),
    [(jnp.sort, "'sort'"), (lambda x: x[x.argmax(1) % 4, x.argmin(1)], "'gather' other than")],
)
def test_an_operation_without_a_rule_is_named(function, message):
    with pytest.raises(SettingsError, match=f"model.module.*{message}"):
        graph_of(function)
