"""Answer simulators' messages, whatever carried them. Everything here runs on the serving loop."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Protocol

import msgspec

from longrein.acting.limits import Limits
from longrein.acting.roster import Roster
from longrein.errors import CallRefused, EpisodeLost, LongreinError, TrainingFinished
from longrein.protocol import messages as wire
from longrein.sources.calls import Calls
from longrein.sources.collector import Collector
from longrein.sources.sessions import Seat, Session, Sessions
from longrein.sources.settings import ServerSettings

FINISHED = wire.Failure("finished", "training has finished")


class Dealer(Protocol):
    """Decides who plays each episode."""

    @property
    def finished(self) -> bool:
        """Whether there will be no more actions."""

    def agree(self, hello: wire.Hello) -> Roster:
        """Settle the spaces with a new simulator. It may take a while, so it runs off the loop."""

    def deal(self, episode_id: str, training: bool) -> Seat:
        """Start an episode."""

    def collectors(self) -> Iterable[Collector]: ...


class Service:
    def __init__(
        self,
        dealer: Dealer,
        settings: ServerSettings,
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.dealer, self.limits = dealer, limits
        self.sessions = Sessions(settings, clock)
        self.calls = Calls(dealer, self.sessions, limits)

    async def handle(self, message: wire.ClientMessage) -> wire.ServerMessage:
        if isinstance(message, wire.Hello):
            return await self._welcome(message)
        session = self.sessions.by_id.get(message.session)
        if isinstance(message, wire.Bye):
            if session:
                self.sessions.close(session)
            return wire.Farewell()
        if session is None:
            if self.dealer.finished:
                return FINISHED
            cause = "the server restarted, or gave this simulator up; say hello again"
            return wire.Failure("unknown_session", f"the session is unknown: {cause}")
        latest = session.request
        if latest is not None and (message.seq <= latest.seq or session.reply is None):
            return await self._repeat(session, latest, message)

        session.request, session.reply = message, None
        began = self.sessions.clock()
        reply = wire.Reply(message.seq, [])
        for index, call in enumerate(message.calls):
            result = None
            if reply.errors and message.cautious and index == len(message.calls) - 1:
                why = "not run, since an earlier call was refused"
                reply.errors.append(wire.CallError(index, "skipped", why))
            else:
                try:
                    result = await self.calls.run(session, call)
                except Exception as error:
                    reply.errors.append(self._explain(session, index, error))
            reply.results.append(result)
        session.reply, session.heard = reply, self.sessions.clock()
        session.requests += 1
        session.busy_seconds += session.heard - began
        while session.repeats:
            session.repeats.pop().set_result(None)
        return reply

    def tick(self) -> None:
        self.sessions.tick()
        for collector in list(self.dealer.collectors()):
            collector.tick()
        self.calls.wake()

    async def _welcome(self, hello: wire.Hello) -> wire.ServerMessage:
        if hello.version != wire.VERSION:
            spoken = f"this server speaks protocol version {wire.VERSION}, not {hello.version}"
            return wire.Failure("refused", spoken)
        try:
            roster = await asyncio.to_thread(self.dealer.agree, hello)
            session = self.sessions.by_id.get(hello.session or "")
            if session is None:
                self.limits.enforce("connections", len(self.sessions.by_id) + 1, "sessions")
                session = self.sessions.open(hello.name, hello.packed)
        except TrainingFinished:
            return FINISHED
        except LongreinError as error:
            return wire.Failure("refused", str(error))
        layout, limits = roster.layout, msgspec.structs.asdict(self.limits)
        return wire.Welcome(wire.VERSION, session.id, layout.multi_agent, layout.policies, limits)

    async def _repeat(
        self, session: Session, latest: wire.Request, request: wire.Request
    ) -> wire.ServerMessage:
        """A retry gets the first reply. Anything else with an old number would be lost unseen."""
        if request.seq > latest.seq:
            return wire.Failure("out_of_order", f"request {latest.seq} is still being answered")
        # Compared as text, since NaN differs from itself.
        if request.seq < latest.seq or repr(request.calls) != repr(latest.calls):
            expected = f"expected {latest.seq + 1}, got {request.seq}"
            return wire.Failure("out_of_order", f"seq must rise with each new request: {expected}")
        if session.reply is None:
            session.repeats.append(asyncio.get_running_loop().create_future())
            await session.repeats[-1]
        return session.reply or wire.Failure(
            "out_of_order", "a newer request has replaced this one"
        )

    def _explain(self, session: Session, index: int, error: Exception) -> wire.CallError:
        if isinstance(error, TrainingFinished):
            session.told_finished = True
            return wire.CallError(index, FINISHED.code, FINISHED.message)
        code: wire.ErrorCode = "server_error"
        if isinstance(error, CallRefused):
            code = "unknown_episode" if isinstance(error, EpisodeLost) else "refused"
        elif not isinstance(error, LongreinError):
            traceback.print_exception(error)
        session.refusals.append(str(error))
        return wire.CallError(index, code, str(error))
