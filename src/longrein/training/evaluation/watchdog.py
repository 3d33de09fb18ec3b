"""Break into a call that has hung, without moving the user's code off its thread."""

from __future__ import annotations

import ctypes
import signal
import threading
import time
from typing import Any

# It is ignored unless it has a handler, so one that comes late does no harm.
_SIGNAL = getattr(signal, "SIGURG", None)


class Stuck(BaseException):
    """Not an Exception, so that an environment's own `except Exception` lets it pass."""


class Watchdog:
    """Raises Stuck inside its `with` block, if that goes on for longer than `seconds`.

    Only a signal ends a sleep or a blocked read, and only the main thread gets signals.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._over = seconds, threading.Event()
        self._thread = threading.get_ident()
        self._signal = _SIGNAL if threading.current_thread() is threading.main_thread() else None
        self.progress = 0
        """Change it to start the time anew."""

    def __enter__(self) -> Watchdog:
        self._before = self._signal and signal.signal(self._signal, self._raise)
        self._barked = False
        threading.Thread(target=self._watch, name="longrein-watchdog", daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        self._over.set()
        if self._signal:
            signal.signal(self._signal, self._before or signal.SIG_DFL)

    def _raise(self, *details: Any) -> None:
        if self._barked:
            raise Stuck

    def _watch(self) -> None:
        seen, since = self.progress, time.monotonic()
        while not self._over.wait(min(self._seconds / 4, 1)):
            if self.progress != seen:
                seen, since = self.progress, time.monotonic()
            elif time.monotonic() - since >= self._seconds:
                self._barked, since = True, time.monotonic()
                if self._signal:
                    signal.pthread_kill(self._thread, self._signal)
                else:
                    thread = ctypes.c_ulong(self._thread)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Stuck))
