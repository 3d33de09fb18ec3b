"""One WebSocket on a blocking socket: a message out, a message back, and no threads."""

from __future__ import annotations

import contextlib
import re
import socket
from collections import deque
from urllib.parse import urlsplit

import msgspec
from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.uri import WebSocketURI

from longrein.errors import ConnectionFailed, SettingsError
from longrein.protocol.eagerness import Eagerness
from longrein.protocol.keepalive import keep_alive
from longrein.protocol.messages import PATH, TOKEN_PATTERN, Failure

_SCHEMES = {"http": False, "ws": False, "https": True, "wss": True}
_READ_BYTES = 2**16


class Refused(ConnectionFailed):
    """The server is there, and trying again would not help."""


def parse_address(address: str) -> WebSocketURI:
    try:
        parts = urlsplit(address.strip() if "://" in address else f"http://{address.strip()}")
        secure = _SCHEMES[parts.scheme]
        if parts.hostname:
            port = parts.port or (443 if secure else 80)
            return WebSocketURI(secure, parts.hostname, port, parts.path.rstrip("/") + PATH, "")
    except (KeyError, ValueError):
        pass
    raise SettingsError(f"address: expected one like http://127.0.0.1:9900, got {address!r}")


class WebSocket:
    """Raises OSError when the connection is lost, or silent for `timeout` seconds."""

    def __init__(
        self,
        uri: WebSocketURI,
        token: str | None,
        ca_file: str | None,
        timeout: float,
        certified: str | None = None,
    ) -> None:
        self._protocol = ClientProtocol(uri, max_size=None)
        self._messages: deque[bytes] = deque()
        self._fragments: list[bytes] = []
        self.socket = socket.create_connection((uri.host, uri.port), timeout)
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(self.socket)
            if uri.secure:
                self._secure(certified or uri.host, ca_file)
            self._shake_hands(token)
            self._eagerness = Eagerness(self.socket)
        except BaseException:
            self.socket.close()
            raise

    def exchange(self, message: bytes) -> bytes:
        # A server that has said goodbye and gone makes the send fail, but its words are still here.
        try:
            self._protocol.send_binary(message)
            self._flush()
        except (ConnectionError, WebSocketException):
            pass
        self._eagerness.poll()
        while not self._messages:
            self._read()
        self._eagerness.note_message()
        return self._messages.popleft()

    def close(self) -> None:
        with contextlib.suppress(OSError, WebSocketException):
            self._protocol.send_close()
            self._flush()
        self.socket.close()

    def _secure(self, host: str, ca_file: str | None) -> None:
        import ssl

        try:
            context = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise Refused(f"ca_file: cannot load {ca_file}: {error}") from None
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The server's own may be trusted.
        try:
            self.socket = context.wrap_socket(self.socket, server_hostname=host)
        except ssl.SSLCertVerificationError as error:
            advice = "pass ca_file= or set LONGREIN_CA_FILE to trust your own certificate"
            raise Refused(f"the certificate is refused: {error.verify_message}; {advice}") from None

    def _shake_hands(self, token: str | None) -> None:
        request = self._protocol.connect()
        if token:
            if not re.fullmatch(TOKEN_PATTERN, token):
                raise SettingsError("token: expected printable ASCII with no spaces")
            request.headers["Authorization"] = f"Bearer {token}"
        self._protocol.send_request(request)
        self._flush()
        while self._protocol.state is State.CONNECTING and not self._protocol.handshake_exc:
            self._read()
        error = self._protocol.handshake_exc
        if isinstance(error, InvalidStatus) and error.response.status_code < 500:
            with contextlib.suppress(msgspec.DecodeError):
                raise Refused(msgspec.json.decode(error.response.body, type=Failure).message)
            raise Refused(f"this is not a Longrein server ({error})")
        if error:
            raise ConnectionError(f"the handshake failed ({error}); is it http or https?")

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self.socket.sendall(data)

    def _read(self) -> None:
        data = self.socket.recv(_READ_BYTES)
        if not data:
            raise ConnectionError("the server closed the connection")
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if not isinstance(event, Frame):
                continue
            if event.opcode is Opcode.BINARY and event.fin:
                self._messages.append(bytes(event.data))
            elif event.opcode in (Opcode.BINARY, Opcode.CONT):  # A proxy may split a message.
                self._fragments.append(bytes(event.data))
                if event.fin:
                    self._messages.append(b"".join(self._fragments))
                    self._fragments.clear()
            elif event.opcode is Opcode.PING:
                self._flush()
            elif (close := self._protocol.close_rcvd) and close.code == CloseCode.MESSAGE_TOO_BIG:
                raise Refused(close.reason)
