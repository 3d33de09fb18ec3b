"""Start the user's simulator processes, and restart those that end too soon or freeze."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from longrein import files
from longrein.errors import SettingsError, SimulatorError
from longrein.sources import reaper
from longrein.sources.access import Access
from longrein.sources.progress import Progress
from longrein.sources.sessions import Session, Sessions
from longrein.sources.settings import SimulatorSettings

_LONGEST_PAUSE = 30.0
_GRACE_SECONDS = 2.0
_HEALTHY_SECONDS = 60.0
_LOOK_SECONDS = 0.02
_START_ALLOWANCE = 10
_LOG_BYTES = 2**23
_TAIL_BYTES = 2000


class _Slot:
    def __init__(self, index: int, folder: Path) -> None:
        self.index, self.name = index, f"simulator_{index}"
        self.log, self.old_log = folder / f"{self.name}.log", folder / f"{self.name}.old.log"
        self.life: _Life | None = None
        self.start_at = 0.0
        self.failures = 0


class _Life:
    """One process. Until a session gives its name, it is judged by those that give no slot's."""

    def __init__(self, process: subprocess.Popen[bytes], own: Progress, others: Progress) -> None:
        self.process, self.own, self._others = process, own, others
        self._began, self._others_before = own.active_at, (others.episodes, others.steps)

    def done(self) -> tuple[int, int]:
        """Episodes and steps."""
        if self.own.connected_once:
            return self.own.episodes, self.own.steps
        episodes, steps = self._others_before
        return self._others.episodes - episodes, self._others.steps - steps

    @property
    def active_at(self) -> float:
        return max(self._began, (self.own if self.own.connected_once else self._others).active_at)

    @property
    def productive(self) -> bool:
        episodes, steps = self.done()
        return bool(episodes or (steps and self.active_at - self._began >= _HEALTHY_SECONDS))


class Launcher:
    def __init__(
        self,
        settings: SimulatorSettings,
        access: Access,
        folder: Path,
        sessions: Sessions,
        warn: Callable[[str], None],
    ) -> None:
        self._settings, self._sessions, self._warn = settings, sessions, warn
        with files.storing(folder, "make the folder"):
            folder.mkdir(exist_ok=True)
        self._slots = {s.name: s for s in (_Slot(i, folder) for i in range(settings.count))}
        self._environment = _environment_for(access)
        self._others, self._look_at = Progress(sessions), 0.0
        self._arrivals: deque[Session] = deque()
        sessions.on_open = self._arrivals.append
        self._reaper = None if sys.platform == "win32" else _start_reaper()

    def watch(self) -> None:
        """Call often. Starts what is due, and raises if a simulator keeps failing."""
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + _LOOK_SECONDS
        # Polled first, so that all that a process did before it ended is counted below.
        lives = [(slot, slot.life) for slot in self._slots.values()]
        statuses = [life.process.poll() if life else None for _, life in lives]
        while self._arrivals:
            session = self._arrivals.popleft()
            if (named := self._slots.get(session.name or "")) is None:
                self._others.add(session)
            elif named.life:
                named.life.own.add(session)
        self._others.update()
        for (slot, life), status in zip(lives, statuses):
            if life:
                life.own.update()
                _bound_log(slot)
                self._judge(slot, life, status)
            if slot.life is None and time.monotonic() >= slot.start_at:
                self._start(slot)

    def close(self, patient: bool = True) -> None:
        """Simulators that have heard that training is over get a moment to leave by themselves."""
        running = [slot.life.process for slot in self._slots.values() if slot.life]
        deadline = time.monotonic() + (_GRACE_SECONDS if patient else 0)
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        groups = [process.pid for process in running]
        reaper.end_groups(groups, _GRACE_SECONDS, lambda: [process.poll() for process in running])
        for slot in self._slots.values():
            self._bury(slot)
        if self._reaper:
            self._reaper.communicate()
            self._reaper = None

    def _start(self, slot: _Slot) -> None:
        command = self._settings.command
        own = {"LONGREIN_SIMULATOR": slot.name, "LONGREIN_SIMULATOR_INDEX": str(slot.index)}
        with files.storing(slot.log), slot.log.open("ab") as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self._settings.cwd,
                    env=self._environment | own,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the trainer, which then stops them.
                )
            except (OSError, ValueError) as error:
                cause = f"cannot start {command[0]!r}: {error}"
                raise SettingsError(f"simulator.command: {cause}") from None
        slot.life = _Life(process, Progress(self._sessions), self._others)
        self._tell_reaper(process.pid)

    def _judge(self, slot: _Slot, life: _Life, status: int | None) -> None:
        if status is not None:
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            self._note_end(slot, life, how, clean=status == 0)
        elif limit := self._settings.step_timeout_seconds:
            limit *= 1 if life.done()[1] else _START_ALLOWANCE
            if self._sessions.attentive_seconds - life.active_at > limit:
                self._note_end(slot, life, f"sent nothing for {limit:g} s", clean=False)

    def _note_end(self, slot: _Slot, life: _Life, how: str, clean: bool) -> None:
        self._bury(slot)
        life.own.give_up()
        slot.failures = 0 if life.productive else slot.failures + 1
        if slot.failures >= self._settings.max_failures:
            output = b"".join(_tail(log, _TAIL_BYTES) for log in (slot.old_log, slot.log))
            raise SimulatorError(
                f"{slot.name} {how}, {slot.failures} times in a row with no episode completed. "
                f"The end of {slot.log}:\n{output[-_TAIL_BYTES:].decode(errors='replace').strip()}"
            )
        if not (clean and life.productive):
            self._warn(f"{slot.name} {how}, and will be restarted; see {slot.log}")
            pause = 0.1 * 2 ** min(slot.failures, 10)
            slot.start_at = time.monotonic() + min(pause, _LONGEST_PAUSE)

    def _bury(self, slot: _Slot) -> None:
        if slot.life:
            process, slot.life = slot.life.process, None
            reaper.kill_group(process.pid)
            process.wait()
            self._tell_reaper(-process.pid)

    def _tell_reaper(self, number: int) -> None:
        if self._reaper and self._reaper.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._reaper.stdin.write(b"%d\n" % number)


def _environment_for(access: Access) -> dict[str, str]:
    # So that "python" is this Python, even if its environment was never activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    given = {
        "LONGREIN_ADDRESS": access.local_address,
        "LONGREIN_TOKEN": access.token,
        "LONGREIN_CA_FILE": os.environ.get("LONGREIN_CA_FILE") or access.certificate,
    }
    ours = {name: value for name, value in given.items() if value}
    return {"PYTHONUNBUFFERED": "1", **os.environ, "PATH": path, **ours}


def _start_reaper() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", reaper.__file__, str(_GRACE_SECONDS)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


def _bound_log(slot: _Slot) -> None:
    """The process keeps the file open for appending, so it is emptied and not renamed."""
    with contextlib.suppress(OSError):
        if slot.log.stat().st_size > _LOG_BYTES:
            kept = _tail(slot.log, _LOG_BYTES)
            os.truncate(slot.log, 0)
            slot.old_log.write_bytes(kept)


def _tail(path: Path, size: int) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)
    return b""
