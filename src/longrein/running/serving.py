"""Serve a run's frozen policies over the same protocol that trained them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from longrein.acting.roster import Roster
from longrein.ledger.ledger import Ledger
from longrein.protocol.messages import Assignment, Hello
from longrein.running.routes import add_rllib_route
from longrein.running.signals import on_stop_signals
from longrein.sources.access import Access
from longrein.sources.collector import Collector
from longrein.sources.server import Server
from longrein.sources.service import Service
from longrein.sources.sessions import Seat, episode_seed
from longrein.training.frozen import SavedTrial, load_trial
from longrein.training.layouts import require_agreement
from longrein.training.run_folder import PathLike, read_file, write_file


class FrozenDealer:
    """Plays every episode with the same weights, and keeps nothing of them."""

    def __init__(self, trial: SavedTrial, greedy: bool) -> None:
        self.finished = False
        self._trial = trial
        ledger = Ledger(trial.roster, limits=trial.config.limits)
        self._collector = Collector("frozen", ledger, trial.actors, greedy)

    def agree(self, hello: Hello) -> Roster:
        require_agreement(self._trial.roster.layout, hello)
        return self._trial.roster

    def deal(self, episode_id: str, training: bool) -> Seat:
        trial, episode = self._trial, self._collector.ledger.start(episode_id, training=False)
        seed = episode_seed(trial.config.seed, trial.index, episode.serial)
        assignment = Assignment(trial.index, seed, None, trial.config.parameters, False)
        return Seat(episode, self._collector, assignment)

    def collectors(self) -> Iterable[Collector]:
        return [self._collector]


class PolicyServer:
    """Listens, with the run's `[server]` settings, from when it is made until it is closed."""

    def __init__(
        self,
        run: PathLike,
        *,
        trial: int | None = None,
        checkpoint: str = "latest",
        greedy: bool = True,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        saved = load_trial(run, trial, checkpoint, overrides)
        settings = saved.config.server
        settings.token = settings.token or read_file(saved.run / "token.txt")
        self.run, self.access = saved.run, Access(settings)
        self.address = self.access.address
        self._dealer = FrozenDealer(saved, greedy)
        self._server = Server(Service(self._dealer, settings, saved.config.limits), self.access)
        add_rllib_route(self._server, settings)
        self._server.start()

    def __enter__(self) -> PolicyServer:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._dealer.finished = True
        self._server.close()


def serve(run: PathLike, **options: Any) -> None:
    """Serve until Ctrl-C or SIGTERM. The options are PolicyServer's."""
    stop = threading.Event()
    with PolicyServer(run, **options) as server, on_stop_signals(stop.set):
        if server.access.token:
            write_file(server.run / "token.txt", server.access.token + "\n", private=True)
        write_file(server.run / "address.txt", server.address + "\n")
        token = f" (its token is in {server.run / 'token.txt'})" if server.access.token else ""
        print(f"Serving {run} at {server.address}{token}. Ctrl-C stops it.", flush=True)
        while not stop.wait(0.2):
            pass
