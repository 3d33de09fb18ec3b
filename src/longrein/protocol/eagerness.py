"""Poll for the next message before sleeping, since being woken takes as long as a step does."""

from __future__ import annotations

import os
import select
from time import perf_counter
from typing import Any

_POLL_SECONDS = 250e-6
_QUICK_STEP_SECONDS = 1e-3
_LONGEST_REST = 256


class Eagerness:
    """It polls only in a quick exchange, and rests for longer each time that it polls in vain."""

    def __init__(self, connection: Any) -> None:
        self._poller = select.poll() if hasattr(select, "poll") else None
        if self._poller:
            self._poller.register(connection, select.POLLIN)
        self._heard_at = 0.0
        self._rest = self._resting = 0

    def poll(self) -> None:
        now = perf_counter()
        if self._resting:
            self._resting -= 1
        elif self._poller and now - self._heard_at < _QUICK_STEP_SECONDS:
            deadline, poll = now + _POLL_SECONDS, self._poller.poll
            while perf_counter() < deadline:
                if poll(0):
                    self._rest = 0
                    return
                os.sched_yield()  # The other side may need this very core.
            self._resting, self._rest = self._rest, min(2 * self._rest + 1, _LONGEST_REST)

    def note_message(self) -> None:
        self._heard_at = perf_counter()
