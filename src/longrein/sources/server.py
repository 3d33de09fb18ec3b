"""Carry messages over WebSocket and plain HTTP, on one port, from a thread of their own."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from longrein.protocol import messages as wire
from longrein.protocol.eagerness import Eagerness
from longrein.protocol.encoding import read_client_message, to_json, to_msgpack
from longrein.protocol.keepalive import keep_alive
from longrein.sources.access import Access
from longrein.sources.door import Door
from longrein.sources.service import FINISHED, Service
from longrein.sources.sessions import Session

T = TypeVar("T")
_TICK_SECONDS = 0.1
_PING_SECONDS = 1.0
_LINGER_SECONDS = 3.0
_COOKIE = "longrein_token"
_STATUS = {"unauthorized": 403, "unknown_session": 404, "finished": 410, "server_error": 500}
_CLIENTS_FAULTS = (HttpProcessingError, ConnectionError, web.RequestPayloadError)

# A broken request is answered and not logged, since it may hold the token.
_LOG = logging.getLogger(__name__)
_LOG.addFilter(lambda entry: not isinstance(entry.exc_info and entry.exc_info[1], _CLIENTS_FAULTS))


class _WebSocket(web.WebSocketResponse):
    async def close(self, **how: Any) -> bool:
        if how.get("code") == WSCloseCode.MESSAGE_TOO_BIG:
            how["message"] = b"the message is too large (limits.message_bytes)"
        return await super().close(**how)


@dataclass(eq=False, slots=True)
class _Link:
    socket: web.WebSocketResponse
    eagerness: Eagerness
    binary: bool = True
    session: Session | None = None
    answering: bool = False

    async def send(self, message: wire.ServerMessage) -> None:
        if self.binary:
            await self.socket.send_frame(to_msgpack(message), WSMsgType.BINARY)
        else:
            await self.socket.send_frame(to_json(message), WSMsgType.TEXT)


class Server:
    def __init__(self, service: Service, access: Access) -> None:
        self.service, self.access = service, access
        self.app = web.Application(
            client_max_size=service.limits.message_bytes, middlewares=[self._guard]
        )
        """More routes may be added until `start`."""
        for path in (wire.PATH, f"{wire.PATH}/"):
            # PUT is how some game engines send a body.
            self.app.add_routes(
                [web.get(path, self._socket), web.post(path, self._post), web.put(path, self._post)]
            )
        self._links: set[_Link] = set()
        self._door = Door(access, service.limits.connections)
        self._loop = _new_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="server", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self.submit(self._start()).result()

    def collect(self) -> bool:
        """There is nothing to do, since simulators set their own pace."""
        return True

    def run(self, function: Callable[[], T]) -> T:
        """Call something that touches a collector, on the thread that drives it."""
        if not self._thread.is_alive():
            return function()
        future: Future[T] = Future()

        def run_and_wake() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            self.service.calls.wake()

        self._loop.call_soon_threadsafe(run_and_wake)
        return future.result()

    def wake(self) -> None:
        """From any thread: have the collectors and the waiting requests look again."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.service.tick)

    def close(self) -> None:
        """Tell every simulator that the run is over, and free the port."""
        if self._thread.is_alive():
            self.submit(self._stop()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()
        self.access.socket.close()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread: run it on the serving loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _start(self) -> None:
        self._runner = web.AppRunner(self.app, access_log=None, logger=_LOG, shutdown_timeout=1)
        await self._runner.setup()
        assert self._runner.server
        self._accepting = asyncio.create_task(self._door.keep_open(self._runner.server))
        self._ticking = asyncio.create_task(self._keep_time())

    async def _keep_time(self) -> None:
        pinged = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.service.tick()
            if time.monotonic() - pinged > _PING_SECONDS:
                pinged = time.monotonic()
                # So that a waiting client can tell a busy server from a dead one.
                for link in [link for link in self._links if link.answering]:
                    with contextlib.suppress(ConnectionError, TimeoutError):
                        await asyncio.wait_for(link.socket.ping(), 0.01)

    async def _stop(self) -> None:
        # Plain HTTP cannot be told anything unasked, so active sessions get a moment to ask.
        sessions, deadline = self.service.sessions, time.monotonic() + _LINGER_SECONDS
        while time.monotonic() < deadline and any(
            session.busy or (session.leased and not session.told_finished)
            for session in sessions.by_id.values()
        ):
            await asyncio.sleep(0.01)
        self._ticking.cancel()
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await asyncio.gather(*map(self._dismiss, list(self._links)), return_exceptions=True)
        await self._runner.cleanup()

    async def _dismiss(self, link: _Link) -> None:
        await asyncio.wait_for(link.send(FINISHED), 1)
        await link.socket.close(message=FINISHED.message.encode())

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin", "")
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        cookie = f"{_COOKIE}_{self.access.port}"
        token = bearer if scheme.lower() == "bearer" else request.query.get("token")
        response: web.StreamResponse
        if request.method == "OPTIONS" and self.access.allows(origin):
            response = web.Response(
                headers={"Access-Control-Allow-Headers": "Authorization, Content-Type"}
            )
        elif why := self.access.objection(request.headers, token or request.cookies.get(cookie)):
            response = _json_response(wire.Failure("unauthorized", why))
        elif not self._door.let_in(request.get_extra_info("socket")):
            why = f"connections: the system allows {self._door.files} open files (ulimit -n)"
            (response := _json_response(wire.Failure("refused", why), 429)).force_close()
        else:
            response = await handler(request)
            if self.access.token and request.path == "/" and "token" in request.query:
                response.set_cookie(cookie, self.access.token, httponly=True, samesite="Strict")
        if self.access.allows(origin) and not response.prepared:
            response.headers["Access-Control-Allow-Origin"] = origin
        return response

    async def _post(self, request: web.Request) -> web.Response:
        limit = self.service.limits.message_bytes
        try:
            if (request.content_length or 0) > limit:
                raise web.HTTPRequestEntityTooLarge(limit)
            message = read_client_message(await request.read(), binary=False)
        except web.HTTPRequestEntityTooLarge:
            why = f"the message is past the limit of {limit} bytes (limits.message_bytes)"
            return _json_response(wire.Failure("refused", why), 413)
        if isinstance(message, wire.Failure):
            return _json_response(message)
        answer = await self.service.handle(message)
        if session := self._session_of(message, answer):
            session.leased, session.heard = not session.sockets, self.service.sessions.clock()
        return _json_response(answer)

    async def _socket(self, request: web.Request) -> web.StreamResponse:
        limits = self.service.limits
        socket = _WebSocket(max_msg_size=limits.message_bytes + 1, compress=False, timeout=0.2)
        if not socket.can_prepare(request):
            return _json_response(wire.Failure("malformed", "POST a message, or open a WebSocket"))
        if len(self._links) >= limits.connections:
            why = f"connections: past the limit of {limits.connections} (limits.connections)"
            return _json_response(wire.Failure("refused", why), 429)
        keep_alive(connection := request.get_extra_info("socket"))
        link = _Link(socket, Eagerness(connection))
        await socket.prepare(request)
        self._links.add(link)
        try:
            with contextlib.suppress(ConnectionError):
                await self._converse(link)
        finally:
            self._links.discard(link)
            self._attach(link, None)
        return socket

    async def _converse(self, link: _Link) -> None:
        handle = self.service.handle
        while True:
            frame = await link.socket.receive()
            link.binary = frame.type is WSMsgType.BINARY
            if not link.binary and frame.type is not WSMsgType.TEXT:
                return
            message = read_client_message(frame.data, link.binary)
            if isinstance(message, wire.Failure):
                await link.send(message)
                continue
            link.answering = True
            link.eagerness.note_message()
            answer = await handle(message)
            link.answering = False
            if link.session is None or link.session.id != message.session:
                self._attach(link, self._session_of(message, answer))
            await link.send(answer)
            if len(self._links) == 1:  # It keeps the loop from anyone else.
                link.eagerness.poll()

    def _session_of(self, message: wire.ClientMessage, answer: Any) -> Session | None:
        session_id = answer.session if isinstance(answer, wire.Welcome) else message.session
        return self.service.sessions.by_id.get(session_id or "")

    def _attach(self, link: _Link, session: Session | None) -> None:
        if link.session:
            link.session.sockets -= 1
            link.session.heard = self.service.sessions.clock()
        link.session = session
        if session:
            session.sockets += 1
            session.leased = False


def _json_response(message: wire.ServerMessage, status: int | None = None) -> web.Response:
    """Any refusal shows in the status too, so that a client which only checks that notices."""
    if status is None:
        errors = message.errors if isinstance(message, wire.Reply) else []
        code = message.code if isinstance(message, wire.Failure) else errors and errors[0].code
        status = _STATUS.get(code, 400) if code else 200
    return web.Response(body=to_json(message), status=status, content_type="application/json")


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()
