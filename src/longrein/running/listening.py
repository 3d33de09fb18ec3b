"""A server that is there only to have simulators play a finished run's evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import msgspec

from longrein.errors import SimulatorError
from longrein.running.crew import Crew, open_port
from longrein.running.routes import add_rllib_route
from longrein.running.serving import FrozenDealer
from longrein.sources.collector import Collector
from longrein.sources.server import Server
from longrein.sources.service import Service
from longrein.sources.sessions import Seat
from longrein.training.evaluation.evaluator import env_for
from longrein.training.evaluation.plan import Outcome, Snapshot, Ticket
from longrein.training.evaluation.settings import EvaluationSettings
from longrein.training.evaluation.simulators import Guest, Simulators, check, refuse
from longrein.training.frozen import SavedTrial
from longrein.training.run_folder import write_file


class _Dealer(FrozenDealer):
    """An episode that the evaluation has no use for is played all the same, and not kept."""

    guest: Guest | None = None

    def deal(self, episode_id: str, training: bool) -> Seat:
        guest = self.guest
        return (guest and guest.deal(episode_id)) or super().deal(episode_id, training)

    def collectors(self) -> Iterable[Collector]:
        guest = self.guest
        return [*super().collectors(), *([guest] if guest else [])]


class Listening:
    """A venue that listens from its first evaluation on, so the first episodes already count.

    With `once`, simulators hear that it is over as soon as that evaluation's last episode ends.
    """

    def __init__(
        self,
        saved: SavedTrial,
        once: bool,
        stopping: Callable[[], bool],
        say: Callable[[str], None],
    ) -> None:
        self._saved, self._once, self._stopping, self._say = saved, once, stopping, say
        self._config = msgspec.structs.replace(saved.config, env=env_for(saved.config))
        self._dealer = _Dealer(saved, greedy=True)
        self._closing = ExitStack()
        self._simulators: Simulators | None = None
        self._crew: Crew | None = None

    def prepare(self, snapshot: Snapshot, settings: EvaluationSettings) -> None:
        check(settings)

    def foreach_env(self, *arguments: Any) -> list[Any]:
        refuse("foreach_env")

    def play(
        self, snapshot: Snapshot, settings: EvaluationSettings, tickets: list[Ticket]
    ) -> list[Outcome]:
        check(settings)
        if self._simulators is None:
            self._access = open_port(self._config, self._saved.run)
            service = Service(self._dealer, self._config.server, self._config.limits)
            self._server = Server(service, self._access)
            self._closing.callback(self._server.close)
            add_rllib_route(self._server, self._config.server)
            self._simulators = Simulators(self._server, self._seat, self._stopping)
            self._simulators.tend = self._tend
        return self._simulators.play(snapshot, settings, tickets)

    def close(self) -> None:
        self._dealer.finished = True
        self._closing.close()
        if self._crew:
            self._crew.close()

    def _seat(self, guest: Guest | None) -> None:
        self._dealer.guest = guest
        if guest and self._once:
            guest.when_played = lambda: setattr(self._dealer, "finished", True)
        if guest and not self._crew:
            self._start()

    def _start(self) -> None:
        run, access = self._saved.run, self._access
        self._crew = Crew(self._config, access, run, self._server.service.sessions, self._say)
        self._server.start()
        self._crew.start_envs()
        if access.token:
            write_file(run / "token.txt", access.token + "\n", private=True)
        write_file(run / "address.txt", access.address + "\n")
        if not self._crew.expected:
            token = f" (its token is in {run / 'token.txt'})" if access.token else ""
            self._say(f"Waiting for simulators to play the evaluation at {access.address}{token}")

    def _tend(self) -> bool:
        assert self._crew
        self._crew.watch(restart=not self._dealer.finished)
        if self._crew.returned and not self._dealer.finished:
            raise SimulatorError("every run() has returned before the evaluation's last episode")
        return self._crew.expected or not self._server.service.sessions.ever_connected
