"""A network with its normaliser, as one JAX function and as the ONNX graph generated from it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from jax import Array

from longrein.acting import graph as names
from longrein.acting.roster import Role
from longrein.policy.actions import limits
from longrein.policy.arrays import to_arrays
from longrein.policy.columns import kind_of, start_of
from longrein.policy.network import Network
from longrein.policy.normaliser import Scales
from longrein.policy.onnx_graph import Graph, Value
from longrein.policy.translate import translate
from longrein.spaces import Box, Leaf

_GRAPHS_KEPT = 16
_graphs: dict[Any, bytes] = {}


class Acting(NamedTuple):
    """All that acting depends on. `to_arrays` of it gives the graph's weights."""

    policy: Network
    normaliser: Scales


def act(
    acting: Acting, observation: list[Array], mask: Any, memory: Any, noise: dict[str, Array]
) -> tuple[list[Array], dict[str, Array]]:
    """For one example: the action's leaves, and the graph's other outputs by name."""
    policy = acting.policy
    features, memory, extras = policy.encoder(acting.normaliser, observation, memory)
    choices, numbers, logp = policy.decide(features, mask, noise)
    outputs = {names.LOGP: logp, names.DRAW: numbers, names.NEXT_MEMORY: memory}
    outputs |= {names.EXTRA + name: extra for name, extra in extras.items()}
    given = {name: output for name, output in outputs.items() if output is not None}
    return policy.layout.leaves(choices, numbers), given


def acting_graph(acting: Acting, role: Role) -> bytes:
    """The graph that an `Actor` runs: weights and noise are inputs. Equal networks share one."""
    leaves, structure = jax.tree.flatten(acting)
    spaces = msgspec.json.encode([role.spaces.observation, role.spaces.action])
    key = (structure, tuple(leaf.shape for leaf in leaves), spaces)
    if key not in _graphs:
        if len(_graphs) >= _GRAPHS_KEPT:
            _graphs.clear()
        _graphs[key] = _build(acting, role)
    return _graphs[key]


def _build(acting: Acting, role: Role) -> bytes:
    graph, policy = Graph(), acting.policy
    observation = [
        _for_network(graph, leaf, graph.input(name, leaf.dtype, leaf.shape))
        for name, leaf in zip(
            names.leaf_names(names.OBSERVATION, role.observations), role.observations.leaves
        )
    ]
    mask_size, memory_size = role.masks.size, policy.encoder.memory_size
    mask = graph.input(names.MASK, np.bool_, (mask_size,)) if mask_size else None
    memory = graph.input(names.MEMORY, np.float32, (memory_size,)) if memory_size else None
    sizes = policy.noise_sizes().items()
    noise = {kind: graph.input(names.NOISE + kind, np.float32, (n,)) for kind, n in sizes if n}
    arrays = to_arrays(acting).items()
    weights = [graph.input(name, np.float32, x.shape, batched=False) for name, x in arrays]

    inputs = (observation, mask, memory, noise)
    examples = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), inputs, is_leaf=_is_value)
    jaxpr, shapes = jax.make_jaxpr(act, return_shape=True)(acting, *examples)
    results = translate(graph, jaxpr, weights + jax.tree.leaves(inputs, _is_value))
    actions, outputs = jax.tree.unflatten(jax.tree.structure(shapes), results)

    action_names = names.leaf_names(names.ACTION, role.actions)
    for name, leaf, action in zip(action_names, role.actions.leaves, actions):
        graph.output(name, _for_simulator(graph, leaf, action))
    for name, output in outputs.items():
        graph.output(name, output)
    return graph.serialised()


def _is_value(x: Any) -> bool:
    return isinstance(x, Value)


def _for_network(graph: Graph, leaf: Leaf, x: Value) -> Value:
    """The graph's counterpart of `columns.for_network`. JAX cannot express 64-bit types."""
    if kind_of(leaf) not in ("choices", "count"):
        return graph.cast(x, np.float32)
    start = start_of(leaf)
    return graph.elementwise("Sub", x, graph.constant(start)) if start.any() else x


def _for_simulator(graph: Graph, leaf: Leaf, x: Value) -> Value:
    if isinstance(leaf.space, Box):
        # float64 holds the bounds exactly where float32 may not.
        exact = np.float32 if leaf.dtype == np.float32 else np.float64
        x = graph.cast(x if leaf.dtype.kind == "f" else graph.elementwise("Round", x), exact)
        low, high = (
            graph.constant(limit.flat[0] if (limit == limit.flat[0]).all() else limit, exact)
            for limit in limits(leaf.space)
        )
        x = graph.clip(x, low, high)
    elif start_of(leaf).any():
        x = graph.elementwise("Add", x, graph.constant(start_of(leaf)))
    return graph.cast(x, leaf.dtype)
