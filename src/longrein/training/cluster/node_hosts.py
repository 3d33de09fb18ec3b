"""The hosts of a node: the usual ones, with their logs and files sent on to the driver."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from longrein.algorithms.interface import Arrays
from longrein.training.cluster.mirror import Mirror
from longrein.training.cluster.remote_log import RemoteLog
from longrein.training.config import Config
from longrein.training.host import Host, Report, TrialValues, WorkerHost
from longrein.training.trial import Site
from longrein.workers import portable

if TYPE_CHECKING:
    from longrein.training.cluster.actors import Room


class OnNode(Host):
    """Goes before a kind of host among a class's bases."""

    def __init__(self, room: Room, config: Config, values: TrialValues, *more: Any) -> None:
        # Stopping on reward reads the log's counters after each episode.
        patient = self.remote or config.stop.reward is not None
        self.site = Site(room.executor, partial(RemoteLog, room.line, patient), distant=True)
        self._mirror = Mirror(room.line, room.folder, values)
        super().__init__(config, self._mirror.run, values, *more)
        if not self.remote:  # A server's host is not ready for calls yet.
            room.line.serve(self)

    def report(self) -> Report:
        report = super().report()
        try:
            self._mirror.send(at_any_cost=report.done)
        except Exception as error:
            report.error = report.error or error
        report.error = report.error and portable(report.error)
        return report

    def take_over(self, index: int, states: dict[str, Arrays], values: dict[str, Any]) -> int:
        timesteps = super().take_over(index, states, values)
        self._mirror.send(at_any_cost=True)  # The lineage is about to say that it has happened.
        return timesteps

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._mirror.send(at_any_cost=True)


class NodeEnvHost(OnNode, WorkerHost):
    pass


def offline_host(room: Room, config: Config, values: TrialValues) -> Host:
    from longrein.training.offline_host import OfflineHost

    class NodeOfflineHost(OnNode, OfflineHost):
        pass

    return NodeOfflineHost(room, config, values)
