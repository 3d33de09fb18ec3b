"""A run's side that faces simulators: the port, its files, and the simulators that it starts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from longrein.loading import load_object
from longrein.running.crew import PORT_FILE, Crew, open_port
from longrein.running.routes import add_rllib_route
from longrein.training.activity import Activity
from longrein.training.config import Config
from longrein.training.host import TrialValues
from longrein.training.run_folder import RunFolder, write_file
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
        self,
        config: Config,
        folder: RunFolder,
        values: TrialValues,
        activity: Activity,
        make_host: Callable[..., Any] = ServerHost,
    ) -> None:
        self._config, self._folder = config, folder
        # The trials may not be made until a simulator declares its spaces.
        for code in (*config.callbacks, *(policy.script for policy in config.policies.values())):
            load_object(code)
        self.access = access = open_port(config, folder.path)
        with ExitStack() as undo:
            undo.callback(access.socket.close)
            host: ServerHost = make_host(config, folder.path, values, access)
            self.host = host
            undo.callback(host.close)
            if access.token:
                write_file(folder.path / "token.txt", access.token + "\n", private=True)
            self._crew = Crew(config, access, folder.path, host.service.sessions, activity.warn)
            undo.callback(self._crew.close, patient=False)
            if simulators := host.simulators:
                simulators.tend = self.watch
            activity.sessions = host.service.sessions.listed
            add_rllib_route(host.server, config.server)
            add_routes(host.server.app, folder.path, activity.snapshot)
            write_file(folder.path / PORT_FILE, str(access.port))
            host.start()
            write_file(folder.path / "address.txt", access.address + "\n")
            self._crew.start_envs()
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

    def watch(self) -> bool:
        """Whether the run starts simulators of its own. Raises if those cannot go on."""
        self._crew.watch(restart=not self.host.finished)
        if self._crew.returned:
            self.host.stop("every run() has returned")
        return self._crew.expected

    def close(self) -> None:
        """After the host, which has told the simulators that training is over."""
        self._crew.close()
