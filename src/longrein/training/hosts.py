"""Reach a run's hosts, in this process or in workers, in one way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol

from longrein.reporting.status import TrialStatus
from longrein.training.config import Config
from longrein.training.host import Host, Report, TrialValues, WorkerHost
from longrein.workers import Executor, Worker, WorkerDied, call

_WAIT_SECONDS = 0.1
_MOST_RESTARTS = 3


class Hosts(Protocol):
    def step(self) -> list[Report]:
        """Let the hosts work for a moment."""

    def call(self, trial: int, method: str, *arguments: Any) -> Any:
        """Call a method of the trial's host, with the trial's index first."""

    def stop(self, reason: str) -> None: ...

    def interrupt(self) -> None:
        """From any thread: a stop is coming, so give up whatever would hold it up."""

    def statuses(self) -> list[TrialStatus]:
        """May be called from any thread."""

    @property
    def done(self) -> bool: ...

    @property
    def ending(self) -> bool: ...

    def close(self) -> None: ...


class OneHost:
    def __init__(self, host: Host) -> None:
        self.stop, self.statuses, self.close = host.stop, host.statuses, host.close
        self._host, self.done, self.ending = host, False, False
        self.interrupt = host.interrupt

    def step(self) -> list[Report]:
        report = self._host.step()
        self.done, self.ending = report.done, report.ending
        return [report]

    def call(self, trial: int, method: str, *arguments: Any) -> Any:
        return getattr(self._host, method)(trial, *arguments)


class _Link:
    def __init__(self, values: TrialValues) -> None:
        self.values = values
        self.worker: Worker
        self.latest = Report([])
        self.stepping = False
        self.restarts = 0


class WorkerHosts:
    """Hosts in workers. One that dies starts again, and its trials go on from their checkpoints."""

    def __init__(
        self,
        config: Config,
        run: Path,
        shares: Sequence[TrialValues],
        executor: Executor,
        host: Callable[..., Host] = WorkerHost,
    ):
        self._host = host
        self._config, self._run, self._executor = config, run, executor
        self._links = [_Link(values) for values in shares]
        self._link_of = {index: link for link in self._links for index in link.values}
        self._reports: list[Report] = []
        self._intervals: dict[int, tuple[Any, ...]] = {}
        self._stop_reason: str | None = None
        with ExitStack() as undo:
            for link in self._links:
                self._spawn(link)
                undo.callback(link.worker.close)
            for link in self._links:
                link.latest = call(link.worker, "report")
            undo.pop_all()

    @property
    def done(self) -> bool:
        return all(link.latest.done for link in self._links) and not self._reports

    @property
    def ending(self) -> bool:
        return all(link.latest.ending for link in self._links)

    def step(self) -> list[Report]:
        for link in self._links:
            if not (link.stepping or link.latest.done or link.latest.idle):
                with suppress(WorkerDied):  # The answer will say so too.
                    link.worker.send("step")
                link.stepping = True
        stepping = [link for link in self._links if link.stepping]
        if stepping and not self._reports:
            ready = self._executor.wait([link.worker for link in stepping], _WAIT_SECONDS)
            for link in [link for link in stepping if link.worker in ready]:
                self._finish_step(link)
        reports, self._reports = self._reports, []
        return reports

    def call(self, trial: int, method: str, *arguments: Any) -> Any:
        if method == "play_interval":
            self._intervals[trial] = arguments
        return self._call(self._link_of[trial], method, trial, *arguments)

    def stop(self, reason: str) -> None:
        self._stop_reason = reason
        for link in self._links:
            self._call(link, "stop", reason)

    def interrupt(self) -> None:
        """Workers hear of a stop between their steps, so an evaluation is played to its end."""

    def statuses(self) -> list[TrialStatus]:
        statuses = [status for link in self._links for status in link.latest.statuses]
        return sorted(statuses, key=lambda status: status.index)

    def close(self) -> None:
        with ExitStack() as closing:
            for link in self._links:
                closing.callback(link.worker.close)
            with suppress(WorkerDied):
                for link in self._links:
                    link.worker.send("close")
                for link in self._links:
                    for _ in range(1 + link.stepping):
                        link.worker.receive()

    def _spawn(self, link: _Link) -> None:
        link.worker = self._executor.spawn(self._host, self._config, self._run, link.values)

    def _call(self, link: _Link, method: str, *arguments: Any) -> Any:
        self._finish_step(link)
        link.latest.idle = False
        try:
            return call(link.worker, method, *arguments)
        except WorkerDied as error:
            self._restart(link, error)
            return self._call(link, method, *arguments)

    def _finish_step(self, link: _Link) -> None:
        if link.stepping:
            link.stepping = False
            try:
                link.latest = link.worker.receive()
                self._reports.append(link.latest)
            except WorkerDied as error:
                self._restart(link, error)

    def _restart(self, link: _Link, error: WorkerDied) -> None:
        link.restarts += 1
        if link.restarts > _MOST_RESTARTS:
            link.latest.done = True
            raise error
        link.worker.close()
        self._spawn(link)
        trials = list(link.values)
        self._reports.append(
            Report([], warnings=[f"{error}; trials {trials} go on from checkpoints"])
        )
        for trial in trials:
            if trial in self._intervals:
                self._call(link, "play_interval", trial, *self._intervals[trial])
        if self._stop_reason:
            self._call(link, "stop", self._stop_reason)
