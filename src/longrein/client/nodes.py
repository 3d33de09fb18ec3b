"""A session's direct line to a node of a cluster, which holds some of its episodes."""

from __future__ import annotations

from longrein.client.session import Session, SessionLost
from longrein.client.websocket import WebSocket, parse_address
from longrein.errors import ConnectionFailed, SettingsError

_REACH_SECONDS = 3.0


class NodeSession(Session):
    """The same session as at the first server, with request numbers of its own."""

    def __init__(self, first: Session, address: str) -> None:
        self._first, self._reached = first, False
        self.roster, self.limits, self.id = first.roster, first.limits, first.id
        super().__init__(address, first._hello, first._token, first._ca_file, first._timeout, 0)
        self._reached = True

    def close(self) -> None:
        """Goodbye is said to the first server."""
        if self._socket:
            self._socket.close()
        self._socket = None

    def _connect(self) -> WebSocket:
        if self._reached:
            # Only the first server can tell a node that is gone from one that is out of reach.
            self._first._connect()
            if self._first.id != self.id or self.address not in self._first.nodes:
                self._unanswered = None
                raise SessionLost
        return super()._connect()

    def _open(self, silence: float) -> WebSocket:
        """Nodes show the first server's certificate, so it is checked against that one's name."""
        name = self._first._uri.host
        socket = WebSocket(self._uri, self._token, self._ca_file, _REACH_SECONDS, name)
        socket.socket.settimeout(silence)
        return socket


def reach(first: Session, address: str) -> NodeSession | None:
    """None if the first server must relay, as from behind a firewall."""
    try:
        if parse_address(address).secure == first._uri.secure:
            return NodeSession(first, address)
    except (ConnectionFailed, SettingsError):
        pass
    return None
