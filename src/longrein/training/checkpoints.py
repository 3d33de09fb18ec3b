"""A checkpoint is one safetensors file: arrays, and a JSON header. Loading one runs no code."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from longrein import files
from longrein.acting.roster import Layout
from longrein.algorithms.interface import Arrays
from longrein.errors import StorageError
from longrein.ledger.records import Step

FORMAT = 1
SUFFIX = ".safetensors"


class SavedPolicy(msgspec.Struct):
    version: int = 0
    random_state: str = ""
    """The actor's, as JSON."""
    graph: bytes = b""
    """Empty for a scripted policy."""
    weights: dict[str, Any] = {}
    state: dict[str, Any] = {}
    """The algorithm's. Empty for a policy that does not learn."""
    waiting: list[Step] = []
    """Ready steps that no batch had taken when the run stopped."""


class Checkpoint(msgspec.Struct):
    layout: Layout
    policies: dict[str, SavedPolicy]
    iteration: int
    timesteps: int
    episodes: int
    seconds: float
    values: dict[str, Any] = {}
    """The trial's own hyperparameters, by dotted key."""
    best_score: float | None = None


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Replace the file in one step, once the new one is whole and on the disk."""
    arrays: Arrays = {}
    headers = {}
    for number, (name, policy) in enumerate(checkpoint.policies.items()):
        headers[name] = SavedPolicy(policy.version, policy.random_state)
        steps = [
            msgspec.structs.asdict(step) | {"info": None, "outputs": None}
            for step in policy.waiting
        ]
        for part, data in (("graph", policy.graph), ("waiting", msgspec.msgpack.encode(steps))):
            arrays[f"{number}/{part}"] = np.frombuffer(data, np.uint8)
        for part, named in (("weights", policy.weights), ("state", policy.state)):
            arrays |= {
                f"{number}/{part}/{key}": np.asarray(a, order="C") for key, a in named.items()
            }
    header = msgspec.json.encode(msgspec.structs.replace(checkpoint, policies=headers)).decode()
    metadata = {"format": str(FORMAT), "longrein": header, "crc32": _checksum(header, arrays)}
    with files.storing(path):
        path.parent.mkdir(exist_ok=True)
    with files.replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata))
        file.flush()
        os.fsync(file.fileno())
    files.sync(path.parent)


def load(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise StorageError(f"the checkpoint {path} is damaged or unreadable: {error}") from None
    if "longrein" not in metadata:
        raise StorageError(f"{path} is damaged, or is not a Longrein checkpoint")
    if (found := metadata.get("format")) != str(FORMAT):
        raise StorageError(f"the checkpoint {path} has format {found}; this version reads {FORMAT}")
    if metadata.get("crc32") != _checksum(metadata["longrein"], arrays):
        raise StorageError(f"the checkpoint {path} is damaged: its checksum does not match")
    checkpoint = msgspec.json.decode(metadata["longrein"], type=Checkpoint)
    for number, policy in enumerate(checkpoint.policies.values()):
        policy.graph = arrays[f"{number}/graph"].tobytes()
        waiting = msgspec.msgpack.decode(arrays[f"{number}/waiting"].tobytes())
        policy.waiting = [Step(**fields) for fields in waiting]
        policy.weights = _under(f"{number}/weights/", arrays)
        policy.state = _under(f"{number}/state/", arrays)
    return checkpoint


def path_in(trial_folder: Path, name: str = "latest") -> Path:
    return trial_folder / "checkpoints" / f"{name}{SUFFIX}"


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


def _checksum(header: str, arrays: Arrays) -> str:
    checksum = zlib.crc32(header.encode())
    for key, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{key}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return str(checksum)
