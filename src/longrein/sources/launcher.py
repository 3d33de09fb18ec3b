"""Start the user's simulator processes, and restart those that end before the run does."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from longrein.errors import SettingsError, SimulatorError
from longrein.sources.access import Access
from longrein.sources.sessions import Session
from longrein.sources.settings import SimulatorSettings

_LONGEST_PAUSE = 30.0
_GRACE_SECONDS = 2.0
_TAIL_BYTES = 2000


@dataclass
class _Slot:
    name: str
    log: Path
    process: subprocess.Popen[bytes] | None = None
    start_at: float = 0.0
    failures: int = 0
    episodes_before: int = 0


class Launcher:
    """`episodes` counts the run's completed episodes. `sessions` lists who is connected."""

    def __init__(
        self,
        settings: SimulatorSettings,
        access: Access,
        folder: Path,
        episodes: Callable[[], int],
        sessions: Callable[[], Iterable[Session]],
        warn: Callable[[str], None],
    ) -> None:
        self._settings, self._episodes, self._sessions, self._warn = (
            settings,
            episodes,
            sessions,
            warn,
        )
        folder.mkdir(exist_ok=True)
        names = [f"simulator_{index}" for index in range(settings.count)]
        self._slots = [_Slot(name, folder / f"{name}.log") for name in names]
        # So that "python" is this Python, even if its environment was never activated.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        self._environment = {"PYTHONUNBUFFERED": "1", **os.environ, "PATH": path}
        self._environment["LONGREIN_ADDRESS"] = access.local_address
        if access.token:
            self._environment["LONGREIN_TOKEN"] = access.token

    def watch(self) -> None:
        """Call often. Starts what is due, and raises if a simulator keeps failing."""
        for index, slot in enumerate(self._slots):
            if slot.process is None and time.monotonic() >= slot.start_at:
                self._start(index, slot)
            elif slot.process and (status := slot.process.poll()) is not None:
                self._note_exit(slot, f"exited with status {status}", clean=status == 0)

    def close(self, patient: bool = True) -> None:
        """Simulators that have heard that training is over get a moment to leave by themselves."""
        running = [slot.process for slot in self._slots if slot.process]
        for stop in (None, signal.SIGTERM) if patient else (signal.SIGTERM,):
            deadline = time.monotonic() + _GRACE_SECONDS
            for process in running if stop else ():
                _signal(process, signal.SIGTERM)
            for process in running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        for process in running:
            _signal(process, getattr(signal, "SIGKILL", signal.SIGTERM))
            process.wait()

    def _start(self, index: int, slot: _Slot) -> None:
        command = self._settings.command
        own = {"LONGREIN_SIMULATOR": slot.name, "LONGREIN_SIMULATOR_INDEX": str(index)}
        slot.episodes_before = self._episodes()
        try:
            with slot.log.open("ab") as log:
                slot.process = subprocess.Popen(
                    command,
                    cwd=self._settings.cwd,
                    env=self._environment | own,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the trainer, which then stops them.
                )
        except OSError as error:
            raise SettingsError(
                f"simulator.command: cannot start {command[0]!r}: {error}"
            ) from None

    def _note_exit(self, slot: _Slot, what: str, clean: bool) -> None:
        slot.process = None
        productive = self._episodes() > slot.episodes_before
        slot.failures = 0 if productive else slot.failures + 1
        if slot.failures >= self._settings.max_failures:
            with slot.log.open("rb") as log:
                log.seek(max(0, slot.log.stat().st_size - _TAIL_BYTES))
                tail = log.read().decode(errors="replace").strip()
            raise SimulatorError(
                f"{slot.name} {what}, {slot.failures} times in a row with no episode completed. "
                f"The end of {slot.log}:\n{tail}"
            )
        if not (clean and productive):
            self._warn(f"{slot.name} {what}, and will be restarted; see {slot.log}")
            slot.start_at = time.monotonic() + min(0.1 * 2**slot.failures, _LONGEST_PAUSE)


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    """To its whole group, so that what it started goes too."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.terminate()
        else:
            os.killpg(process.pid, number)
