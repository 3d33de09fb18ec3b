"""Stands in, on a node, for a trial's log on the driver."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from longrein.ledger.records import EpisodeRecord, Step
from longrein.reporting.infos import decode_info, encode_info
from longrein.reporting.log import TrialLog
from longrein.training.cluster.home import Counters
from longrein.training.cluster.line import Line

_MOST_ON_THE_WAY = 256


class RemoteLog:
    """With `patient`, `episode` returns only once the episode is in the journal.

    Otherwise unrecorded episodes follow one another without waiting, the counters lag until another
    call is made, and a failure is raised by a later call.
    """

    def __init__(self, line: Line, patient: bool, folder: Path, params: dict[str, Any]) -> None:
        self._line, self._patient, self._trial = line, patient, folder.name
        self._on_the_way: deque[Future[tuple[Any, Counters]]] = deque()
        line.ask("open_log", self._trial, params).result()
        self._use("episodes", None)

    def __getattr__(self, name: str) -> Any:
        if callable(getattr(TrialLog, name, None)):
            return partial(self._call, name)
        return self._use(name, None)

    def episode(self, record: EpisodeRecord, steps: list[Step] | None) -> None:
        self._use(
            "episode", (record, steps and _as_recorded(steps)), wait=self._patient or bool(steps)
        )

    def spill(self, serial: int, steps: list[Step]) -> None:
        self._use("spill", (serial, _as_recorded(steps)))

    def _call(self, name: str, *arguments: Any) -> Any:
        return self._use(name, arguments)

    def _use(self, name: str, arguments: Any, wait: bool = True) -> Any:
        future = self._line.ask("use_log", self._trial, name, arguments)
        future.add_done_callback(self._note)
        earlier = self._on_the_way
        if not wait:
            earlier.append(future)
        while earlier and (wait or earlier[0].done() or len(earlier) > _MOST_ON_THE_WAY):
            earlier.popleft().result()
        if not wait:
            return None
        self._note(future)  # Waiters may wake before its callbacks have run.
        return future.result()[0]

    def _note(self, answer: Future[tuple[Any, Counters]]) -> None:
        if not answer.exception():
            self.episodes, self.recent_reward, self.recent_count = answer.result()[1]


def _as_recorded(steps: list[Step]) -> list[Step]:
    """An info may hold any object, even one that cannot be copied to another process."""
    infos = [step.info and decode_info(encode_info(step.info).decode()) for step in steps]
    return [
        msgspec.structs.replace(step, info=info, memory=None, next_memory=None, outputs=None)
        for step, info in zip(steps, infos)
    ]
