"""The run's first server: it holds the sessions, deals episodes to nodes, and relays their calls.

Everything here runs on the serving loop. A relayed request runs once because this server
remembers its reply; one sent straight to a node, because that node does.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from longrein.acting.limits import Limits
from longrein.acting.values import as_name
from longrein.errors import CallRefused, EpisodeLost, TrainingFinished
from longrein.protocol import messages as wire
from longrein.sources.service import Dealer, Service
from longrein.sources.sessions import Session, Sessions
from longrein.sources.settings import ServerSettings
from longrein.training.cluster.line import Line
from longrein.training.cluster.node_server import (
    COUNTERS,
    FINISHED,
    STARTING,
    TRAINING,
    Bid,
    Caller,
    Visit,
)
from longrein.workers import WorkerDied

_RETRY_SECONDS = 0.05


class Node:
    """One life of a host. A host that is restarted gets another."""

    def __init__(self, line: Line) -> None:
        self.line, self.bid = line, Bid(STARTING)
        self.address: str | None = None
        self.closed: list[Session] = []
        self.offers = 0
        """Offers on their way are not in its bid yet."""
        self.conferring = asyncio.Lock()

    @property
    def rank(self) -> int:
        return STARTING if self.line.lost and self.bid.rank != FINISHED else self.bid.rank

    async def ask(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.line.ask(method, *arguments))


@dataclass(eq=False, slots=True)
class _Route:
    """Takes a seat's place in a session."""

    node: Node


class _Sessions(Sessions):
    nodes: Callable[[], Iterable[Node]]

    def close(self, session: Session) -> None:
        for episode_id in list(session.seats):
            self.unseat(session, episode_id)
        super().close(session)
        for node in self.nodes():
            node.closed.append(session)


class Relay(Service):
    def __init__(
        self,
        dealer: Dealer,
        settings: ServerSettings,
        limits: Limits,
        nodes: Callable[[], list[Node]],
    ) -> None:
        super().__init__(dealer, settings, limits)
        self.sessions = sessions = _Sessions(settings)
        self._nodes = sessions.nodes = nodes
        self.calls.run = self._run  # type: ignore[method-assign]
        self._tasks: set[asyncio.Task[None]] = set()

    async def handle(self, message: wire.ClientMessage) -> wire.ServerMessage:
        answer = await super().handle(message)
        if isinstance(answer, wire.Welcome):
            answer.nodes = [n.address for n in self._nodes() if n.address and not n.line.lost]
        elif isinstance(answer, wire.Farewell):
            await self.confer()
        return answer

    def tick(self) -> None:
        super().tick()
        for node in self._nodes():
            if not node.conferring.locked():
                self._tasks.add(task := asyncio.ensure_future(self._confer(node)))
                task.add_done_callback(self._tasks.discard)

    async def confer(self) -> None:
        """Bring the sessions up to date, here and on the nodes that have started."""
        await asyncio.gather(*(self._confer(n) for n in self._nodes() if n.rank != STARTING))

    async def _run(self, session: Session, call: wire.Call) -> wire.Result | None:
        if isinstance(call, wire.StartEpisode):
            return await self._start(session, call)
        episode_id, ending = str(call.episode), isinstance(call, wire.EndEpisode)
        if route := _routes(session).get(episode_id):
            with suppress(WorkerDied):
                result: wire.Result | None = await route.node.ask("relay", _caller(session), call)
                if ending and _routes(session).get(episode_id) is route:
                    self.sessions.unseat(session, episode_id)
                return result
        if self.dealer.finished:
            if isinstance(call, wire.GetAction | wire.GetPolicy):
                raise TrainingFinished
            return None
        if episode_id not in session.ended:
            cause = "its node was lost, or this session has not started it"
            raise EpisodeLost(f"episode {call.episode!r} is unknown: {cause}")
        if not ending:
            raise CallRefused(f"episode {call.episode!r} has ended")
        return None

    async def _start(self, session: Session, call: wire.StartEpisode) -> wire.Result:
        given = secrets.token_hex(8) if call.episode is None else call.episode
        episode_id = as_name(given, "the episode's id", self.limits)
        if episode_id in session.seats or self.sessions.open_episodes >= self.limits.open_episodes:
            await self.confer()  # Episodes may have been ended at their nodes.
        if episode_id in session.seats:
            raise CallRefused(f"episode {episode_id!r} is already open")
        self.limits.enforce("open_episodes", self.sessions.open_episodes + 1, "open episodes")
        node, result = await self._deal(
            session, wire.StartEpisode(episode_id, call.training_enabled)
        )
        _routes(session)[episode_id] = _Route(node)
        session.ended.pop(episode_id, None)
        self.sessions.open_episodes += 1
        node.address = result.address
        if session.id not in self.sessions.by_id:  # It said goodbye while it waited.
            self.sessions.close(session)
        return result

    async def _deal(self, session: Session, call: wire.StartEpisode) -> tuple[Node, wire.Result]:
        def order(node: Node) -> tuple[int, bool, int, float, float]:
            rank = node.rank if call.training_enabled else max(node.rank, TRAINING)
            return rank, node.bid.held, node.offers, node.bid.load, node.bid.turn

        while not self.dealer.finished:
            node = min(self._nodes(), key=order)
            if (rank := order(node)[0]) in (STARTING, FINISHED):
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            node.offers += 1
            try:
                result, node.bid = await node.ask("offer", _caller(session), call, rank)
            except WorkerDied:
                continue
            finally:
                node.offers -= 1
            if result:
                return node, result
        raise TrainingFinished

    async def _confer(self, node: Node) -> None:
        async with node.conferring:
            sessions, closed, node.closed = self.sessions.listed(), node.closed, []
            # Only routes older than the question can be judged by its answer.
            routes = [(s, *entry) for s in sessions for entry in _routes(s).items()]
            callers = [[_caller(session) for session in group] for group in (sessions, closed)]
            visits: dict[str, Visit] = {}
            with suppress(WorkerDied):
                node.bid, node.address, visits = await node.ask(
                    "confer", *callers, self.dealer.finished
                )
            still_open = {(key, name) for key in visits for name in visits[key].episodes}
            for session, name, route in routes:
                gone = route.node.line.lost or (
                    route.node is node and (session.id, name) not in still_open
                )
                if gone and _routes(session).get(name) is route:
                    self.sessions.unseat(session, name)
                    if route.node.line.lost:
                        del session.ended[name]
            for session in [*sessions, *closed] if visits else ():
                self._note(session, visits[session.id])

    def _note(self, session: Session, visit: Visit) -> None:
        for name, more in zip(COUNTERS, visit.counters):
            setattr(session, name, getattr(session, name) + more)
        session.refusals += visit.refusals
        if visit.active:
            session.heard = self.sessions.clock()


def _routes(session: Session) -> dict[str, _Route]:
    return cast(dict[str, _Route], session.seats)


def _caller(s: Session) -> Caller:
    counters = tuple(getattr(s, name) for name in COUNTERS)
    return Caller(s.id, s.name, s.packed, s.connected, bool(s.seats), s.told_finished, counters)
