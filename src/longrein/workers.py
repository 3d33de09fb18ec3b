"""Objects that live in other processes: environments, evaluation and trials all use these."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any, Protocol

import cloudpickle

from longrein.errors import LongreinError, SimulatorError


class WorkerDied(SimulatorError):
    """A worker's process ended without an answer."""


class Worker(Protocol):
    """An object elsewhere. It answers calls in the order in which they were sent."""

    def send(self, method: str, *arguments: Any) -> None:
        """Start a call without waiting for it."""

    def receive(self) -> Any:
        """The next answer. Raises what the call raised, or WorkerDied."""

    def close(self) -> None:
        """End the worker, whatever it is doing."""


class Executor(Protocol):
    def spawn(self, factory: Callable[..., Any], *arguments: Any) -> Worker:
        """Start `factory(*arguments)` elsewhere, without waiting. If it fails, every call does."""

    def wait(self, workers: Sequence[Worker], timeout: float) -> list[Worker]:
        """Those with an answer ready, once there is one or the time is up."""


def call(worker: Worker, method: str, *arguments: Any) -> Any:
    worker.send(method, *arguments)
    return worker.receive()


class Processes:
    """Workers on this machine.

    They start from this module, not from the user's script, which so needs no `__main__` guard.
    """

    def spawn(self, factory: Callable[..., Any], *arguments: Any) -> Worker:
        return _Process(cloudpickle.dumps((factory, arguments)))

    def wait(self, workers: Sequence[Any], timeout: float) -> list[Worker]:
        ready = connection.wait([worker.pipe() for worker in workers], timeout)
        return [worker for worker in workers if worker.pipe() in ready]


class _Process:
    def __init__(self, recipe: bytes) -> None:
        self._recipe, self._key = recipe, os.urandom(32)
        self._pipe: connection.Connection[Any, Any] | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from longrein.workers import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdin
        pickle.dump((self._key, sys.path), self._process.stdin)
        self._process.stdin.flush()

    def pipe(self) -> connection.Connection[Any, Any]:
        if self._pipe is None:
            assert self._process.stdout
            address = pickle.load(self._process.stdout)
            self._pipe = connection.Client(address, authkey=self._key)
            self._pipe.send_bytes(self._recipe)
        return self._pipe

    def send(self, method: str, *arguments: Any) -> None:
        message = cloudpickle.dumps((method, arguments))
        try:
            self.pipe().send_bytes(message)
        except (EOFError, OSError):
            raise self._died() from None

    def receive(self) -> Any:
        try:
            failed, answer = pickle.loads(self.pipe().recv_bytes())
        except (EOFError, OSError):
            raise self._died() from None
        if failed:
            raise answer
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        if self._pipe:
            self._pipe.close()

    def _died(self) -> WorkerDied:
        return WorkerDied(f"a worker process died with exit status {self._process.wait()}")


def portable(error: BaseException) -> BaseException:
    """The error in a form that reaches another process, with its traceback if it is the user's."""
    if not isinstance(error, LongreinError) and not any(
        note.startswith("In a worker:") for note in getattr(error, "__notes__", ())
    ):
        error.add_note("In a worker:\n" + "".join(traceback.format_exception(error)).rstrip())
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return SimulatorError("".join(traceback.format_exception(error)))
    return error


def serve() -> None:
    """A worker process's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer decides how to stop.
    key, sys.path[:] = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with connection.Listener(authkey=key) as listener:
        os.write(1, pickle.dumps(listener.address))
        os.dup2(2, 1)
        pipe = listener.accept()
    target, failure = None, None
    try:
        factory, arguments = pickle.loads(pipe.recv_bytes())
        target = factory(*arguments)
    except Exception as error:
        failure = cloudpickle.dumps((True, portable(error)))
    try:
        while True:
            message = pipe.recv_bytes()
            pipe.send_bytes(failure or answer_to(target, message))
    except (EOFError, OSError):
        os._exit(0)


def answer_to(target: Any, message: bytes) -> bytes:
    try:
        method, arguments = pickle.loads(message)
        return bytes(cloudpickle.dumps((False, getattr(target, method)(*arguments))))
    except Exception as error:
        return bytes(cloudpickle.dumps((True, portable(error))))


def _exit_with_parent() -> None:
    """The pipe closes however the parent ends, even by kill -9."""
    os.read(0, 1)
    os._exit(0)
