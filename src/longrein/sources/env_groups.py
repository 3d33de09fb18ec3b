"""Several copies of an environment, in this process or spread over workers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from longrein.errors import SimulatorError
from longrein.sources.adapters import Turn
from longrein.sources.making import adapt, make_env
from longrein.sources.settings import EnvSettings
from longrein.spaces import Space, as_space
from longrein.workers import Executor, Worker, WorkerDied, call

AgentSpaces = dict[str, tuple[Space, Space]]
_MOST_DEATHS_IN_A_ROW = 3


class LocalEnvs:
    def __init__(self, settings: EnvSettings, count: int) -> None:
        self.count = count
        self._adapters = [adapt(make_env(settings)) for _ in range(count)]
        for adapter in self._adapters:
            adapter.time_key = settings.time_key

    def describe(self) -> tuple[bool, AgentSpaces, Any]:
        """Whether agents are named, their spaces, and the global state's space if there is one."""
        adapter = self._adapters[0]
        spaces = {
            agent: (as_space(observation, "observation space"), as_space(action, "action space"))
            for agent, (observation, action) in adapter.spaces().items()
        }
        state = getattr(adapter.env, "state_space", None) if adapter.multi_agent else None
        return adapter.multi_agent, spaces, state

    def keep(self, info: bool, state: bool) -> None:
        for adapter in self._adapters:
            adapter.keep_info, adapter.keep_state = info, state

    def env(self, index: int) -> Any:
        return self._adapters[index].env

    def reset(self, index: int, seed: int | None) -> Turn | None:
        return self._adapters[index].reset(seed)

    def step(self, actions: list[Any]) -> Sequence[Turn | None]:
        """Step the first `len(actions)` copies."""
        return [adapter.step(action) for adapter, action in zip(self._adapters, actions)]

    def reach(self, index: int, path: tuple[str, ...], arguments: Any) -> tuple[bool, Any]:
        """Read or call something on an environment. False for what should stay in the worker."""
        value = functools.reduce(getattr, path, self.env(index))
        if arguments is not None:
            return True, value(*arguments[0], **arguments[1])
        stays = callable(value) or (hasattr(value, "step") and hasattr(value, "reset"))
        return not stays, None if stays else value

    def close(self) -> None:
        for adapter in self._adapters:
            getattr(adapter.env, "close", lambda: None)()


class WorkerEnvs:
    """Like LocalEnvs. A worker that dies is replaced, and its copies give None for that turn."""

    def __init__(self, settings: EnvSettings, count: int, executor: Executor) -> None:
        self.count, self._settings, self._executor = count, settings, executor
        workers = min(settings.workers, count)
        self._shares = [range(count)[offset::workers] for offset in range(workers)]
        self._workers = [executor.spawn(LocalEnvs, settings, len(s)) for s in self._shares]
        self._deaths = [0] * workers
        self._kept = (True, False)

    def describe(self) -> tuple[bool, AgentSpaces, Any]:
        description: tuple[bool, AgentSpaces, Any] = call(self._workers[0], "describe")
        return description

    def keep(self, info: bool, state: bool) -> None:
        self._kept = (info, state)
        for worker in self._workers:
            call(worker, "keep", info, state)

    def env(self, index: int) -> Any:
        place, number = divmod(index, len(self._workers))
        return _RemoteEnv(self._workers[number], place, ())

    def reset(self, index: int, seed: int | None) -> Turn | None:
        place, number = divmod(index, len(self._workers))
        self._send(number, "reset", place, seed)
        turn: Turn | None = self._receive(number)
        return turn

    def step(self, actions: list[Any]) -> Sequence[Turn | None]:
        workers = len(self._workers)
        for number in range(workers):
            self._send(number, "step", actions[number::workers])
        turns: list[Turn | None] = [None] * len(actions)
        for number in range(workers):
            if (answer := self._receive(number)) is not None:
                turns[number::workers] = answer
                self._deaths[number] *= not any(turn.over for turn in answer)
        return turns

    def neighbours(self, index: int) -> range:
        """The copies that share a worker with this one, and so die with it."""
        return self._shares[index % len(self._workers)]

    def close(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(Exception):
                worker.send("close")
                self._executor.wait([worker], 5)
            worker.close()

    def _send(self, number: int, method: str, *arguments: Any) -> None:
        with contextlib.suppress(WorkerDied):  # The answer will say so too.
            self._workers[number].send(method, *arguments)

    def _receive(self, number: int) -> Any:
        try:
            return self._workers[number].receive()
        except WorkerDied as error:
            self._deaths[number] += 1
            if self._deaths[number] >= _MOST_DEATHS_IN_A_ROW:
                raise SimulatorError(f"an environment keeps killing its worker: {error}") from None
        self._workers[number].close()
        worker = self._executor.spawn(LocalEnvs, self._settings, len(self._shares[number]))
        self._workers[number] = worker
        worker.send("keep", *self._kept)
        return self._receive(number)


class _RemoteEnv:
    """Lets a callback use the attributes and methods of an environment in a worker."""

    def __init__(self, worker: Worker, index: int, path: tuple[str, ...]) -> None:
        vars(self).update(_worker=worker, _index=index, _path=path)

    def __setattr__(self, name: str, value: Any) -> None:
        path = (*self._path, "__setattr__")
        call(self._worker, "reach", self._index, path, ((name, value), {}))

    def __getattr__(self, name: str) -> Any:
        path = (*self._path, name)
        copied, value = call(self._worker, "reach", self._index, path, None)
        return value if copied else _RemoteEnv(self._worker, self._index, path)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return call(self._worker, "reach", self._index, self._path, (arguments, keywords))[1]
