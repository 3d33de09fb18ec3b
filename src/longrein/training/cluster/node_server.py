"""Trials that simulators play on a node: through the first server, or at a port of their own."""

from __future__ import annotations

import math
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from longrein.acting.roster import Layout, Roster
from longrein.errors import SettingsError, TrainingFinished
from longrein.protocol import messages as wire
from longrein.sources.access import Access, is_loopback
from longrein.sources.sessions import Session
from longrein.training.cluster.node_hosts import OnNode
from longrein.training.config import Config
from longrein.training.host import TrialValues
from longrein.training.server_host import ServerHost, load_of

if TYPE_CHECKING:
    from longrein.training.cluster.actors import Room

EVALUATING, TRAINING, STARTING, WATCHING, FINISHED = range(5)
COUNTERS = ("steps", "episodes", "requests", "busy_seconds")


class Bid(NamedTuple):
    """How much a host wants the next episode. The lowest gets it."""

    rank: int
    held: bool = False
    load: float = 0.0
    turn: float = 0.0


@dataclass
class Credentials:
    token: str | None
    certificate: bytes | None
    private_key: bytes | None


class Caller(NamedTuple):
    """A session as the first server knows it."""

    id: str
    name: str | None
    packed: bool
    connected: bool
    seated: bool
    told_finished: bool
    counters: tuple[float, ...]


class Visit(NamedTuple):
    """What a session has open on a node, and has done there since it was last asked."""

    episodes: list[str]
    counters: list[float]
    refusals: list[str]
    active: bool


class NodeServerHost(OnNode, ServerHost):
    """Sessions are the first server's. It says which there are, and when they end."""

    def __init__(
        self, room: Room, config: Config, values: TrialValues, credentials: Credentials
    ) -> None:
        self._all_finished = False
        self._callers: dict[str, Caller] = {}
        access, self._address = _open_port(room, config, credentials)
        super().__init__(room, config, values, access)
        self.service.sessions.settings = msgspec.structs.replace(
            config.server, abandon_after_seconds=math.inf, lease_seconds=math.inf
        )
        if simulators := self.simulators:
            simulators.tend = lambda: bool(config.simulator or config.env)
        if layout := room.line.ask("layout").result():
            self.settle(layout)
        self.server.start()
        room.line.serve(self)

    @property
    def finished(self) -> bool:
        """Until the whole run has, simulators play their episodes here out, and go elsewhere."""
        return (self._all_finished or self.stopping) and super().finished

    def agree(self, hello: wire.Hello) -> Roster:
        if hello.session not in self._callers or not self.roster:
            raise SettingsError("this node takes only sessions that the run's first server knows")
        return self.roster

    def settle(self, layout: Layout) -> None:
        with self._settling:
            if not (self.roster or self.stopping):
                self._settle(layout)

    def relay(self, caller: Caller, call: wire.Call) -> Future[wire.Result | None]:
        async def run() -> wire.Result | None:
            return await self.service.calls.run(self._session(caller), call)

        return self.server.submit(run())

    def offer(
        self, caller: Caller, call: wire.StartEpisode, rank: int
    ) -> Future[tuple[wire.Result | None, Bid]]:
        """Start the episode, unless this host wants it less than the first server thinks."""

        async def run() -> tuple[wire.Result | None, Bid]:
            result = None
            if self._bid().rank <= rank:
                try:
                    result = await self.service.calls.run(self._session(caller), call)
                except TrainingFinished:
                    return None, Bid(FINISHED)
                assert result
                result.address = self._address
            return result, self._bid()

        return self.server.submit(run())

    def confer(
        self, callers: list[Caller], closed: list[Caller], all_finished: bool
    ) -> Future[tuple[Bid, str | None, dict[str, Visit]]]:
        async def run() -> tuple[Bid, str | None, dict[str, Visit]]:
            self._all_finished = all_finished
            visits = {caller.id: self._update(caller) for caller in [*callers, *closed]}
            for caller in closed:
                self.service.sessions.close(self._session(caller))
                del self._callers[caller.id]
            return self._bid(), self._address, visits

        return self.server.submit(run())

    def _bid(self) -> Bid:
        if any(getattr(guest, "waiting", None) for guest in self.guests):
            return Bid(EVALUATING)
        if loads := [load_of(trial) for trial in self.trials.values() if trial.collector.room]:
            return Bid(TRAINING, *min(loads))
        if super().finished:
            return Bid(FINISHED)
        return Bid(WATCHING if self.trials else STARTING)

    def _session(self, caller: Caller) -> Session:
        sessions = self.service.sessions
        if caller.id not in sessions.by_id:
            session = sessions.by_id[caller.id] = Session(
                caller.name, caller.packed, sessions.clock()
            )
            session.id, session.leased, session.sockets = caller.id, False, caller.connected
            self._callers[caller.id] = caller._replace(counters=(0,) * len(COUNTERS))
        return sessions.by_id[caller.id]

    def _update(self, caller: Caller) -> Visit:
        """A connection to the first server counts as one here, and its counters are the totals."""
        session = self._session(caller)
        before = self._callers[caller.id]
        news = [getattr(session, name) - old for name, old in zip(COUNTERS, before.counters)]
        totals = tuple(old + new for old, new in zip(caller.counters, news))
        for name, total in zip(COUNTERS, totals):
            setattr(session, name, total)
        if before.connected:
            session.heard = self.service.sessions.clock()
        session.sockets += caller.connected - before.connected
        session.leased, session.seated_elsewhere = False, caller.seated
        session.told_finished |= caller.told_finished
        self._callers[caller.id] = caller._replace(counters=totals)
        refusals = [session.refusals.popleft() for _ in range(len(session.refusals))]
        return Visit(list(session.seats), news, refusals, session.busy or any(news))


def _open_port(room: Room, config: Config, credentials: Credentials) -> tuple[Access, str | None]:
    """The port, and its address if simulators may use it. None is open wider without a token."""
    local = is_loopback(room.address)
    direct = is_loopback(config.server.host) if local else bool(credentials.token)
    settings = msgspec.structs.replace(
        config.server, host=room.address if direct else "127.0.0.1", port=0, token=credentials.token
    )
    pems = {name: room.folder / f"{name}.pem" for name in ("certificate", "private_key")}
    try:
        for name, path in pems.items():
            if pem := getattr(credentials, name):
                path.write_bytes(pem)
                setattr(settings, name, str(path))
        access = Access(settings)
    finally:
        for path in pems.values():
            path.unlink(missing_ok=True)
    access.token = credentials.token  # Not one that this node's environment happens to hold.
    return access, access.address if direct else None
