"""Steps packed into a few runs of bytes, which are quick to store and to turn into columns."""

from __future__ import annotations

import struct
from math import nan

import msgspec
import numpy as np

from longrein.ledger.records import Step
from longrein.reporting.infos import encode_info

SCALARS = np.dtype(
    [(name, "<i8") for name in ("life", "index", "t", "version")]
    + [(name, "<f8") for name in ("reward", "logp", "time", "elapsed")]
    + [(name, "?") for name in ("terminated", "truncated", "has_next_obs")]
)
EXTRAS = ("mask", "next_mask", "state", "next_state", "info")
_pack = struct.Struct("<4q4d3?").pack


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """Some steps of one episode. A step's life tells its agent and policy."""

    scalars: bytes
    """A row of SCALARS for each step, with NaN for None."""
    obs: bytes
    action: bytes
    next_obs: bytes
    extras: list[list[bytes | None]]
    """A column for each of EXTRAS, or nothing at all if no step has any."""

    @property
    def steps(self) -> int:
        return len(self.scalars) // SCALARS.itemsize

    @property
    def size(self) -> int:
        extras = sum(sum(map(len, filter(None, column))) for column in self.extras)
        return len(self.scalars) + len(self.obs) + len(self.action) + len(self.next_obs) + extras


def chunk_of(steps: list[Step]) -> Chunk:
    scalars, obs, actions, next_obs, plain = [], [], [], [], True
    for s in steps:
        scalars.append(
            _pack(
                s.life, s.index, s.t, s.version, s.reward,
                nan if s.logp is None else s.logp,
                nan if s.time is None else s.time,
                nan if s.elapsed is None else s.elapsed,
                s.terminated, s.truncated, s.next_obs is not None,
            )
        )  # fmt: skip
        obs.append(s.obs)
        actions.append(s.action)
        next_obs.append(s.next_obs or b"")
        if s.info or s.mask or s.next_mask or s.state or s.next_state:
            plain = False
    extras = [] if plain else _extras(steps)
    return Chunk(b"".join(scalars), b"".join(obs), b"".join(actions), b"".join(next_obs), extras)


def _extras(steps: list[Step]) -> list[list[bytes | None]]:
    return [
        [s.mask for s in steps],
        [s.next_mask for s in steps],
        [s.state for s in steps],
        [s.next_state for s in steps],
        [encode_info(s.info) if s.info else None for s in steps],
    ]
