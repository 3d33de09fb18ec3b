"""The simulators that a run starts by itself, and the port that they connect to."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from longrein.errors import SettingsError
from longrein.rllib.external import run_external
from longrein.sources.access import Access
from longrein.sources.launcher import Launcher
from longrein.sources.making import make_env
from longrein.sources.sessions import Sessions
from longrein.sources.settings import ServerSettings
from longrein.training.config import Config
from longrein.training.run_folder import read_file

PORT_FILE = ".port"
"""The trainer's latest port, which outlasts address.txt when a start fails."""


class Crew:
    """`[simulator]`'s processes, which start at once, or the threads of an ExternalEnv."""

    def __init__(
        self,
        config: Config,
        access: Access,
        run: Path,
        sessions: Sessions,
        warn: Callable[[str], None],
    ) -> None:
        self._config, self._access = config, access
        self.expected = bool(config.simulator or config.env)
        self._failure: BaseException | None = None
        self._envs: list[threading.Thread] = []
        self._launcher = config.simulator and Launcher(
            config.simulator, access, run / "simulators", sessions, warn
        )
        try:
            self.watch(restart=True)  # They start up while the trials do.
        except BaseException:
            self.close(patient=False)
            raise

    @property
    def returned(self) -> bool:
        return bool(self._envs) and not any(thread.is_alive() for thread in self._envs)

    def start_envs(self) -> None:
        if settings := self._config.env:
            for _ in range(settings.count or 1):
                env = make_env(settings)
                self._envs.append(threading.Thread(target=self._run, args=(env,), daemon=True))
                self._envs[-1].start()

    def watch(self, restart: bool) -> None:
        """Raises if they cannot go on."""
        if failure := self._failure:
            self._failure = None
            raise failure
        if self._launcher and restart:
            self._launcher.watch()

    def close(self, patient: bool = True) -> None:
        if self._launcher:
            self._launcher.close(patient)

    def _run(self, env: Any) -> None:
        try:
            run_external(env, self._access.local_address, self._access.token, self._config)
        except Exception as error:
            self._failure = error


def open_port(config: Config, run: Path) -> Access:
    """A resumed run takes its old port and token again, so that simulators find it."""
    settings = ServerSettings(port=0) if config.env else config.server
    settings = msgspec.structs.replace(
        settings, token=settings.token or read_file(run / "token.txt")
    )
    (run / "address.txt").unlink(missing_ok=True)
    if not settings.port and (port := read_file(run / PORT_FILE)):
        with suppress(SettingsError, ValueError):
            return Access(msgspec.structs.replace(settings, port=int(port)))
    return Access(settings)
