"""Read RLlib's JSON step logs: a batch a line, cut here into one table for each policy."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longrein.acting.roster import SOLE_POLICY
from longrein.errors import LongreinError, StorageError
from longrein.rllib.pickles import read_pickle
from longrein.spaces.codec import shown

Column = Any
"""An array with a row for each step, or a dict or tuple of columns."""


class Table(NamedTuple):
    """One policy's steps on one line."""

    policy: str
    obs: Column
    next_obs: Column
    actions: Column
    rewards: list[float]
    terminated: list[bool]
    truncated: list[bool]
    infos: list[Any]
    infos_lag: bool
    """Whether a row holds the info that came with its observation, and not with its reward."""
    episodes: list[Any]
    """This, `t` and `logp` hold None where the log lacks them."""
    agents: list[int]
    t: list[Any]
    logp: list[Any]
    logits: int
    """How many numbers described each action's distribution, or 0."""


class Line(NamedTuple):
    place: str
    tables: list[Table]


def log_files(path: Path) -> list[Path]:
    """In the order written: RLlib numbers a worker's files without padding."""
    if not path.exists():
        raise StorageError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    found = list(path.rglob("output-*.json")) or list(path.glob("*.json"))
    if not found:
        raise StorageError(f"{path} holds no RLlib step logs (output-*.json)")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def read_lines(files: list[Path]) -> Iterator[Line]:
    for file in files:
        try:
            with file.open("rb") as lines:
                for number, text in enumerate(lines, 1):
                    if text.strip():
                        with blaming(place := f"{file}, line {number}"):
                            tables = _tables(text)
                        yield Line(place, tables)
        except OSError as error:
            raise StorageError(f"cannot read {file}: {error.strerror}") from None


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (LongreinError, ValueError, RecursionError) as error:
        raise StorageError(f"{place}: {error}") from None


def _tables(text: bytes) -> list[Table]:
    try:
        batch = json.loads(text)
    except ValueError as error:
        started = text.lstrip().startswith(b'{"') and not text.rstrip().endswith(b"}")
        cause = "the line is cut off" if started else "expected a batch of RLlib's, as JSON"
        raise ValueError(f"{cause} ({error})") from None
    kind = batch.get("type") if isinstance(batch, dict) else None
    if kind == "SampleBatch":
        batches = {SOLE_POLICY: batch}
    elif kind == "MultiAgentBatch" and isinstance(batch.get("policy_batches"), dict):
        batches = batch["policy_batches"]
    else:
        expected = "RLlib's SampleBatch, or a MultiAgentBatch with policy_batches"
        raise ValueError(f"type: expected {expected}, got {shown(kind)}")
    if not all(isinstance(columns, dict) for columns in batches.values()):
        raise ValueError("expected a dict of columns for each policy")
    return [_table(name, batch) for name, batch in batches.items() if batch.get("rewards") != []]


def _table(policy: str, batch: dict[str, Any]) -> Table:
    def unpacked(name: str) -> Any:
        if name not in batch:
            raise ValueError(f"policy {policy!r} has no column {name!r}")
        return _decompressed(batch[name], name) if isinstance(batch[name], str) else batch[name]

    rows = _numbers(unpacked("rewards"), "rewards").size

    def flat(name: str, kinds: str, absent: Any = ...) -> list[Any]:
        if name not in batch and absent is not ...:
            return [absent] * rows
        array = np.asarray(unpacked(name))
        if array.shape != (rows,):
            raise ValueError(f"{name}: expected {rows} single values, got shape {array.shape}")
        values = array.tolist()
        if kinds == "iu" and array.dtype.kind == "f" and all(v.is_integer() for v in values):
            return [int(value) for value in values]
        if array.dtype.kind not in kinds:
            expected = "whole numbers" if kinds == "iu" else "numbers"
            raise ValueError(f"{name}: expected {expected}, got {shown(values)}")
        return list(values)

    old = "terminateds" not in batch and "dones" in batch
    infos = unpacked("infos") if "infos" in batch else [None] * rows
    if not isinstance(infos, list) or len(infos) != rows:
        raise ValueError(f"infos: expected a list of {rows}")
    done = flat("dones" if old else "terminateds", "biuf")
    truncated = flat("truncateds", "biuf", False)
    if old:  # Gym's time limit said so in the info, and counted as done.
        truncated = [isinstance(i, dict) and i.get("TimeLimit.truncated") is True for i in infos]
        done = [flag and not cut for flag, cut in zip(done, truncated)]
    logp = flat("action_logp", "iuf", None)
    if "action_logp" not in batch:
        logp = [float(np.log(p)) if p > 0 else None for p in flat("action_prob", "iuf", 0)]
    logits = np.shape(unpacked("action_dist_inputs") if "action_dist_inputs" in batch else [])
    return Table(
        policy,
        obs=_column(unpacked("obs"), "obs", rows),
        next_obs=_column(unpacked("new_obs"), "new_obs", rows),
        actions=_column(unpacked("actions"), "actions", rows),
        rewards=[float(reward) for reward in flat("rewards", "biuf")],
        terminated=[bool(flag) for flag in done],
        truncated=[bool(cut and not flag) for flag, cut in zip(done, truncated)],
        infos=infos,
        infos_lag=not old and "unroll_id" in batch,
        episodes=flat("eps_id", "iufU", None),
        agents=flat("agent_index", "iu", 0),
        t=flat("t", "iu", None),
        logp=logp,
        logits=logits[1] if len(logits) == 2 else 0,
    )


def _decompressed(text: str, name: str) -> Any:
    try:
        packed = pa.py_buffer(base64.b64decode(text, validate=True))
        return read_pickle(pa.input_stream(packed, compression="lz4").read())
    except (ValueError, OSError) as error:
        raise ValueError(f"{name}: cannot unpack it: {error}") from None


def _column(given: Any, name: str, rows: int) -> Column:
    if isinstance(given, list) and len(given) == rows and isinstance(given[0], dict):
        if not all(isinstance(row, dict) and row.keys() == given[0].keys() for row in given):
            raise ValueError(f"{name}: its rows have different keys")
        given = {key: [row[key] for row in given] for key in given[0]}
    if isinstance(given, dict) and given:
        return {str(key): _column(given[key], f"{name}[{key!r}]", rows) for key in given}
    if isinstance(given, list) and len(given) != rows:  # JSON writes a tuple of columns as a list.
        parts = all(isinstance(p, dict) or (isinstance(p, list) and len(p) == rows) for p in given)
        given = tuple(given) if parts else given
    if isinstance(given, tuple) and given:
        return tuple(_column(part, f"{name}[{i}]", rows) for i, part in enumerate(given))
    array = _numbers(given, name)
    if array.shape[:1] != (rows,):
        raise ValueError(f"{name}: expected {rows} rows, got shape {array.shape}")
    return array if isinstance(given, np.ndarray) else _narrowed(array)


def _numbers(given: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"{name}: its rows have different shapes") from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(f"{name}: expected numbers")
    if not np.isfinite(array).all():
        raise ValueError(f"{name}: expected finite numbers, got NaN or infinity")
    return array


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """JSON keeps no dtype. Floats were float32 and images were bytes, if that loses nothing."""
    if array.dtype.kind != "f" and array.ndim < 3:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32 if array.dtype.kind == "f" else np.uint8)
    return narrow if np.array_equal(narrow, array) else array
