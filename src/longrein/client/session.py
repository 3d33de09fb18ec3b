"""A session with the server that outlasts its connections: each request is run exactly once."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator

import msgspec

from longrein.acting.limits import Limits
from longrein.acting.roster import Layout, Roster
from longrein.client.websocket import Refused, WebSocket, parse_address
from longrein.errors import CallRefused, ConnectionFailed, SettingsError, TrainingFinished
from longrein.protocol import messages as wire
from longrein.protocol.encoding import read_server_message, to_msgpack

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_LEAST_SILENCE = 3.0  # A busy server pings once a second.


class SessionLost(Exception):
    """The server no longer knew the session. A new one is open, and has run nothing."""


class Session:
    id: str | None = None

    def __init__(
        self,
        address: str,
        hello: wire.Hello,
        token: str | None,
        ca_file: str | None,
        timeout: float,
        connect_timeout: float,
    ) -> None:
        self.address, self._uri = address, parse_address(address)
        self._hello, self._token, self._ca_file, self._timeout = hello, token, ca_file, timeout
        self._socket: WebSocket | None = None
        self._seq = 0
        self._unanswered: bytes | None = None
        self._failure: Exception | None = None
        for _ in self._attempts(connect_timeout):
            with self._retrying():
                self._connect()
                break

    def request(self, calls: list[wire.Call], cautious: bool) -> wire.Reply:
        """Send the calls. If this raises with `in_doubt` set, `recover` finds out how they went."""
        request = wire.Request(self.id or "", self._seq + 1, calls, cautious)
        data = to_msgpack(request)
        if len(data) > self.limits.message_bytes:
            self.limits.enforce("message_bytes", len(data), "the size of the message")
        self._seq, self._unanswered = request.seq, data
        if self._socket:
            try:
                return self._accept(self._socket.exchange(data))
            except OSError:
                self._drop()
            except KeyboardInterrupt:
                self._drop()  # Its reply must not be taken for the next request's.
                raise
        return self.recover()

    @property
    def in_doubt(self) -> bool:
        return self._unanswered is not None

    def recover(self) -> wire.Reply:
        """Reconnect, and repeat the request that got no reply."""
        for _ in self._attempts(self._timeout):
            with self._retrying():
                known, socket = self.id, self._connect()
                if self.id != known:
                    self._unanswered = None
                    raise SessionLost
                return self._accept(socket.exchange(self._unanswered or b""))
        raise AssertionError("the attempts end by raising")

    def close(self) -> None:
        if self._socket and self.id:
            with contextlib.suppress(OSError):
                self._socket.socket.settimeout(_LEAST_SILENCE)
                self._socket.exchange(to_msgpack(wire.Bye(self.id)))
            self._socket.close()
        self._socket = None

    def _accept(self, data: bytes) -> wire.Reply:
        answer = read_server_message(data)
        if type(answer) is wire.Reply:
            self._unanswered = None
            return answer
        assert isinstance(answer, wire.Failure)
        if answer.code == "unknown_session":
            raise ConnectionError(answer.message)
        self._unanswered = None
        raise (TrainingFinished if answer.code == "finished" else CallRefused)(answer.message)

    def _connect(self) -> WebSocket:
        self._drop()
        self._socket = socket = self._open(max(self._timeout, _LEAST_SILENCE))
        hello = msgspec.structs.replace(self._hello, session=self.id)
        answer = read_server_message(socket.exchange(to_msgpack(hello)))
        if not isinstance(answer, wire.Welcome):
            assert isinstance(answer, wire.Failure)
            if answer.code == "finished":
                raise TrainingFinished(answer.message)
            raise SettingsError(f"the server at {self.address} refused: {answer.message}")
        self.nodes = answer.nodes
        if answer.session != self.id:
            layout = {"multi_agent": answer.multi_agent, "policies": answer.policies}
            self.roster = Roster(msgspec.convert(layout, Layout))
            self.limits = msgspec.convert(answer.limits, Limits)
            self.id = answer.session
        return socket

    def _open(self, silence: float) -> WebSocket:
        return WebSocket(self._uri, self._token, self._ca_file, silence)

    def _drop(self) -> None:
        if self._socket:
            self._socket.socket.close()
        self._socket = None

    def _attempts(self, seconds: float) -> Iterator[None]:
        """Once now, then with growing pauses. Raises when the time is up."""
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        while True:
            yield
            left = deadline - time.monotonic()
            if left <= 0:
                raise ConnectionFailed(
                    f"no answer from a Longrein server at {self.address} in {seconds:g} s "
                    f"({self._failure}); is `longrein train` running there?"
                )
            # Spread out, so that hundreds of simulators do not return at one instant.
            time.sleep(min(pause * (0.5 + _jitter.random()), left))
            pause = min(pause * 2, _LONGEST_PAUSE)

    @contextlib.contextmanager
    def _retrying(self) -> Iterator[None]:
        try:
            yield
        except SessionLost:
            raise
        except Refused as error:
            raise ConnectionFailed(f"cannot connect to {self.address}: {error}") from None
        except OSError as error:
            self._drop()
            self._failure = error
        except BaseException:
            self._drop()
            raise


_jitter = random.Random()  # Its own, so that a seeded simulator's random numbers are left alone.
