"""A run's side that faces simulators: the port, its files, and the simulators that it starts."""

from __future__ import annotations

import threading
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from longrein.errors import SettingsError
from longrein.sources.access import Access
from longrein.sources.launcher import Launcher
from longrein.sources.making import make_env
from longrein.sources.settings import ServerSettings
from longrein.training.activity import Activity
from longrein.training.config import Config
from longrein.training.host import TrialValues
from longrein.training.routes import add_rllib_route
from longrein.training.run_folder import RunFolder, read_file, write_file
from longrein.training.server_host import ServerHost
from longrein.web.routes import add_routes

_HINT = """\
Waiting for a simulator at {address}. A minimal one:

    from longrein import PolicyClient

    client = PolicyClient({arguments})
    episode = client.start_episode()
    action = client.get_action(episode, observation)
    client.log_returns(episode, reward)
    client.end_episode(episode)
"""


class Front:
    def __init__(
        self, config: Config, folder: RunFolder, values: TrialValues, activity: Activity
    ) -> None:
        self._config, self._folder = config, folder
        self._launcher: Launcher | None = None
        self._failure: BaseException | None = None
        self._envs: list[threading.Thread] = []
        self.access = access = _open_port(config, folder)
        self.host = host = ServerHost(config, folder.path, values, access)
        with ExitStack() as undo:
            undo.callback(host.close)
            if access.token:
                write_file(folder.path / "token.txt", access.token + "\n", private=True)
            if config.simulator:
                self._launcher = Launcher(
                    config.simulator,
                    access,
                    folder.path / "simulators",
                    lambda: sum(status.episodes for status in host.statuses()),
                    host.service.sessions.listed,
                    activity.warn,
                )
                undo.callback(self._launcher.close, patient=False)
                self._launcher.watch()  # They start up while the trials do.
            activity.sessions = host.service.sessions.listed
            add_rllib_route(host.server, config.server)
            add_routes(host.server.app, folder.path, activity.snapshot)
            host.start()
            write_file(folder.path / "address.txt", access.address + "\n")
            if config.env:
                self._start_external_envs()
            undo.pop_all()

    @property
    def simulators(self) -> int:
        return sum(session.connected for session in self.host.service.sessions.listed())

    @property
    def hint(self) -> str | None:
        if self.host.service.sessions.ever_connected or self._config.simulator or self._config.env:
            return None
        arguments = [f'"{self.access.address}"']
        if self.access.token:
            arguments.append(f"token=open({str(self._folder.path / 'token.txt')!r}).read()")
        if self.host.roster is None:
            arguments += ["observation_space=...", "action_space=..."]
        return _HINT.format(address=self.access.address, arguments=", ".join(arguments))

    def watch(self) -> None:
        """Raises if the simulators that the run started cannot go on."""
        if failure := self._failure:
            self._failure = None
            raise failure
        if self._envs and not any(thread.is_alive() for thread in self._envs):
            self.host.stop("every run() has returned")
        if self._launcher and not self.host.finished:
            self._launcher.watch()

    def close(self) -> None:
        """After the host, which has told the simulators that training is over."""
        if self._launcher:
            self._launcher.close()

    def _start_external_envs(self) -> None:
        from longrein.rllib.external import run_external

        def run(env: Any) -> None:
            try:
                run_external(env, self.access.local_address, self.access.token, self._config)
            except Exception as error:
                self._failure = error

        assert self._config.env
        for _ in range(self._config.env.count or 1):
            env = make_env(self._config.env)
            self._envs.append(threading.Thread(target=run, args=(env,), daemon=True))
            self._envs[-1].start()


def _open_port(config: Config, folder: RunFolder) -> Access:
    """A resumed run takes its old port and token again, so that simulators find it."""
    settings = ServerSettings(port=0) if config.env else config.server
    settings = msgspec.structs.replace(
        settings, token=settings.token or read_file(folder.path / "token.txt")
    )
    address = read_file(folder.path / "address.txt")
    (folder.path / "address.txt").unlink(missing_ok=True)
    if address and not settings.port:
        with suppress(SettingsError):
            return Access(msgspec.structs.replace(settings, port=urlsplit(address).port))
    return Access(settings)
