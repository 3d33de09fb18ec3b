"""The `[server]`, `[simulator]` and `[env]` tables."""

from __future__ import annotations

import dataclasses
import sys
from typing import Annotated, Any

import msgspec

from longrein.loading import load_object
from longrein.protocol.messages import DEFAULT_PORT, TOKEN_PATTERN

Count = Annotated[int, msgspec.Meta(ge=1, le=100_000)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
NOT_STORED = "<not stored: "
"""Begins what stands for a Python object in a run's config.toml."""


class ServerSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Where simulators connect. This is the source unless `[env]` or `[offline]` is given."""

    host: str = "127.0.0.1"
    """The address to listen on. Anything but loopback needs a token."""
    port: Annotated[int, msgspec.Meta(ge=0, le=65_535)] = DEFAULT_PORT
    """0 picks a free one. The run's address.txt appears once it listens."""
    abandon_after_seconds: Seconds = 60
    """How long a simulator's episodes wait for it after its connection is lost."""
    lease_seconds: Seconds = 3600
    """How long a plain HTTP session may be silent before its episodes are abandoned."""
    realtime: bool = False
    """Answer even when the learner is behind, and drop those steps, instead of waiting."""
    token: Annotated[str, msgspec.Meta(pattern=TOKEN_PATTERN)] | None = None
    """The secret that clients must show. Unset, LONGREIN_TOKEN is used; beyond loopback, one is
    made. It is kept only in the run's token.txt."""
    certificate: str | None = None
    """A PEM certificate chain. Setting it turns TLS on."""
    private_key: str | None = None
    """The certificate's PEM key, unless it is in the same file."""
    allowed_origins: list[str] = []
    """Web pages that may connect, such as "http://localhost:5173", for a simulator in a browser."""
    rllib_clients: bool = False
    """Also accept RLlib's own PolicyClient, in remote mode."""


class SimulatorSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Simulator processes to start, watch and restart."""

    command: Annotated[list[str], msgspec.Meta(min_length=1)]
    """The program and its arguments. No shell is involved."""
    count: Count = 1
    """How many copies to run."""
    cwd: str = "."
    """The folder to run in."""
    step_timeout_seconds: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """If set, a simulator that sends nothing for this long is restarted."""
    max_failures: Count = 5
    """The run ends when one simulator fails this many times in a row."""


class EnvSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Gymnasium or PettingZoo environments that Longrein steps itself."""

    id: Any
    """A Gymnasium id, "pettingzoo:ID", or "file.py:factory". From Python, also the factory."""
    kwargs: dict[str, Any] = {}
    """Arguments for the environment."""
    count: Count | None = None
    """Copies stepped side by side: 8 if unset, but 1 of an ExternalEnv."""
    time_key: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    """The key of `info` that holds simulated time, to discount decisions at uneven times by."""
    workers: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    """Processes to spread the copies over. It pays once a step takes about 100 µs or more."""

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) and not callable(self.id):
            raise ValueError(f"id must be text or a factory, not {type(self.id).__name__}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker does not run the user's script, so the id's registration travels with it."""
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        spec = registry.get(self.id) if isinstance(self.id, str) else None
        if spec and str(spec.entry_point).startswith("__main__:"):
            spec = dataclasses.replace(spec, entry_point=load_object(spec.entry_point))
        return _registered, (msgspec.structs.asdict(self), spec)


def _registered(fields: dict[str, Any], spec: Any) -> EnvSettings:
    if spec:
        import gymnasium

        gymnasium.registry.setdefault(spec.id, spec)
    return EnvSettings(**fields)
