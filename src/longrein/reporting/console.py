"""Shows a run's progress: a live view on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from longrein.reporting.status import RunStatus
from longrein.reporting.wording import printable, summary, trial_table

REFRESH_SECONDS = 0.5
LINE_SECONDS = 2.0
"""The least time between plain lines. It grows with the run's age, up to a minute."""
_RATE_SAMPLES = 10


class View(Protocol):
    def show(self, status: RunStatus, rate: float | None, seconds: float) -> None: ...

    def say(self, text: str, warning: bool) -> None: ...

    def finish(self, status: RunStatus, rate: float | None, seconds: float) -> None: ...


class Console:
    """A context manager that calls `snapshot` from its own thread. When quiet, it only warns."""

    def __init__(self, out_dir: Path, snapshot: Callable[[], RunStatus], quiet: bool) -> None:
        self._out_dir, self._snapshot, self._quiet = out_dir, snapshot, quiet
        self._view: View = PlainView()
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._refresh, name="longrein-console", daemon=True)
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)
        self._started = time.monotonic()

    def __enter__(self) -> Console:
        if not self._quiet:
            self.say(f"Results go to {self._out_dir}")
            if sys.stdout and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
                from longrein.reporting.terminal import TerminalView

                self._view = TerminalView()
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._quiet:
            self._stop.set()
            self._thread.join()
            with self._lock, suppress(OSError):
                view, self._view = self._view, PlainView()
                view.finish(*self._sample())

    def say(self, text: str) -> None:
        if not self._quiet:
            self._print(text, warning=False)

    def warn(self, text: str) -> None:
        self._print(f"Warning: {text}", warning=True)

    def _print(self, text: str, warning: bool) -> None:
        with self._lock, suppress(OSError):  # A closed pipe is no reason to stop training.
            self._view.say(printable(text), warning)

    def _refresh(self) -> None:
        while not self._stop.wait(REFRESH_SECONDS):
            sample = self._sample()
            with self._lock, suppress(OSError):
                self._view.show(*sample)

    def _sample(self) -> tuple[RunStatus, float | None, float]:
        status, now = self._snapshot(), time.monotonic()
        self._samples.append((now, status.timesteps))
        then, steps = self._samples[0]
        rate = (status.timesteps - steps) / (now - then) if now > then else None
        return status, rate, now - self._started


class PlainView:
    """Prints a line when something has changed, and not too often."""

    def __init__(self) -> None:
        self._shown: str | None = None
        self._hint: str | None = None
        self._due = LINE_SECONDS

    def show(self, status: RunStatus, rate: float | None, seconds: float) -> None:
        if status.hint and status.hint != self._hint:
            self.say(printable(status.hint), warning=False)
        self._hint = status.hint
        if seconds >= self._due and status.timesteps and summary(status, None) != self._shown:
            self._due = seconds + min(60.0, max(LINE_SECONDS, seconds / 10))
            self._line(status, rate, seconds)

    def say(self, text: str, warning: bool) -> None:
        stream = sys.stderr if warning else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)

    def finish(self, status: RunStatus, rate: float | None, seconds: float) -> None:
        if status.timesteps and summary(status, None) != self._shown:
            self._line(status, rate, seconds)
        if len(status.trials) > 1:
            rows = trial_table(status)
            widths = [max(map(len, column)) for column in zip(*rows)]
            for row in rows:
                self.say("  ".join(map(str.rjust, row, widths)), warning=False)

    def _line(self, status: RunStatus, rate: float | None, seconds: float) -> None:
        self._shown = summary(status, None)
        done = "" if status.fraction is None else f" {status.fraction:4.0%}"
        self.say(f"[{seconds:4.0f} s{done}] {summary(status, rate)}", warning=False)
