"""Calls that ride along with the next request, and what their refusals turn into."""

from __future__ import annotations

from collections.abc import Callable

from longrein.client.session import Session, SessionLost
from longrein.errors import (
    CallRefused,
    ConnectionFailed,
    EpisodeLost,
    LongreinError,
    TrainingFinished,
)
from longrein.protocol import messages as wire

_MOST_BYTES = 2**18
_CALL_BYTES = 64
LOST = "the server lost it by restarting, losing a node or giving up on it; start a new episode"


class Outbox:
    def __init__(self, session: Session, on_lost: Callable[[], None]) -> None:
        self.session, self._on_lost = session, on_lost
        self.finished = False
        self.stalled = False
        """It is full and could not be sent, so `tell` must succeed before more is added."""
        self._calls: list[wire.Call] = []
        self._bytes = 0
        self._most_bytes = min(_MOST_BYTES, session.limits.message_bytes // 4)
        self._in_doubt: list[wire.Call] = []
        self._ran: wire.Call | None = None

    def add(self, call: wire.Call, size: int = 0) -> None:
        """Let a call of about this many bytes wait, unless too much is waiting already.

        The call is kept even with the server away, so it is the next one that must raise.
        """
        self._calls.append(call)
        self._bytes += size + _CALL_BYTES
        if self._bytes >= self._most_bytes:
            try:
                self.tell()
            except ConnectionFailed:
                self.stalled = True

    def ran(self, call: wire.Call) -> bool:
        """Whether the server has accepted this call, the latest that was asked or told."""
        return call is self._ran

    def ask(self, call: wire.Call) -> wire.Result | None:
        """Send what waits, then this call. If that raises, this call has changed nothing."""
        return self._send(call, cautious=True)

    def tell(self, call: wire.Call | None = None) -> None:
        """Send what waits, then this call, which runs even if an earlier one is refused."""
        if call or self._calls or self.stalled or self.session.in_doubt:
            self._send(call, cautious=False)

    def _send(self, last: wire.Call | None, cautious: bool) -> wire.Result | None:
        if self.finished:
            raise TrainingFinished("training has finished")
        session = self.session
        try:
            if session.in_doubt:
                reply = session.recover()
                if last is not None and self._in_doubt[-1:] == [last]:  # The caller's own retry.
                    return self._settle(reply, self._in_doubt, last)
                self._settle(reply, self._in_doubt, None)
            riders, self._calls = self._calls, []
            self._in_doubt = calls = [*riders, last] if last else riders
            try:
                reply = session.request(calls, cautious)
            except CallRefused:  # Too large: none of it was sent.
                self._calls = riders if last else []
                raise
            self._bytes, self.stalled = 0, False
            return self._settle(reply, calls, last)
        except TrainingFinished:
            self.finished = True
            raise
        except SessionLost:
            self._calls, self._bytes, self.stalled = [], 0, False
            self._on_lost()
            if isinstance(last, wire.StartEpisode):
                return self._send(last, cautious)
            raise EpisodeLost(f"episode {last.episode!r}: {LOST}" if last else LOST) from None

    def _settle(
        self, reply: wire.Reply, calls: list[wire.Call], last: wire.Call | None
    ) -> wire.Result | None:
        if not reply.errors or reply.errors[-1].call < len(calls) - 1:
            self._ran = last
        if not reply.errors:
            return reply.results[-1] if reply.results else None
        codes = {error.code for error in reply.errors}
        if "finished" in codes:
            raise TrainingFinished("training has finished")
        causes = [_cause(e, calls[e.call], last) for e in reply.errors if e.code != "skipped"]
        more = f" (and {len(causes) - 3} more)" if len(causes) > 3 else ""
        kind = EpisodeLost if "unknown_episode" in codes else CallRefused
        raise (LongreinError if "server_error" in codes else kind)("; ".join(causes[:3]) + more)


def _cause(error: wire.CallError, call: wire.Call, last: wire.Call | None) -> str:
    if call == last:
        return error.message
    name = call.__struct_config__.tag
    return f"an earlier {name} for episode {call.episode!r} was discarded: {error.message}"
