"""Write a trained policy as one ONNX file, once it is shown to act as the policy does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np

from longrein.acting import graph as names
from longrein.acting.roster import Role, without_mask
from longrein.algorithms import make_algorithm
from longrein.algorithms.interface import Arrays
from longrein.errors import SettingsError, StorageError
from longrein.policy.acting import Acting, act
from longrein.policy.actions import ActionLayout, limits
from longrein.policy.arrays import from_arrays
from longrein.policy.columns import Columns, choice_runs, for_network, kind_of, start_of
from longrein.policy.freezing import frozen_graph
from longrein.spaces import Box, Leaf
from longrein.training.config_reading import algorithm_for, model_for
from longrein.training.frozen import load_trial, pick_policy
from longrein.training.run_folder import PathLike, write_file

FORMAT = 1
_ROWS_CHECKED = 100
_TIES_ALLOWED = 2
"""Rounding may tip a near tie between two choices."""


def export(
    run: PathLike,
    out: PathLike,
    policy: str | None = None,
    trial: int | None = None,
    checkpoint: str = "latest",
) -> Path:
    """Export a policy of a run's best trial. The file takes raw observations and acts greedily."""
    saved = load_trial(run, trial, checkpoint)
    name = pick_policy(saved.checkpoint.policies, policy)
    kept, role, config = saved.checkpoint.policies[name], saved.roster.roles[name], saved.config
    if not kept.graph:
        raise SettingsError(f"policy {name!r} is a script, so there is nothing to export")
    description = {
        "format": FORMAT,
        "policy": name,
        "observation_space": without_mask(role.spaces.observation),
        "action_space": role.spaces.action,
    }
    metadata = {"longrein": msgspec.json.encode(description).decode()}
    model = frozen_graph(kept.graph, kept.weights, metadata)

    inputs = _trial_inputs(model, role, kept.weights)
    if kept.state:
        algorithm = make_algorithm(algorithm_for(config, name), model_for(config, name), role, 0)
        acting = from_arrays(algorithm.acting(), kept.weights, StorageError, "the checkpoint")
        expected = _through_jax(acting, role, inputs)
    else:  # A frozen policy's network belongs to another run. Its graph is all that is here.
        noise = _zero_inputs(kept.graph, names.NOISE)
        expected = _through_graph(kept.graph, role, inputs | kept.weights | noise)
    _require_agreement(role, _through_graph(model, role, inputs), expected)

    path = Path(out)
    if not path.name or path.is_dir():
        raise SettingsError(f"out: expected a file name such as policy.onnx, got the folder {path}")
    write_file(path, model)
    return path


def _trial_inputs(model: bytes, role: Role, weights: Arrays) -> Arrays:
    """Random observations, as spread out as those seen in training, with masks and memories."""
    rng, codec = np.random.default_rng(0), role.observations
    inputs = {
        name: _random_column(leaf, rng, weights, f"normaliser/{name}")
        for name, leaf in zip(names.leaf_names(names.OBSERVATION, codec), codec.leaves)
    }
    if role.masks.size:
        inputs[names.MASK] = rng.random((_ROWS_CHECKED, role.masks.size)) < 0.7
        for run in ActionLayout.of(role.actions).runs:
            if run.mask_start is not None:
                starts = run.mask_start + run.choices * np.arange(run.elements)
                legal = starts + rng.integers(run.choices, size=(_ROWS_CHECKED, run.elements))
                np.put_along_axis(inputs[names.MASK], legal, True, 1)
    for name, zeros in _zero_inputs(model, names.MEMORY).items():
        inputs[name] = rng.uniform(-1, 1, zeros.shape).astype(np.float32)
    return inputs


def _random_column(leaf: Leaf, rng: np.random.Generator, weights: Arrays, scale: str) -> Any:
    column: Any
    shape, kind = (_ROWS_CHECKED, *leaf.shape), kind_of(leaf)
    if isinstance(leaf.space, Box):
        spread = rng.normal(size=shape) / weights[f"{scale}/inverse_std"]
        column = np.clip(weights[f"{scale}/mean"] + spread, *limits(leaf.space))
    elif kind == "choices":
        counts, sizes = zip(*choice_runs(leaf))
        ends = np.repeat(sizes, counts).reshape(leaf.shape[leaf.sequence is not None :])
        column = start_of(leaf) + rng.integers(ends, size=shape)
    else:
        column = rng.integers(getattr(leaf.space, "max_length", 1) + 1, size=shape)
    return column.astype(leaf.dtype)


def _zero_inputs(model: bytes, prefix: str) -> Arrays:
    ports = [p for p in names.session_for(model).get_inputs() if p.name.startswith(prefix)]
    return {p.name: np.zeros((_ROWS_CHECKED, *p.shape[1:]), np.float32) for p in ports}


def _through_graph(model: bytes, role: Role, inputs: Arrays) -> Columns:
    actions = names.session_for(model).run(names.leaf_names(names.ACTION, role.actions), inputs)
    return list(actions)


def _through_jax(acting: Acting, role: Role, inputs: Arrays) -> Columns:
    codec = role.observations
    raw = [inputs[name] for name in names.leaf_names(names.OBSERVATION, codec)]
    noise = {kind: np.zeros(size, np.float32) for kind, size in acting.policy.noise_sizes().items()}
    with jax.default_matmul_precision("highest"):  # A GPU would round more than the file does.
        actions, _ = jax.jit(jax.vmap(act, (None, 0, 0, 0, None)))(
            acting, for_network(codec, raw), inputs.get(names.MASK), inputs.get(names.MEMORY), noise
        )
    final = []
    for leaf, action in zip(role.actions.leaves, actions):
        column = np.asarray(action, np.float64) + start_of(leaf)
        if isinstance(leaf.space, Box):
            column = column if leaf.dtype.kind == "f" else column.round()
            column = column.clip(*limits(leaf.space))
        final.append(column)
    return final


def _require_agreement(role: Role, got: Columns, expected: Columns) -> None:
    differs = np.zeros(_ROWS_CHECKED, bool)
    for slot, leaf, ours, theirs in zip(
        ActionLayout.of(role.actions).slots, role.actions.leaves, got, expected
    ):
        ours, theirs = (
            np.asarray(x, np.float64).reshape(_ROWS_CHECKED, -1) for x in (ours, theirs)
        )
        slack = 1e-3 * (np.abs(theirs) + slot.radius) if leaf.dtype.kind == "f" else 0
        differs |= ~(np.abs(ours - theirs) <= slack).all(1)
    if differs.sum() > _TIES_ALLOWED:
        raise StorageError(
            f"policy {role.name!r} was not exported: the ONNX model and the trained network act "
            f"differently on {differs.sum()} of {_ROWS_CHECKED} observations"
        )
