"""A run's hosts on a cluster, as the trainer sees them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray

from longrein.acting.roster import Layout
from longrein.training.cluster import baggage
from longrein.training.cluster.actors import Actors
from longrein.training.cluster.home import Home
from longrein.training.cluster.line import Line
from longrein.training.config import Config
from longrein.training.config_reading import with_values
from longrein.training.host import TrialValues
from longrein.training.hosts import WorkerHosts
from longrein.workers import Worker


class Placer:
    """The executor of a run's hosts. Each one gets a Home here, which lasts as long as it does."""

    def __init__(self, config: Config, values: TrialValues) -> None:
        assert config.cluster
        configs = [with_values(config, own) for own in values.values()]
        self._inputs = baggage.inputs(configs)
        packed = ray.put(baggage.pack(configs, config.cluster.files))
        self._actors = Actors(packed, config.cluster.resources)
        self.wait = self._actors.wait
        room = sum(map(int, self._actors.nodes().values()))
        wanted = config.population.workers or room
        # A process that waited for reserved resources would wait for ever.
        count = min(len(values), wanted, room if config.cluster.resources else wanted)
        self.shares = [{i: values[i] for i in list(values)[first::count]} for first in range(count)]
        self.lines: dict[int, Line] = {}
        """The latest of each host, by its first trial."""
        self.layout: Callable[[], Layout | None] = lambda: None
        self.more: tuple[Any, ...] = ()
        """Further arguments for each host."""

    def spawn(self, factory: Callable[..., Any], *arguments: Any) -> Worker:
        config, run, values = arguments
        line, home = Line(), Home(run, self._inputs, self.layout)
        self.lines = self.lines | {min(values): line}
        line.serve(home)
        actor = self._actors.spawn_on_line(line, factory, config, values, *self.more)
        actor.on_close = home.close
        return actor


class ClusterHosts(WorkerHosts):
    def __init__(
        self, config: Config, run: Path, placer: Placer, host: Callable[..., Any], stay: ExitStack
    ) -> None:
        """`stay` is closed last, and leaves the cluster."""
        self._placer, self._stay = placer, stay
        super().__init__(config, run, placer.shares, placer, host)

    def interrupt(self) -> None:
        for line in self._placer.lines.values():
            line.ask("interrupt")

    def close(self) -> None:
        with self._stay:
            super().close()
