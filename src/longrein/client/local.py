"""Local inference: this client's copies of the server's policies, and when to refresh them."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Literal

from longrein.acting.roster import Roster
from longrein.acting.step import Step, by_policy
from longrein.client.outbox import Outbox
from longrein.protocol import messages as wire
from longrein.protocol.encoding import unpack_array

if TYPE_CHECKING:
    from longrein.acting.actor import Actor

UpdateInterval = float | Literal["auto"] | None
_SYNC_SECONDS = 0.5


class Player:
    """The policies that play some of this client's episodes: one trial's, or an evaluation's."""

    def __init__(self, roster: Roster, started: wire.Result, interval: UpdateInterval) -> None:
        assert started.sync_steps
        self._roster, self._greedy, self._sync_steps = roster, started.greedy, started.sync_steps
        self._interval = interval
        self._actors: dict[str, Actor] = {}
        self._unsent = 0
        self._send_at = self._fetched = 0.0

    def choose(self, steps: list[Step]) -> None:
        for policy, team in by_policy(steps).items():
            self._actors[policy].choose(team, self._greedy)
        self._unsent += len(steps)

    def remember(self, steps: list[Step]) -> None:
        for policy, team in by_policy(steps).items():
            self._actors[policy].remember(team)
        self._unsent += len(steps)

    def keep_up(self, episode: str, outbox: Outbox) -> None:
        """Call it before acting, so that a call which raises here has changed nothing."""
        if self._unsent < self._sync_steps and time.monotonic() < self._send_at:
            return
        interval, age = self._interval, time.monotonic() - self._fetched
        due = isinstance(interval, str) or (interval is not None and age >= interval)
        if due or not self._actors:
            self.fetch(episode, outbox)
        else:
            outbox.tell()
        wait = min(interval, _SYNC_SECONDS) if isinstance(interval, int | float) else _SYNC_SECONDS
        self._unsent, self._send_at = 0, time.monotonic() + wait

    def fetch(self, episode: str, outbox: Outbox) -> None:
        from longrein.acting.actor import Actor

        versions = {policy: actor.version for policy, actor in self._actors.items()}
        result = outbox.ask(wire.GetPolicy(episode, versions))
        assert result
        self._fetched = time.monotonic()
        for policy, copy in (result.policies or {}).items():
            weights = {name: unpack_array(array) for name, array in copy.weights.items()}
            if copy.graph is None:
                self._actors[policy].load(weights, copy.version)
            else:
                role = self._roster.roles[policy]
                self._actors[policy] = Actor(role, copy.graph, weights, copy.version)
