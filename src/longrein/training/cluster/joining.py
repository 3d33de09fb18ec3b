"""Join the cluster that the user names. Nothing here can start one."""

from __future__ import annotations

import importlib.util
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from longrein.errors import SettingsError

_PROBE_SECONDS = 3.0
# HTTP/2's opening words and an empty SETTINGS frame. A gRPC server answers with its own.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"

_lock = threading.Lock()
_runs = 0
"""Those that share the connection, if Longrein made it."""


@contextmanager
def joined(address: str) -> Iterator[None]:
    """A connection that the user's script has made is used, and left open."""
    global _runs
    host, port = _host_and_port(address)
    if importlib.util.find_spec("ray") is None:
        raise SettingsError('[cluster] needs Ray: install "longrein[ray]"')
    _probe(address, host, port)
    import ray

    with _lock:
        ours = bool(_runs) or not ray.is_initialized()
        if ray.is_initialized():
            _require_same(address, host, port, ray.get_runtime_context().gcs_address)
        else:
            _connect(address)
        _runs += ours
    try:
        yield
    finally:
        with _lock:
            _runs -= ours
            if ours and not _runs:
                ray.shutdown()


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    raise SettingsError(
        f"cluster.address: expected the HOST:PORT of a running Ray head, got {address!r}; "
        "Longrein neither starts a cluster nor looks for one"
    )


def _probe(address: str, host: str, port: int) -> None:
    """Ray itself would go on trying a wrong address for many minutes."""
    try:
        with socket.create_connection((host, port), _PROBE_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            connection.sendall(_PREFACE)
            if connection.recv(4, socket.MSG_WAITALL)[3:] == b"\4":
                return
            cause = "something else listens there"
    except (OSError, UnicodeError) as error:
        cause = str(error)
    raise SettingsError(
        f"cluster.address: no Ray head answers at {address} ({cause}); "
        "use the address that `ray start --head` printed"
    )


def _connect(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        ray.shutdown()
        raise SettingsError(
            f"cluster.address: cannot join the cluster at {address}: {error}\n"
            "This machine needs the cluster's Ray token, if it has one, and must be a node: "
            f"ray start --address={address} --num-cpus=0"
        ) from None


def _require_same(address: str, host: str, port: int, current: str) -> None:
    import ray

    current_host, current_port = _host_and_port(current)
    named = {found[4][0] for found in socket.getaddrinfo(host, port)}
    if named & {"127.0.0.1", "::1"}:  # Ray replaces these with the machine's own address.
        named.add(ray.util.get_node_ip_address())
    if port != current_port or current_host not in {host, *named}:
        raise SettingsError(f"cluster.address is {address}, but this process has joined {current}")
