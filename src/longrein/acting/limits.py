"""Caps on what simulators may send, set well above real use."""

from __future__ import annotations

from typing import Annotated

import msgspec

from longrein.errors import CallRefused

_Count = Annotated[int, msgspec.Meta(ge=1)]


class Limits(msgspec.Struct, forbid_unknown_fields=True):
    """The `[limits]` table. Clients receive it, so that they refuse the same calls."""

    message_bytes: Annotated[int, msgspec.Meta(ge=1024)] = 64 * 2**20
    """The size of one message."""
    nesting: Annotated[int, msgspec.Meta(ge=1, le=200)] = 32
    """How deep lists and dicts may nest in an info."""
    connections: _Count = 10_000
    """Sessions at once, over WebSocket and HTTP together."""
    open_episodes: _Count = 100_000
    """Episodes open at once."""
    agents: _Count = 1_000_000
    """Different agent ids in one episode."""
    metric_names: _Count = 1_000
    """Different metric names in a trial."""
    media_bytes: _Count = 32 * 2**20
    """The size of one image, video or array."""
    media_per_episode: _Count = 10_000
    """Media logged in one episode."""
    name_length: _Count = 256
    """Characters in an episode id, an agent id, or the name of a metric or medium."""

    def enforce(self, setting: str, amount: int, what: str) -> None:
        limit = getattr(self, setting)
        if amount > limit:
            raise CallRefused(f"{what}: {amount} is past the limit of {limit} (limits.{setting})")
