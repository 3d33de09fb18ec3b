"""Join a run's cluster, and start its trials there."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from longrein.sources.making import owns_its_loop
from longrein.training.activity import Activity
from longrein.training.cluster.joining import joined
from longrein.training.config import Config
from longrein.training.host import TrialValues
from longrein.training.hosts import Hosts
from longrein.training.run_folder import RunFolder

if TYPE_CHECKING:
    from longrein.running.front import Front


def start_on_cluster(
    config: Config, folder: RunFolder, values: TrialValues, activity: Activity
) -> tuple[Hosts, Front | None]:
    assert config.cluster
    with ExitStack() as undo:
        stay = undo.enter_context(ExitStack())
        stay.enter_context(joined(config.cluster.address))
        hosts: Any
        front = None
        if config.offline or (config.env and not owns_its_loop(config.env.id)):
            from longrein.training.cluster.hosts import ClusterHosts, Placer
            from longrein.training.cluster.node_hosts import NodeEnvHost, offline_host

            kind: Any = offline_host if config.offline else NodeEnvHost
            hosts = ClusterHosts(config, folder.path, Placer(config, values), kind, stay)
        else:
            from longrein.running.front import Front
            from longrein.training.cluster.dispatcher import Dispatcher

            front = Front(config, folder, values, activity, partial(Dispatcher, stay))
            hosts = front.host
        undo.pop_all()
    return hosts, front
