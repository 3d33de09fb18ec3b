"""Takes a ServerHost's place on the driver, with the trials themselves on the cluster's nodes."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from longrein.acting.roster import Roster
from longrein.errors import TrainingFinished
from longrein.protocol.messages import Hello
from longrein.reporting.status import TrialStatus
from longrein.sources.access import Access
from longrein.sources.collector import Collector
from longrein.sources.server import Server
from longrein.sources.sessions import Seat
from longrein.training import layouts
from longrein.training.cluster.hosts import ClusterHosts, Placer
from longrein.training.cluster.line import Line
from longrein.training.cluster.node_server import FINISHED, Credentials, NodeServerHost
from longrein.training.cluster.relay import Node, Relay
from longrein.training.config import Config
from longrein.training.host import Report, TrialValues
from longrein.training.server_host import known_layout
from longrein.workers import WorkerDied


class Dispatcher:
    def __init__(
        self, stay: ExitStack, config: Config, run: Path, values: TrialValues, access: Access
    ) -> None:
        self._config, self._run, self._stay = config, run, stay
        self._placer = placer = Placer(config, values)
        pems = (config.server.certificate, config.server.private_key)
        certificate, key = (Path(pem).read_bytes() if pem and access.tls else None for pem in pems)
        placer.more = (Credentials(access.token, certificate, key),)
        placer.layout = lambda: self._layout
        self._layout = known_layout(config, run)
        self.roster = self._layout and Roster(self._layout)
        self.service = Relay(self, config.server, config.limits, self._nodes)
        self.server = Server(self.service, access)
        self.simulators = None
        """Evaluations are the nodes' business."""
        self._hosts: ClusterHosts | None = None
        self._node_of: dict[Line, Node] = {}
        self._settling, self._stopping = threading.Lock(), False

    def start(self) -> None:
        self._hosts = ClusterHosts(
            self._config, self._run, self._placer, NodeServerHost, self._stay
        )
        self.server.start()

    @property
    def finished(self) -> bool:
        nodes = self._node_of.values()
        return self._stopping or (bool(nodes) and all(node.rank == FINISHED for node in nodes))

    @property
    def done(self) -> bool:
        return self._started().done

    @property
    def ending(self) -> bool:
        return self._started().ending

    def agree(self, hello: Hello) -> Roster:
        with self._settling:
            if self.roster:
                layouts.require_agreement(self.roster.layout, hello)
                return self.roster
            if self.finished:
                raise TrainingFinished
            layout = self._layout = layouts.from_hello(self._config, hello)
            for answer in [line.ask("settle", layout) for line in self._placer.lines.values()]:
                try:
                    with suppress(WorkerDied):  # Its successor asks for the layout.
                        answer.result()
                except Exception:
                    self._layout = None
                    raise
            self.roster = Roster(layout)
            return self.roster

    def deal(self, episode_id: str, training: bool) -> Seat:
        raise AssertionError("the relay has nodes deal")

    def collectors(self) -> Iterable[Collector]:
        return ()

    def step(self) -> list[Report]:
        return self._started().step()

    def call(self, trial: int, method: str, *arguments: Any) -> Any:
        return self._started().call(trial, method, *arguments)

    def statuses(self) -> list[TrialStatus]:
        return self._hosts.statuses() if self._hosts else []

    def interrupt(self) -> None:
        self._started().interrupt()

    def stop(self, reason: str) -> None:
        self.server.submit(self.service.confer()).result()  # Nodes must know who has gone.
        self._stopping = True
        self._started().stop(reason)

    def close(self) -> None:
        """The nodes outlast the first server, which may still be relaying to them."""
        self._stopping = True
        with ExitStack() as closing:
            if self._hosts:
                closing.callback(self._hosts.close)
            self.server.close()

    def _started(self) -> ClusterHosts:
        assert self._hosts
        return self._hosts

    def _nodes(self) -> list[Node]:
        lines = self._placer.lines.values()
        self._node_of = {line: self._node_of.get(line) or Node(line) for line in lines}
        return list(self._node_of.values())
