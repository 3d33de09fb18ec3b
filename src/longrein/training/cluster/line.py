"""Calls in both directions between the driver and a host, beside the host's own turn of calls."""

from __future__ import annotations

import itertools
import pickle
import queue
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle

from longrein.workers import WorkerDied, portable

Message = tuple[int, str | None, bytes]
"""A call's number, method and arguments; or with no method, its answer."""


class Line:
    """One end. Whoever carries messages takes them from here, and gives them to the other end."""

    def __init__(self) -> None:
        self.lost: WorkerDied | None = None
        self._outgoing: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._asked: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()  # A signal handler may ask while its thread is asking.
        self._server: threading.Thread | None = None

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        """The other end runs calls in the order in which they were asked."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        data = cloudpickle.dumps(arguments)
        with self._lock:
            if self.lost:
                future.set_exception(self.lost)
            else:
                self._asked[number := next(self._numbers)] = future
                self._outgoing.put((number, method, data))
        return future

    def serve(self, target: Any) -> None:
        """A method that returns a Future is answered once that is done, and holds up no other."""
        self._server = threading.Thread(target=self._serve, args=(target,), daemon=True)
        self._server.start()

    def take(self, timeout: float) -> list[Message]:
        messages = []
        with suppress(queue.Empty):
            messages.append(self._outgoing.get(timeout=timeout))
            messages += [self._outgoing.get() for _ in range(self._outgoing.qsize())]
        return messages

    def give(self, messages: list[Message]) -> None:
        for number, method, data in messages:
            if method:
                self._incoming.put((number, method, data))
                continue
            with self._lock:
                future = self._asked.pop(number, None)
            if future:
                try:
                    future.set_result(opened(data))
                except Exception as error:
                    future.set_exception(error)

    def cut(self, why: WorkerDied) -> None:
        """Fail what is unanswered. Once this returns, the other end can change nothing here."""
        with self._lock:
            self.lost = self.lost or why
            asked, self._asked = self._asked, {}
        for future in asked.values():
            future.set_exception(why)
        self._incoming.put(None)
        if self._server:
            self._server.join()

    def _serve(self, target: Any) -> None:
        while message := self._incoming.get():
            number, method, data = message
            try:
                result = getattr(target, method or "")(*pickle.loads(data))
            except Exception as error:
                result = Future()
                result.set_exception(error)
            if not isinstance(result, Future):
                value, result = result, Future()
                result.set_result(value)
            result.add_done_callback(partial(self._answer, number))

    def _answer(self, number: int, done: Future[Any]) -> None:
        try:
            data = cloudpickle.dumps((False, done.result()))
        except Exception as error:
            data = cloudpickle.dumps((True, portable(error)))
        self._outgoing.put((number, None, data))


def opened(answer: bytes) -> Any:
    failed, value = pickle.loads(answer)
    if failed:
        raise value
    return value
