"""Sessions: each simulator's episodes, its latest reply, and how long it has been gone."""

from __future__ import annotations

import asyncio
import secrets
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from longrein.ledger.episode import OpenEpisode
from longrein.ledger.records import Status
from longrein.protocol.messages import Assignment, Reply, Request
from longrein.sources.collector import Collector
from longrein.sources.settings import ServerSettings

_REMEMBERED_ENDINGS = 1000
_LONGEST_TICK = 0.25


@dataclass(slots=True)
class Seat:
    """An episode, and who plays it."""

    episode: OpenEpisode
    collector: Collector
    assignment: Assignment


def episode_seed(run_seed: int, trial: int, serial: int) -> int:
    return zlib.crc32(f"{run_seed} {trial} {serial}".encode()) >> 1


class Session:
    def __init__(self, name: str | None, packed: bool, now: float) -> None:
        self.id, self.name, self.packed = secrets.token_hex(16), name, packed
        self.seats: dict[str, Seat] = {}
        self.ended: dict[str, None] = {}
        """The latest ids to have ended, so that ending twice ends once."""
        self.request: Request | None = None
        self.reply: Reply | None = None
        """None while `request` is being answered."""
        self.repeats: list[asyncio.Future[None]] = []
        self.sockets = 0
        self.leased = True
        """Whether it last spoke plain HTTP, and so has no connection to watch."""
        self.heard = now
        self.told_finished = self.dead = False
        self.seated_elsewhere = False
        """On a cluster, whether the first server knows it to have an open episode."""
        self.steps = self.episodes = self.requests = 0
        self.busy_seconds = 0.0
        self.refusals: deque[str] = deque(maxlen=5)

    @property
    def connected(self) -> bool:
        return bool(self.sockets) or self.leased

    @property
    def busy(self) -> bool:
        return self.request is not None and self.reply is None

    def unseat(self, episode_id: str) -> None:
        del self.seats[episode_id]
        self.ended[episode_id] = None
        if len(self.ended) > _REMEMBERED_ENDINGS:
            del self.ended[next(iter(self.ended))]


class Sessions:
    def __init__(self, settings: ServerSettings, clock: Callable[[], float] = time.monotonic):
        self.by_id: dict[str, Session] = {}
        self.clock, self.settings = clock, settings
        self.open_episodes = 0
        self.ever_connected = False
        self.on_open: Callable[[Session], None] = lambda session: None
        self.attentive_seconds = 0.0
        """A clock that stops while the serving loop is stalled, or has not started."""
        self._ticked: float | None = None

    def open(self, name: str | None, packed: bool) -> Session:
        session = Session(name, packed, self.clock())
        self.by_id[session.id] = session
        self.ever_connected = True
        self.on_open(session)
        return session

    def close(self, session: Session) -> None:
        self.by_id.pop(session.id, None)
        status: Status = "interrupted" if session.told_finished else "abandoned"
        for episode_id, seat in list(session.seats.items()):
            self.unseat(session, episode_id)
            seat.episode.cut_short(status)
            seat.collector.advance()

    def unseat(self, session: Session, episode_id: str) -> None:
        session.unseat(episode_id)
        self.open_episodes -= 1

    def listed(self) -> list[Session]:
        """Safe from any thread."""
        return list(self.by_id.values())

    def tick(self) -> None:
        """A connected simulator may be silent for ever. One that is gone gets a while to return."""
        now, settings = self.clock(), self.settings
        self.attentive_seconds += min(now - (self._ticked or now), _LONGEST_TICK)
        self._ticked = now
        for session in self.listed():
            grace = settings.lease_seconds if session.leased else settings.abandon_after_seconds
            expired = session.dead or now - session.heard >= grace
            if expired and not (session.sockets or session.busy):
                self.close(session)

    def abandon_disconnected(self, collector: Collector) -> None:
        """The trial is ending, so these episodes' simulators will not be back in time."""
        for session in self.by_id.values():
            if not (session.connected or session.told_finished):
                for seat in session.seats.values():
                    if seat.collector is collector:
                        seat.episode.cut_short("abandoned")
