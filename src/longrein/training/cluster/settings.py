"""The `[cluster]` table."""

from __future__ import annotations

from typing import Annotated

import msgspec


class ClusterSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A running Ray cluster to put trials and workers on. It needs the extra `ray`."""

    address: str
    """The head's HOST:PORT, as given to `ray start --address`. Longrein never starts a cluster."""
    resources: dict[str, Annotated[float, msgspec.Meta(gt=0)]] = {}
    """Ray resources that each process of trials reserves, such as `{ GPU = 1 }`."""
    files: list[str] = []
    """Files and folders that your code reads, to copy to the nodes beside it."""
