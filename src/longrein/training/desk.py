"""A trial's reporting, in order: at once, or on a thread if users' code could stall serving."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_WAITING = 10_000


class Desk:
    def __init__(
        self, threaded: bool, on_error: Callable[[Exception], None], on_room: Callable[[], None]
    ) -> None:
        self._on_error, self._on_room = on_error, on_room
        self._failure: Exception | None = None
        self._jobs: queue.SimpleQueue[Any] | None = queue.SimpleQueue() if threaded else None
        self._was_swamped = False
        if self._jobs:
            threading.Thread(target=self._work, name="longrein-callbacks", daemon=True).start()

    @property
    def swamped(self) -> bool:
        """Whether sources should wait. If so, `on_room` is called once they needn't."""
        if self._jobs and self._jobs.qsize() > _MOST_WAITING:
            self._was_swamped = True
        return self._was_swamped

    def post(self, job: Callable[..., Any], *arguments: Any) -> None:
        """If the job raises, `on_error` hears of it and nothing is `settled` again."""
        if self._jobs:
            self._jobs.put((job, arguments))
        else:
            self._do(job, arguments)

    def ask(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def answer() -> None:
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

        self.post(answer)
        return future

    def settled(self) -> Future[None] | None:
        return self.ask(self._raise_failure) if self._jobs or self._failure else None

    def close(self) -> None:
        if self._jobs:
            self.ask(lambda: None).result()
            self._jobs.put(None)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _do(self, job: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            job(*arguments)
        except Exception as error:
            self._failure = self._failure or error
            self._on_error(error)

    def _work(self) -> None:
        assert self._jobs
        while entry := self._jobs.get():
            self._do(*entry)
            if self._was_swamped and self._jobs.qsize() < _MOST_WAITING // 2:
                self._was_swamped = False
                self._on_room()
