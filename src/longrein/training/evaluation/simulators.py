"""Hand an evaluation's episodes to the simulators that are connected, as they ask for episodes."""

from __future__ import annotations

import queue
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import numpy as np

from longrein.acting.actor import PolicyDiverged
from longrein.errors import SettingsError, SimulatorError
from longrein.protocol.messages import Assignment
from longrein.sources.collector import Asking, Collector
from longrein.sources.sessions import Seat, Session
from longrein.training.evaluation.plan import (
    Outcome,
    Snapshot,
    Stopped,
    Ticket,
    choose_alone,
    sampler,
)
from longrein.training.evaluation.scribe import Scribe
from longrein.training.evaluation.settings import EvaluationSettings

if TYPE_CHECKING:
    from longrein.sources.server import Server

_POLL_SECONDS = 0.05
_RECONNECT_SECONDS = 3.0
_STALL_SECONDS = 1.0
_MOST_ATTEMPTS = 3
_MOST_WAITING_JOBS = 10_000


class NobodyPlays(SimulatorError):
    """No simulator takes the evaluation's episodes."""


@dataclass(slots=True)
class _Dealt:
    ticket: Ticket
    rng: np.random.Generator | None
    length: int = 0
    moved_at: float = 0.0


class Guest(Collector):
    """One evaluation, on the serving loop. It leaves `jobs` for the thread that waits for it."""

    def __init__(
        self, snapshot: Snapshot, settings: EvaluationSettings, tickets: list[Ticket]
    ) -> None:
        self.jobs: queue.SimpleQueue[tuple[int, Callable[[], Any]]] = queue.SimpleQueue()
        self.scribe = Scribe(snapshot, lambda serial, job: self.jobs.put((serial, job)))
        ledger = self.scribe.ledger
        # A name of its own, or a local client would go on with the last evaluation's weights.
        name = f"evaluation-{secrets.token_hex(8)}"
        super().__init__(name, ledger, snapshot.actors(ledger.roster), settings.greedy)
        self.collector: Collector = self
        self._snapshot, self._settings = snapshot, settings
        self.waiting = deque(tickets)
        self.dealt: dict[int, _Dealt] = {}
        self.error: Exception | None = None
        self.when_played: Callable[[], None] = lambda: None
        self._wanted = len(tickets)

    def deal(self, episode_id: str) -> Seat | None:
        if not self.waiting or self.finished:
            return None
        ticket, snapshot = self.waiting.popleft(), self._snapshot
        rng = sampler(ticket, self.greedy)
        self.dealt[self.ledger.next_serial] = _Dealt(ticket, rng, 0, time.monotonic())
        episode = self.ledger.start(episode_id, training=False, case=ticket.case)
        assignment = Assignment(
            snapshot.trial, ticket.seed, _sendable(ticket.case), snapshot.parameters, True
        )
        return Seat(episode, self, assignment)

    def answer(self, requests: Sequence[Asking]) -> None:
        for episode, steps in requests:
            try:
                choose_alone(self.actors, steps, self.dealt[episode.serial].rng)
            except PolicyDiverged as error:
                self.error = error
                raise
            episode.acted(steps)
        self.advance()

    def holds(self, episode: Any) -> bool:
        return self.held

    def advance(self) -> None:
        self.held = not self.finished and self.jobs.qsize() > _MOST_WAITING_JOBS
        if self.ledger.completed == self._wanted:
            self.when_played()

    def tick(self) -> None:
        now, settings = time.monotonic(), self._settings
        timeout = settings.step_timeout_seconds
        for serial, episode in self.ledger.open.items():
            dealt = self.dealt[serial]
            if episode.length != dealt.length or self.held:
                dealt.length, dealt.moved_at = episode.length, now
            if episode.length > settings.max_steps:
                self.error = self.error or dealt.ticket.endless(settings.max_steps)
            elif timeout and now - dealt.moved_at > timeout:
                self.error = self.error or dealt.ticket.stuck(timeout)
        self.advance()


class Simulators:
    """A venue made of a server's simulators. `seat` puts a guest before them, or takes it away."""

    def __init__(
        self,
        server: Server,
        seat: Callable[[Guest | None], None],
        stopping: Callable[[], bool],
    ) -> None:
        self._server, self._seat, self._stopping = server, seat, stopping
        self._sessions = server.service.sessions
        self.tend: Callable[[], bool] = lambda: False
        """Looks after the simulators that the run starts, and says if any is on its way."""
        self.relax: Callable[[bool], None] = lambda relaxed: None
        """Is told whether training episodes must go on, however far behind the learner is."""

    def prepare(self, snapshot: Snapshot, settings: EvaluationSettings) -> None:
        check(settings)

    def foreach_env(self, *arguments: Any) -> list[Any]:
        refuse("foreach_env")

    def play(
        self, snapshot: Snapshot, settings: EvaluationSettings, tickets: list[Ticket]
    ) -> list[Outcome]:
        check(settings)
        guest, outcomes = Guest(snapshot, settings, tickets), list[Outcome]()
        attempts: Counter[int] = Counter()
        try:
            self._seat(guest)
            self.relax(True)
            self._idle_since = self._moved_at = looked = time.monotonic()
            self._moved_to, self._entangled = 0, False
            self._steps_elsewhere, self._steps_seen = 0, self._steps()
            while len(outcomes) < len(tickets):
                with suppress(queue.Empty):
                    outcomes += self._run_job(guest, settings, attempts)
                if time.monotonic() - looked >= _POLL_SECONDS and len(outcomes) < len(tickets):
                    self._look(guest, settings, f"{len(outcomes)} of {len(tickets)}")
                    looked = time.monotonic()
        finally:
            self._server.run(guest.finish)  # Its open episodes may be played out unseen.
            self.relax(False)
            self._seat(None)
        return outcomes

    def _run_job(
        self, guest: Guest, settings: EvaluationSettings, attempts: Counter[int]
    ) -> list[Outcome]:
        serial, job = guest.jobs.get(timeout=_POLL_SECONDS)
        ticket = guest.dealt[serial].ticket
        try:
            job()
        except Exception as error:
            raise ticket.crash(error) from None
        if serial not in guest.scribe.finished:
            return []
        record, media = guest.scribe.finished.pop(serial)
        self._idle_since, self._steps_elsewhere = time.monotonic(), 0
        if record.length > settings.max_steps:
            raise ticket.endless(settings.max_steps)
        if record.status in ("completed", "empty"):
            return [Outcome(ticket.place, record, media)]
        attempts[ticket.place] += 1
        if attempts[ticket.place] >= _MOST_ATTEMPTS:
            raise ticket.failure(f"its simulator left part-way, {_MOST_ATTEMPTS} times over")
        guest.waiting.appendleft(ticket)
        return []

    def _look(self, guest: Guest, settings: EvaluationSettings, played: str) -> None:
        """Raises if there is no point in waiting on."""
        if self._stopping():
            raise Stopped
        if guest.error:
            raise guest.error
        coming = self.tend()
        connected, occupied = self._server.run(lambda: self._survey(guest, settings))
        now, steps = time.monotonic(), self._steps()
        self._steps_elsewhere += max(0, steps - self._steps_seen)
        self._steps_seen = steps
        self._pace_training(guest, now)
        if guest.ledger.open:
            self._steps_elsewhere = 0
        if occupied or guest.ledger.open or (coming and not connected):
            self._idle_since = now
        if now - self._idle_since > settings.wait_seconds:
            why = f"for {settings.wait_seconds:g} s (evaluation.wait_seconds)"
        elif self._steps_elsewhere > settings.max_steps:
            why = f"in {settings.max_steps:,} steps (evaluation.max_steps)"
        else:
            return
        raise NobodyPlays(f"no simulator has started an episode {why}; {played} were played")

    def _pace_training(self, guest: Guest, now: float) -> None:
        """Steps that pile up meanwhile go stale, so training runs on only while that is needed.

        It is needed for simulators to reach an episode's start, and where one program plays both
        kinds of episode by turns, which shows as an evaluation that has stopped moving.
        """
        if guest.waiting or guest.ledger.timesteps != self._moved_to:
            self._moved_at, self._moved_to = now, guest.ledger.timesteps
        self._entangled |= now - self._moved_at > _STALL_SECONDS
        self.relax(self._entangled or bool(guest.waiting))

    def _survey(self, guest: Guest, settings: EvaluationSettings) -> tuple[bool, bool]:
        """Whether any simulator is connected, and whether any is busy with an episode."""
        now, connected, occupied = self._sessions.clock(), False, False
        for session in self._sessions.by_id.values():
            silence = now - session.heard
            if session.sockets or (session.leased and silence < settings.wait_seconds):
                connected = True
                occupied |= bool(session.seats or session.seated_elsewhere)
                self._entangled |= 0 < len(_seats_of(session, guest)) < len(session.seats)
            elif not session.leased and silence > _RECONNECT_SECONDS:
                # The learner is waiting, so this is sooner than server.abandon_after_seconds.
                for seat in _seats_of(session, guest):
                    seat.episode.cut_short("abandoned")
        return connected, occupied

    def _steps(self) -> int:
        return sum(session.steps for session in self._sessions.listed())


def _seats_of(session: Session, guest: Guest) -> list[Seat]:
    return [seat for seat in session.seats.values() if seat.collector is guest]


def _sendable(case: Any) -> Any:
    try:
        return msgspec.to_builtins(case, enc_hook=_plain, str_keys=True)
    except (TypeError, ValueError) as error:
        raise SettingsError(
            f"evaluation.cases: a simulator's must be plain data: {error}"
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"got a {type(value).__name__}")


def check(settings: EvaluationSettings) -> None:
    for name in ("setup", "reset", "collect"):
        if getattr(settings, name):
            refuse(name)
    _sendable(settings.cases)


def refuse(name: str) -> NoReturn:
    raise SettingsError(
        f"evaluation: {name} needs an environment that Longrein steps, and this run's simulators "
        "own their loop; in the simulator, read client.assignment(episode).case and .seed, "
        "and send statistics with client.log_metric"
    )
