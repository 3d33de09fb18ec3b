"""Answer simulators for a check, and note what they were refused and how they failed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import msgspec

from longrein.acting.roster import Layout, Roster
from longrein.errors import CallRefused, SimulatorError
from longrein.protocol import messages as wire
from longrein.running.crew import Crew, open_port
from longrein.running.routes import add_rllib_route
from longrein.sources.server import Server
from longrein.sources.service import Service
from longrein.sources.sessions import Seat, episode_seed
from longrein.training import layouts
from longrein.training.checking.examiner import Examiner
from longrein.training.checking.findings import Findings
from longrein.training.config import Config
from longrein.training.run_folder import write_file

_POLL_SECONDS = 0.02
_RETURN_SECONDS = 3.0
_START_SECONDS = 120.0
_TAIL_LINES = 15


class _Dealer:
    def __init__(self, config: Config, make_examiner: Callable[[Layout], Examiner]) -> None:
        self._config, self._make_examiner, self._settling = config, make_examiner, threading.Lock()
        layout = layouts.from_settings(config)
        self.examiner = make_examiner(layout) if layout else None
        self.over = False

    @property
    def finished(self) -> bool:
        return self.over or bool(self.examiner and self.examiner.finished)

    def agree(self, hello: wire.Hello) -> Roster:
        with self._settling:
            if self.examiner:
                layouts.require_agreement(self.examiner.ledger.roster.layout, hello)
            else:
                self.examiner = self._make_examiner(layouts.from_hello(self._config, hello))
            return self.examiner.ledger.roster

    def deal(self, episode_id: str, training: bool) -> Seat:
        assert self.examiner
        episode = self.examiner.ledger.start(episode_id, training)
        seed = episode_seed(self._config.seed, 0, episode.serial)
        assignment = wire.Assignment(0, seed, None, self._config.parameters, False)
        return Seat(episode, self.examiner, assignment)

    def collectors(self) -> Iterable[Examiner]:
        return [self.examiner] if self.examiner else []


class _Overheard(Service):
    findings: Findings
    first_heard: float | None = None
    heard_of_reward = False

    async def handle(self, message: wire.ClientMessage) -> wire.ServerMessage:
        self.first_heard = self.first_heard or time.monotonic()
        calls = message.calls if isinstance(message, wire.Request) else []
        self.heard_of_reward |= any(isinstance(call, wire.LogReturns) for call in calls)
        answer = await super().handle(message)
        if isinstance(answer, wire.Failure) and answer.code != "finished":
            self.findings.add_fault(f"a simulator was refused: {answer.message}")
        for error in answer.errors if isinstance(answer, wire.Reply) else ():
            if error.code not in ("finished", "skipped"):
                refused = f"a call to {calls[error.call].__struct_config__.tag} was refused"
                self.findings.add_fault(f"{refused}: {error.message}", refused)
        return answer


class Answering:
    """Listens, and starts the settings' simulators, until it is closed. `folder` is scratch."""

    def __init__(
        self,
        config: Config,
        make_examiner: Callable[[Layout], Examiner],
        findings: Findings,
        folder: Path,
    ) -> None:
        self._findings, self._folder = findings, folder
        self._dealer = _Dealer(config, make_examiner)
        self._service = service = _Overheard(self._dealer, config.server, config.limits)
        service.findings, self._failed = findings, False
        access = open_port(config, folder)
        self._server = Server(service, access)
        with ExitStack() as undo:
            undo.callback(self._server.close)
            add_rllib_route(self._server, config.server)
            if simulator := config.simulator:
                once = msgspec.structs.replace(simulator, max_failures=1)
                config = msgspec.structs.replace(config, simulator=once)
            self._crew = Crew(config, access, folder, service.sessions, self._note_failure)
            undo.callback(self._crew.close, patient=False)
            self._server.start()
            self._crew.start_envs()
            if not self._crew.expected:
                token = folder / "token.txt"
                if access.token:
                    write_file(token, access.token + "\n", private=True)
                where = f" (its token is in {token})" if access.token else ""
                print(f"Waiting for a simulator at {access.address}{where}", flush=True)
            undo.pop_all()

    def play(self, seconds: float, stop: threading.Event) -> None:
        """Until enough is played, the simulators have gone, or `seconds` after the first came."""
        service, crew = self._service, self._crew
        began = attended = time.monotonic()
        while not (stop.wait(_POLL_SECONDS) or self._dealer.finished):
            try:
                crew.watch(restart=True)
            except SimulatorError as error:
                self._note_failure(str(error))
            except CallRefused as error:  # In an ExternalEnv's thread.
                self._findings.add_fault(f"a call was refused: {error}")
            now, heard = time.monotonic(), service.first_heard
            if crew.expected or not heard or any(s.connected for s in service.sessions.listed()):
                attended = now
            if self._failed or crew.returned or now - attended > _RETURN_SECONDS:
                break
            if now - heard > seconds if heard else crew.expected and now - began > _START_SECONDS:
                break

    def close(self) -> None:
        self._dealer.over = True
        try:
            self._server.close()
        finally:
            self._crew.close()

    def conclude(self) -> None:
        """Once it is closed."""
        findings, examiner = self._findings, self._dealer.examiner
        if not self._service.first_heard and not findings.faults:
            findings.add_fault("no simulator connected.")
        if examiner:
            examiner.conclude(self._service.heard_of_reward)

    def _note_failure(self, text: str) -> None:
        """The launcher's own words point to a log, which will be gone with the folder."""
        if self._dealer.finished:  # It need not have caught TrainingFinished.
            return
        self._failed, what = True, text.partition(",")[0]
        log = self._folder / "simulators" / f"{what.partition(' ')[0]}.log"
        if log.is_file():
            tail = log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
            text = "\n    ".join(
                [f"{what}. Its output ends:" if tail else f"{what} too soon.", *tail]
            )
        self._findings.add_fault(text)
