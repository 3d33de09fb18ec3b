"""What the web page shows beyond the logs: simulators, pace and warnings."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from longrein.reporting.reducing import mean

if TYPE_CHECKING:
    from longrein.sources.sessions import Session

_KEPT_WARNINGS = 50


class Activity:
    def __init__(self, show_warning: Callable[[str], None]) -> None:
        self.sessions: Callable[[], Iterable[Session]] = tuple
        self.learner_waits: dict[int, float] = {}
        """By trial, how long collecting has been held up for the learner."""
        self._show_warning, self._began = show_warning, time.monotonic()
        self._warnings: deque[str] = deque(maxlen=_KEPT_WARNINGS)

    def warn(self, text: str) -> None:
        self._warnings.append(text)
        self._show_warning(text)

    def snapshot(self) -> dict[str, Any]:
        return {
            "seconds": time.monotonic() - self._began,
            "learner_wait_seconds": mean(list(self.learner_waits.values())) or 0.0,
            "simulators": [_described(session) for session in self.sessions()],
            "warnings": list(self._warnings),
        }


def _described(session: Session) -> dict[str, Any]:
    return {
        "id": session.id[:6],  # The whole id would let a reader act as the simulator.
        "name": session.name,
        "connected": session.connected,
        "steps": session.steps,
        "episodes": session.episodes,
        "requests": session.requests,
        "busy_seconds": session.busy_seconds,
        "refusals": list(session.refusals),
    }
