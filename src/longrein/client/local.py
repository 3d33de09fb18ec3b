"""Local inference: this client's copies of the server's policies, and when to refresh them."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Literal

from longrein.acting.roster import Roster
from longrein.acting.step import Step, by_policy
from longrein.protocol import messages as wire
from longrein.protocol.encoding import unpack_array

if TYPE_CHECKING:
    from longrein.acting.actor import Actor

UpdateInterval = float | Literal["auto"] | None
_SYNC_SECONDS = 0.5


class Player:
    """The policies that play some of this client's episodes: one trial's, or an evaluation's."""

    def __init__(self, roster: Roster, greedy: bool, sync_steps: int) -> None:
        self._roster, self._greedy, self._sync_steps = roster, greedy, sync_steps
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

    def must_send(self) -> bool:
        return self._unsent >= self._sync_steps or time.monotonic() >= self._send_at

    def wants_weights(self, interval: UpdateInterval) -> bool:
        if not self._actors or isinstance(interval, str):
            return True
        return interval is not None and time.monotonic() - self._fetched >= interval

    def versions(self) -> dict[str, int]:
        return {policy: actor.version for policy, actor in self._actors.items()}

    def sent(self, interval: UpdateInterval) -> None:
        wait = min(interval, _SYNC_SECONDS) if isinstance(interval, int | float) else _SYNC_SECONDS
        self._unsent, self._send_at = 0, time.monotonic() + wait

    def take(self, copies: dict[str, wire.PolicyCopy]) -> None:
        from longrein.acting.actor import Actor

        self._fetched = time.monotonic()
        for policy, copy in copies.items():
            weights = {name: unpack_array(array) for name, array in copy.weights.items()}
            if copy.graph is None:
                self._actors[policy].load(weights, copy.version)
            else:
                role = self._roster.roles[policy]
                self._actors[policy] = Actor(role, copy.graph, weights, copy.version)
