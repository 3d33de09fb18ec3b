"""The recording's schema: chunks of steps in, one Arrow table out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, Layout, LifeRecord, Role, Roster
from longrein.reporting.chunks import EXTRAS, SCALARS, Chunk
from longrein.reporting.columns import labels, nested, numbers, texts
from longrein.spaces import Box, Codec, codec_for

NESTED = {
    "obs": "obs",
    "action": "action",
    "next_obs": "next_obs",
    "action_mask": "mask",
    "next_action_mask": "next_mask",
    "state": "state",
    "next_state": "next_state",
}
"""The columns that hold a space's values, each with the field of a step that fills it."""


class Schema:
    """Which nested columns a layout has, and how its policies share them."""

    def __init__(self, layout: Layout) -> None:
        roles = {name: _codecs_of(role) for name, role in Roster(layout).roles.items()}
        self.codecs: dict[str, dict[str, Codec]] = {}
        """By column, then by policy."""
        self.shared: dict[str, bool] = {}
        """Whether a column has one type for all. If not, it has a field for each policy."""
        for column in NESTED:
            if codecs := {name: role[column] for name, role in roles.items() if column in role}:
                types = {nested(c.space, np.zeros(0, c.dtype)).type for c in codecs.values()}
                self.codecs[column], self.shared[column] = codecs, len(types) == 1

    def table(self, records: list[EpisodeRecord], chunks: list[Chunk]) -> Any:
        """A row for each step, where each chunk is from the episode at the same place."""
        counts = np.array([chunk.steps for chunk in chunks], int)
        scalars = np.frombuffer(b"".join([chunk.scalars for chunk in chunks]), SCALARS)
        episode_of = np.repeat(np.arange(len(records)), counts)
        lives, life_of = _lives(records, episode_of, scalars["life"])
        policies, policy_of = _coded([life.policy for life in lives], life_of)
        if unknown := set(policies) - self.codecs["obs"].keys():
            raise StorageError(f"cannot record policies {sorted(unknown)}: the layout lacks them")

        extras: dict[str, list[bytes | None]] = {name: [] for name in EXTRAS}
        if any(chunk.extras for chunk in chunks):
            for chunk in chunks:
                for place, values in enumerate(extras.values()):
                    values += chunk.extras[place] if chunk.extras else [None] * chunk.steps
        spaces = {}
        for column in self.codecs:
            field = NESTED[column]
            if field in extras:
                data = b"".join(filter(None, extras[field]))
                present = np.array(extras[field], object).astype(bool) if data else False
            else:
                data = b"".join([getattr(chunk, field) for chunk in chunks])
                present = scalars["has_next_obs"] if field == "next_obs" else True
            owners = np.where(present, policy_of, -1)
            spaces[column] = self._nested(column, data, policies, owners)

        def optional(name: str) -> Any:
            return numbers(scalars[name], ~np.isnan(scalars[name]))

        columns = {
            "episode_id": labels(*_coded([record.id for record in records], episode_of)),
            "agent": labels(*_coded([life.agent for life in lives], life_of)),
            "policy": labels(policies, policy_of),
            "t": numbers(scalars["t"]),
            "obs": spaces.pop("obs"),
            "action": spaces.pop("action"),
            "reward": numbers(scalars["reward"]),
            "next_obs": spaces.pop("next_obs"),
            **{name: numbers(scalars[name]) for name in ("terminated", "truncated")},
            "info": texts(extras["info"] or [None] * len(scalars)),
            **{name: optional(name) for name in ("logp", "time", "elapsed")},
            **spaces,
            **{name: numbers(scalars[name]) for name in ("life", "index", "version")},
            "serial": numbers(np.array([r.serial for r in records], np.int64)[episode_of]),
            "status": labels(*_coded([record.status for record in records], episode_of)),
        }
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def _nested(self, column: str, data: bytes, policies: list[str], owners: NDArray[Any]) -> Any:
        """`data` has a packed row for each owner, an index into `policies`, that is not -1."""
        codecs = self.codecs[column]
        sizes = [codecs[name].dtype.itemsize if name in codecs else 0 for name in policies]
        row_sizes = np.array([*sizes, 0])[owners]
        if row_sizes.sum() != len(data):
            raise StorageError(f"cannot record {column}: its values do not fit the layout's space")
        pieces = {}
        for policy, codec in codecs.items():
            own = owners == (policies.index(policy) if policy in policies else len(policies))
            places, packed = np.flatnonzero(own), np.frombuffer(data, np.uint8)
            if len(places) * codec.dtype.itemsize < len(data):
                packed = packed[np.repeat(own, row_sizes)]
            pieces[policy] = nested(codec.space, np.frombuffer(packed.data, codec.dtype)), places
        if self.shared[column]:
            return _interleaved(list(pieces.values()), len(owners))
        fields = [_interleaved([piece], len(owners)) for piece in pieces.values()]
        return pa.StructArray.from_arrays(fields, list(pieces), mask=numbers(owners < 0))


def _codecs_of(role: Role) -> dict[str, Codec]:
    codecs = {"obs": role.observations, "action": role.actions, "next_obs": role.observations}
    if role.masks.size:
        mask = codec_for(Box((role.masks.size,), 0, 1, "bool"))
        codecs |= {"action_mask": mask, "next_action_mask": mask}
    if role.states:
        codecs |= {"state": role.states, "next_state": role.states}
    return codecs


def _lives(
    records: list[EpisodeRecord], episode_of: NDArray[Any], numbered: NDArray[Any]
) -> tuple[list[LifeRecord], NDArray[Any]]:
    """The episodes' lives, and which of them each step belongs to."""
    lives = [life for record in records for life in record.lives]
    episodes = np.repeat(np.arange(len(records)), np.array([len(r.lives) for r in records], int))
    known = np.array([life.life for life in lives], np.int64)
    span = 1 + max(known.max(initial=0), numbered.max(initial=0))
    keys, wanted = episodes * span + known, episode_of * span + numbered
    order = np.argsort(keys)
    places = np.searchsorted(keys[order], wanted)
    if (np.append(keys[order], -1)[places] != wanted).any():
        raise StorageError("cannot record a step whose life is not among its episode's lives")
    return lives, order[places]


def _coded(values: Sequence[str], picks: NDArray[Any]) -> tuple[list[str], NDArray[Any]]:
    """The distinct values, and the code among them of each value that is picked."""
    codes = {name: code for code, name in enumerate(dict.fromkeys(values))}
    return list(codes), np.array([codes[value] for value in values], np.int32)[picks]


def _interleaved(pieces: list[tuple[Any, NDArray[Any]]], length: int) -> Any:
    """Put each array's values at its places, and null everywhere else."""
    for array, places in pieces:
        if len(places) == length:
            return array
    places = np.concatenate([places for _, places in pieces])
    if not len(places):
        return pa.nulls(length, pieces[0][0].type)
    sources = np.full(length, -1)
    sources[places] = np.arange(len(places))
    return pa.concat_arrays([array for array, _ in pieces]).take(numbers(sources, sources >= 0))
