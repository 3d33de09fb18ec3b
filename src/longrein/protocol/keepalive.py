"""Notice a peer whose machine or network is gone, without asking its program to answer."""

from __future__ import annotations

import socket
from typing import Any

_OPTIONS = {"TCP_KEEPIDLE": 20, "TCP_KEEPALIVE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


def keep_alive(connection: Any) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _OPTIONS.items():
        if hasattr(socket, name):  # Each system has its own subset.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
