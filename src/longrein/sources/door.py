"""Accept connections, so that silent ones crowd out neither simulators nor the run's own files."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable
from typing import Any

from longrein.sources.access import Access

MOST_STRANGERS = 1024
_SPARE_FILES = 1024


class Door:
    """A connection is a stranger until it is let in, and the oldest stranger makes way."""

    def __init__(self, access: Access, connections: int) -> None:
        self._access = access
        self.files = _raise_file_limit(2 * connections + MOST_STRANGERS + _SPARE_FILES)
        room = self.files - min(_SPARE_FILES, self.files // 2)
        self._most_strangers = min(MOST_STRANGERS, room // 4)
        self._most_inside = room - self._most_strangers
        # By file descriptor. Closed ones stay until their number is used again, or room is short.
        self._strangers: dict[int, socket.socket] = {}
        self._inside: dict[int, socket.socket] = {}
        self._greetings: set[asyncio.Task[None]] = set()

    async def keep_open(self, protocol: Callable[[], Any]) -> None:
        """Until cancelled."""
        loop, listener = asyncio.get_running_loop(), self._access.socket
        listener.setblocking(False)
        try:
            while True:
                try:
                    connection, _ = await loop.sock_accept(listener)
                except OSError:
                    await asyncio.sleep(0.05)
                    continue
                self._note(connection)
                self._greetings.add(task := loop.create_task(self._greet(connection, protocol)))
                task.add_done_callback(self._greetings.discard)
                await asyncio.sleep(0)
        finally:
            for task in self._greetings:
                task.cancel()
            await asyncio.gather(*self._greetings, return_exceptions=True)

    def let_in(self, connection: Any) -> bool:
        """False if there are no file descriptors to spare."""
        if connection is None or (number := connection.fileno()) not in self._strangers:
            return True
        if len(self._inside) >= self._most_inside:
            self._inside = {n: other for n, other in self._inside.items() if other.fileno() == n}
            if len(self._inside) >= self._most_inside:
                return False
        self._inside[number] = self._strangers.pop(number)
        return True

    def _note(self, connection: socket.socket) -> None:
        for known in (self._strangers, self._inside):
            known.pop(connection.fileno(), None)
        self._strangers[connection.fileno()] = connection
        if len(self._strangers) > self._most_strangers:
            with contextlib.suppress(OSError):  # Its transport sees the end, and closes it.
                self._strangers.pop(next(iter(self._strangers))).shutdown(socket.SHUT_RDWR)

    async def _greet(self, connection: socket.socket, protocol: Callable[[], Any]) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):  # A failed TLS handshake is the stranger's business.
            await loop.connect_accepted_socket(protocol, connection, ssl=self._access.tls)


def _raise_file_limit(wanted: int) -> int:
    """Returns how many files the process may have open."""
    if sys.platform == "win32":
        return wanted
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (wanted if n == resource.RLIM_INFINITY else min(n, wanted) for n in limits)
    if soft < hard:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
            return hard
    return soft
