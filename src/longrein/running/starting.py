"""Choose where a run's trials live, and start them there."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from longrein.sources.making import owns_its_loop
from longrein.training.activity import Activity
from longrein.training.config import Config
from longrein.training.host import EnvHost, TrialValues
from longrein.training.hosts import Hosts, OneHost, WorkerHosts
from longrein.training.run_folder import RunFolder
from longrein.workers import Processes

if TYPE_CHECKING:
    from longrein.running.front import Front


def start_hosts(
    config: Config, folder: RunFolder, values: TrialValues, activity: Activity
) -> tuple[Hosts, Front | None]:
    if config.cluster:
        from longrein.running.cluster import start_on_cluster

        return start_on_cluster(config, folder, values, activity)
    if config.offline:
        from longrein.training.offline_host import OfflineHost

        return OneHost(OfflineHost(config, folder.path, values)), None
    if config.env is None or owns_its_loop(config.env.id):
        from longrein.running.front import Front

        front = Front(config, folder, values, activity)
        return OneHost(front.host), front
    count = _worker_count(config)
    if count == 1:
        return OneHost(EnvHost(config, folder.path, values)), None
    shares = [{i: values[i] for i in list(values)[first::count]} for first in range(count)]
    return WorkerHosts(config, folder.path, shares, Processes()), None


def _worker_count(config: Config) -> int:
    population = config.population
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    keep_here = any(not isinstance(callbacks, str) for callbacks in config.callbacks)
    return min(population.size, population.workers or (1 if keep_here else cores or 1))
